-- +goose Up

-- A type with an effect, a limit or a breaker has a gate for each of its groups, named
-- turn:"<type>"<group>. A key's oldest row waits there (waits_for) until an instance leases it.
CREATE INDEX CONCURRENTLY inbox_aside_leased ON {schema}.inbox_aside (consumer, waits_for, lease) WHERE lease IS NOT NULL;

-- What a consumer's instances share about a gate. Only a rate or a breaker needs a row.
CREATE TABLE {schema}.inbox_gate (
    used_at      timestamptz NOT NULL DEFAULT now(),
    next_at      timestamptz, -- when the rate allows the next message
    open_since   timestamptz, -- set while the breaker is open
    probe_at     timestamptz, -- when an open breaker lets the next message try
    consumer     text COLLATE "C" NOT NULL,
    gate         text COLLATE "C" NOT NULL,
    failing_keys bigint[] NOT NULL DEFAULT '{}', -- hashes of the keys that have failed since the last success
    CONSTRAINT inbox_gate_pkey PRIMARY KEY (consumer, gate)
) WITH (fillfactor = 50);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_gate');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_aside', 'INSERT, UPDATE, DELETE ON {schema}.inbox_gate');

-- Leases as many of a gate's rows as its limits and its breaker allow, and as fit in
-- the caller's room. Returns the seconds after which asking again may give more, or NULL
-- if no row waits. The caller holds a lock that keeps the consumer's other instances out.
--
-- The limits are checked here, and not by the caller, so that no client holds that lock
-- between two round trips.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_admit(name text, of_gate text, new_lease bigint, lease_seconds float8,
    room bigint, slot_bytes bigint,       -- a row takes one slot of the room, and one more for each slot_bytes
    most_running bigint, per_second float8, probe_seconds float8, -- 0 for no such limit, or no breaker
    expired_before timestamptz, paused text[] -- such rows will not run, so no limit applies to them
) RETURNS float8 LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment   timestamptz := clock_timestamp(); -- now() is from before the wait for the lock
    shared   {schema}.inbox_gate;
    probing  boolean;
    vacant   bigint; -- under most_running
    allowed  bigint := room;
    started  bigint := 0;
    spared   bigint := 0; -- leased outside the limits
    one      record;
    next_due timestamptz;
BEGIN
    SELECT * INTO shared FROM {schema}.inbox_gate AS g WHERE (g.consumer, g.gate) = (name, of_gate);
    probing := probe_seconds > 0 AND shared.open_since IS NOT NULL;
    IF most_running > 0 THEN
        -- A row that is locked is in a transaction, and counts as running even if its lease has ended.
        UPDATE {schema}.inbox_aside SET lease = NULL, tries = coalesce(tries, 0) + 1 WHERE ctid = ANY (ARRAY(
            SELECT a.ctid FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.lease IS NOT NULL AND a.retry_at <= moment FOR UPDATE SKIP LOCKED));
        SELECT most_running - count(*) INTO vacant FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.lease IS NOT NULL;
        allowed := least(allowed, vacant);
    END IF;
    IF per_second > 0 THEN
        -- A time that is too far ahead comes from a lower rate, or from another server's clock.
        IF shared.next_at > moment + interval '1 s' * (1 + 1 / per_second) THEN
            shared.next_at := moment;
        END IF;
        -- An instance that asks a little late may catch up, but only on 50 ms.
        shared.next_at := greatest(shared.next_at, moment - interval '50 ms');
        allowed := least(allowed, floor(extract(epoch FROM moment - shared.next_at) * per_second) + 1);
    END IF;
    IF probing THEN
        allowed := least(allowed, (shared.probe_at NOT BETWEEN moment AND moment + interval '1 s' * (1 + probe_seconds))::int);
    END IF;

    -- It looks a little further than it may take: past rows that are locked, for rows that will
    -- not run, and for the probe that has failed least, which is the least likely to be poison.
    FOR one IN SELECT * FROM (
            SELECT a.ctid AS place, a.topic, a.key, a.seq, a.retry_at, coalesce(a.tries, 0) AS tries,
                1 + (coalesce(octet_length(a.payload), 0) + pg_column_size(a.headers)) / slot_bytes AS slots,
                {schema}.inbox_ages_from(a.event_time, a.stored_at, a.restarted_at, a.origin) < expired_before OR a.type = ANY (paused) AS will_not_run
            FROM {schema}.inbox_aside AS a
            WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.waits_for <> 'key' AND a.parked_at IS NULL AND a.retry_at <= moment
            ORDER BY a.retry_at, a.seq LIMIT greatest(allowed, 0) + 100
        ) AS due ORDER BY CASE WHEN probing THEN due.tries END, due.retry_at, due.seq
    LOOP
        EXIT WHEN room <= 0;
        CONTINUE WHEN started >= allowed AND NOT one.will_not_run;
        PERFORM FROM {schema}.inbox_aside AS a WHERE a.ctid = one.place FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        -- waits_for is only a hint, so order is checked here. A reprocess can put rows ahead of one at a gate.
        PERFORM FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, one.topic, one.key) AND a.seq < one.seq ORDER BY a.seq DESC LIMIT 1;
        IF FOUND THEN
            UPDATE {schema}.inbox_aside AS a SET waits_for = 'key', lease = NULL WHERE a.ctid = one.place;
            CONTINUE;
        END IF;
        UPDATE {schema}.inbox_aside AS a
        SET lease = new_lease, retry_at = moment + interval '1 s' * lease_seconds, tries = one.tries + (a.lease IS NOT NULL)::int
        WHERE a.ctid = one.place;
        room := room - one.slots;
        started := started + (NOT one.will_not_run)::int;
        spared := spared + one.will_not_run::int;
    END LOOP;

    IF started > 0 AND (per_second > 0 OR probing) THEN
        shared.next_at := shared.next_at + interval '1 s' * started / nullif(per_second, 0);
        shared.probe_at := moment + interval '1 s' * probe_seconds;
        INSERT INTO {schema}.inbox_gate AS g (consumer, gate, used_at, next_at) VALUES (name, of_gate, moment, shared.next_at)
        ON CONFLICT ON CONSTRAINT inbox_gate_pkey
        DO UPDATE SET used_at = moment, next_at = shared.next_at, probe_at = CASE WHEN probing THEN shared.probe_at ELSE g.probe_at END;
    END IF;

    SELECT a.retry_at INTO next_due FROM {schema}.inbox_aside AS a
    WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.waits_for <> 'key' AND a.parked_at IS NULL ORDER BY a.retry_at LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF spared = 0 THEN
        next_due := greatest(next_due,
            CASE WHEN per_second > 0 THEN shared.next_at END,
            CASE WHEN probing THEN shared.probe_at END,
            -- An instance that ends a turn asks at once. The others need only ask in case it dies.
            CASE WHEN started >= vacant THEN moment + interval '1 s' END,
            CASE WHEN started = 0 AND allowed > 0 THEN moment + interval '50 ms' END); -- what is due is locked
    END IF;
    RETURN extract(epoch FROM least(greatest(next_due, moment), moment + interval '1 hour') - moment);
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_admit TO PUBLIC;

-- When a row starts to age towards its expiry: at its event, or when an operator has
-- last asked for it, by a retry or a reprocess.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_ages_from(event_time timestamptz, stored_at timestamptz, restarted_at timestamptz, origin text)
RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
SELECT greatest(coalesce(event_time, stored_at), restarted_at, CASE WHEN origin = 'reprocessed from the outbox' THEN stored_at END)
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_ages_from TO PUBLIC;
