-- +goose Up

-- What an operator has paused. A consumer reads these before its first message,
-- and then every second.
CREATE TABLE {schema}.inbox_pause (
    paused_at timestamptz NOT NULL DEFAULT now(),
    consumer  text COLLATE "C" NOT NULL,
    type      text COLLATE "C" NOT NULL DEFAULT '', -- empty for the whole consumer
    paused_by text NOT NULL DEFAULT '',
    reason    text NOT NULL DEFAULT '',
    CONSTRAINT inbox_pause_pkey PRIMARY KEY (consumer, type)
);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_pause');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'INSERT, DELETE ON {schema}.inbox_pause');

-- Where a limit keeps a running consumer's messages waiting. The instance renews
-- its rows while that lasts, so those of one that has died just expire.
CREATE TABLE {schema}.inbox_limit (
    since      timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    setting    text COLLATE "C" NOT NULL, -- a field of inbox.Config
    topic      text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    CONSTRAINT inbox_limit_pkey PRIMARY KEY (consumer, setting, topic, key)
);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_limit');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_aside', 'INSERT, UPDATE, DELETE ON {schema}.inbox_limit');

-- deferred: the message is here because its type was paused or its key was busy,
-- or behind one that is. It is no failure for as long as its reason is empty.
--
-- waits_for: what keeps the row from running, apart from parked_at and retry_at.
-- That is 'key' for an older row of its key, or a gate such as 'pause:<type>'. It
-- only spares polls from looking at the row. Order never depends on it, and polls
-- correct it, so whoever writes to this table may ignore it.
--
-- tally: a running count of the key's rows that count against MaxHeldPerKey. The
-- newest row's less the oldest's says how many are held, without counting them.
--
-- restarted_at: when an operator last gave the row a fresh start. Its time of retrying counts from then.
-- intercepted: an operator has parked the row by its identity, as one does when it crashes its consumer.
--
-- own_gate: the gate that the row goes to once it is its key's oldest.
-- lease: a random number, while one instance has the row's turn. The lease ends at retry_at,
-- so the row of an instance that has died falls due by itself.
-- tries: how often the row has run, also where that cost no attempt.
--
-- The columns of later migrations are here too, because adding any stops every handler for a moment.
ALTER TABLE {schema}.inbox_aside
    ADD COLUMN deferred boolean, ADD COLUMN waits_for text COLLATE "C", ADD COLUMN tally bigint,
    ADD COLUMN restarted_at timestamptz, ADD COLUMN intercepted boolean,
    ADD COLUMN own_gate text COLLATE "C", ADD COLUMN lease bigint, ADD COLUMN tries integer;

-- Deleted rows stay in the indexes until a vacuum, and each look at their key passes over them.
ALTER TABLE {schema}.inbox_aside SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on);

-- The functions below pin their plans, because one that was cached while the table
-- was empty would go on scanning all of it.

-- Shows polls the row that follows a deleted one. It is a trigger so that it also
-- covers an operator's own SQL and consumers of earlier versions, and runs as its
-- owner so that they need no new grant. It waits for no lock. What it misses, the
-- polls find later.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_release_next() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    following tid[] := ARRAY(
        SELECT next.ctid FROM (SELECT consumer, topic, key, min(seq) AS seq FROM gone GROUP BY consumer, topic, key) AS g, LATERAL (
            SELECT a.ctid, a.waits_for FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (g.consumer, g.topic, g.key) AND a.seq > g.seq ORDER BY a.seq LIMIT 1
        ) AS next WHERE next.waits_for = 'key');
BEGIN
    IF following <> '{}' THEN
        UPDATE {schema}.inbox_aside SET waits_for = NULL
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.inbox_aside WHERE ctid = ANY (following) FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER inbox_release_next AFTER DELETE ON {schema}.inbox_aside REFERENCING OLD TABLE AS gone
    FOR EACH STATEMENT EXECUTE FUNCTION {schema}.inbox_release_next();

-- What a key has aside, from its oldest row and its newest. All is NULL if it has none.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_key_aside(name text, of_topic text, of_key text,
    OUT counted_rows bigint, -- about how many count against MaxHeldPerKey, and at least 1
    OUT last_tally bigint,
    OUT gated boolean,       -- the oldest waits at a gate
    OUT resting boolean,     -- the oldest will not run in the next second
    OUT no_failure boolean   -- the oldest is deferred, and has not failed
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT 1 + greatest(0, newest.tally - coalesce(oldest.tally, 0)), newest.tally, coalesce(oldest.waits_for <> 'key', false),
        oldest.parked_at IS NOT NULL OR oldest.retry_at > now() + interval '1 second' OR coalesce(oldest.waits_for <> 'key', false),
        oldest.deferred IS TRUE AND oldest.reason = ''
    INTO counted_rows, last_tally, gated, resting, no_failure
    FROM (SELECT a.tally, a.waits_for, a.parked_at, a.retry_at, a.deferred, a.reason FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (name, of_topic, of_key) ORDER BY a.seq LIMIT 1) AS oldest,
        (SELECT a.tally FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (name, of_topic, of_key) ORDER BY a.seq DESC LIMIT 1) AS newest;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_key_aside TO PUBLIC;

-- The copies that a reprocess has queued. Only they can appear ahead of a row that was
-- its key's oldest. Looking for them here passes over none of a busy key's deleted rows,
-- and the array keeps that lookup off the primary key.
CREATE INDEX CONCURRENTLY inbox_aside_reprocessed ON {schema}.inbox_aside ((ARRAY[consumer, topic, key])) WHERE origin = 'reprocessed from the outbox';

-- Takes a key's oldest rows out of inbox_aside, for the caller to apply in the same
-- transaction. False means that one has changed, that someone else has it, or that they
-- are no longer the oldest. The caller must then roll back, and must not try later rows.
-- A row that the caller has leased is its own for as long as it has that lease.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_take_rows(name text, of_topic text, of_key text, seqs bigint[], after_attempts integer[], with_lease bigint DEFAULT 0)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    locked tid[] := '{}';
    one    record;
    copies boolean := false;
BEGIN
    -- One by one, so that an instance that loses the first row locks none of the winner's.
    FOR i IN 1 .. cardinality(seqs) LOOP
        IF with_lease = 0 THEN
            SELECT a.ctid AS place, a.parked_at, a.origin, a.attempts = after_attempts[i] AND a.retry_at <= now() AS ours INTO one
            FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, seqs[i]) FOR UPDATE SKIP LOCKED;
        ELSE
            -- This waits for a lock, such as a renewal's, since giving up would throw a call's result away.
            SELECT a.ctid AS place, a.parked_at, a.origin, true AS ours INTO one FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, seqs[i]) AND a.lease + 0 = with_lease FOR UPDATE;
        END IF;
        IF NOT FOUND OR NOT one.ours OR one.parked_at IS NOT NULL THEN
            RETURN false;
        END IF;
        locked := array_append(locked, one.place);
        copies := copies OR one.origin = 'reprocessed from the outbox';
    END LOOP;
    -- An upsert finds its row through the primary key, whatever the statistics say.
    WITH taken AS (DELETE FROM {schema}.inbox_aside AS a WHERE a.ctid = ANY (locked) RETURNING a.biz_id, a.source, a.type, a.occurrence)
    INSERT INTO {schema}.inbox (biz_id, consumer, source, type, occurrence)
    SELECT t.biz_id, name, t.source, t.type, t.occurrence FROM (SELECT DISTINCT * FROM taken ORDER BY 1, 2, 3, 4) AS t
    ON CONFLICT (biz_id, consumer, source, type, occurrence) DO UPDATE SET applied_at = now();
    -- This comes after the upsert, which has locked inbox. A reprocess that stores its first
    -- copy too late to be seen here waits for that lock, and then finds these rows applied.
    IF copies THEN
        RETURN true;
    END IF;
    RETURN NOT EXISTS (SELECT FROM {schema}.inbox_aside AS a
        WHERE ARRAY[a.consumer, a.topic, a.key] = ARRAY[name, of_topic, of_key] COLLATE "C"
            AND a.origin = 'reprocessed from the outbox' AND a.seq + 0 < seqs[1]);
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_take_rows TO PUBLIC;
