-- +goose Up

-- What trace could no longer tell once a row has left an aside table or the outbox.
-- A message that simply goes through has no row here. what is:
--   'failed'      it has left an aside table, after failing or being parked;
--   'retried'     an operator gave it a fresh start;
--   'reprocessed' an operator had it applied again;
--   'reprocess discarded' an operator gave that up;
--   'erased'      an operator erased the event.
CREATE TABLE {schema}.message_history (
    id         uuid NOT NULL DEFAULT gen_random_uuid(),
    noted_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    since      timestamptz, -- when it was parked or last due; for an erased event, when that was enqueued
    attempts   integer NOT NULL DEFAULT 0,
    parked     boolean NOT NULL DEFAULT false,
    what       text NOT NULL,
    consumer   text COLLATE "C" NOT NULL, -- empty for the outbox
    biz_id     text COLLATE "C" NOT NULL,
    source     text COLLATE "C" NOT NULL,
    type       text COLLATE "C" NOT NULL,
    occurrence text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    topic      text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    failure    text NOT NULL DEFAULT '',
    asked_by   text NOT NULL DEFAULT '',
    detail     text NOT NULL DEFAULT '',
    CONSTRAINT message_history_pkey PRIMARY KEY (biz_id, id)
);
CREATE INDEX message_history_age ON {schema}.message_history (consumer, noted_at);
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.message_history');
CALL {schema}.carry_grants('SELECT', '{schema}.outbox_aside', 'SELECT ON {schema}.message_history');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_consumer', 'DELETE ON {schema}.message_history');
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_gap', 'DELETE ON {schema}.message_history');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'INSERT ON {schema}.message_history');

-- Triggers write the history, so that it also has what older programs and plain SQL
-- do. The setting pgonce.operator names who retries. The function runs as its owner,
-- so that nobody needs a new grant.
-- +goose StatementBegin
CREATE FUNCTION {schema}.note_history() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    happened text := CASE TG_OP WHEN 'UPDATE' THEN 'retried' ELSE 'failed' END;
    who      text := CASE TG_OP WHEN 'UPDATE' THEN coalesce(nullif(current_setting('pgonce.operator', true), ''), session_user) ELSE '' END;
    noted    {schema}.message_history;
BEGIN
    IF TG_TABLE_NAME = 'inbox_aside' THEN
        INSERT INTO {schema}.message_history
            (what, asked_by, since, parked, attempts, failure, consumer, biz_id, source, type, occurrence, message_id, topic, key)
        VALUES (happened, who, coalesce(OLD.parked_at, least(OLD.retry_at, now())), OLD.parked_at IS NOT NULL, OLD.attempts,
            left(OLD.reason, 1000), OLD.consumer, OLD.biz_id, OLD.source, OLD.type, OLD.occurrence, OLD.message_id, OLD.topic, OLD.key)
        RETURNING * INTO noted;
    ELSE
        INSERT INTO {schema}.message_history
            (what, asked_by, since, parked, failure, consumer, biz_id, source, type, occurrence, message_id, topic, key)
        SELECT happened, who, OLD.parked_at, true, left(OLD.reason, 1000), '', o.biz_id, o.source, o.type, o.occurrence, o.id, o.topic, o.key
        FROM {schema}.outbox AS o WHERE o.position = OLD.position AND o.topic <> ''
        RETURNING * INTO noted;
    END IF;
    -- A script may retry a message for ever, so only the last 20 retries of a biz ID stay.
    -- Concatenating to the consumer keeps this on the primary key.
    IF TG_OP = 'UPDATE' THEN
        DELETE FROM {schema}.message_history WHERE biz_id = noted.biz_id AND id = (
            SELECT h.id FROM {schema}.message_history AS h
            WHERE h.biz_id = noted.biz_id AND h.consumer || '' = noted.consumer AND h.what = 'retried'
            ORDER BY h.noted_at DESC OFFSET 20 LIMIT 1);
    END IF;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
REVOKE EXECUTE ON FUNCTION {schema}.note_history FROM PUBLIC;

CREATE TRIGGER note_retry AFTER UPDATE OF parked_at ON {schema}.outbox_aside FOR EACH ROW
    WHEN (NEW.parked_at IS NULL AND OLD.parked_at IS NOT NULL) EXECUTE FUNCTION {schema}.note_history();
CREATE TRIGGER note_failure AFTER DELETE ON {schema}.outbox_aside FOR EACH ROW
    WHEN (OLD.parked_at IS NOT NULL) EXECUTE FUNCTION {schema}.note_history();
-- inbox_aside is locked last, so that no handler waits while the lock on outbox_aside is awaited.
CREATE TRIGGER note_retry AFTER UPDATE OF parked_at ON {schema}.inbox_aside FOR EACH ROW
    WHEN (NEW.parked_at IS NULL AND (OLD.parked_at IS NOT NULL OR current_setting('pgonce.operator', true) <> ''))
    EXECUTE FUNCTION {schema}.note_history();
CREATE TRIGGER note_failure AFTER DELETE ON {schema}.inbox_aside FOR EACH ROW
    WHEN (OLD.parked_at IS NOT NULL OR OLD.attempts > 0) EXECUTE FUNCTION {schema}.note_history();

-- Who erased a key or a biz ID, and why. A row stays for good.
CREATE TABLE {schema}.erasure (
    id          uuid NOT NULL DEFAULT gen_random_uuid(),
    erased_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished    boolean NOT NULL DEFAULT false,
    key         text COLLATE "C", -- this or biz_id, in its stored form
    biz_id      text COLLATE "C",
    tenant      text COLLATE "C" NOT NULL DEFAULT '',
    erased_by   text NOT NULL,
    reason      text NOT NULL,
    CONSTRAINT erasure_pkey PRIMARY KEY (id)
);
CREATE INDEX erasure_name ON {schema}.erasure (coalesce(key, biz_id));
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.erasure');

-- A consumer's reprocess while it is being queued. Its rows in inbox_aside have
-- the numbers from first_seq to last_seq. None of them runs until it is complete.
CREATE TABLE {schema}.inbox_reprocess (
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    first_seq  bigint NOT NULL,
    last_seq   bigint NOT NULL,
    complete   boolean NOT NULL DEFAULT false,
    consumer   text COLLATE "C" NOT NULL,
    asked_by   text NOT NULL,
    CONSTRAINT inbox_reprocess_pkey PRIMARY KEY (consumer)
);
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'SELECT, INSERT, UPDATE, DELETE ON {schema}.inbox_reprocess');

-- Takes a range of numbers out of inbox_aside's sequence, and returns the first.
-- Consumers may draw a few between the two calls, so the range begins well above.
-- It runs as its owner, so that no role needs a grant on the sequence.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_reserve(numbers integer) RETURNS bigint LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT pg_advisory_xact_lock(hashtextextended('pgonce reserve {schema}', 0));
    SELECT setval('{schema}.inbox_aside_seq_seq', nextval('{schema}.inbox_aside_seq_seq') + 100000 + greatest(numbers, 0)) - numbers + 1
$$;
-- +goose StatementEnd
REVOKE EXECUTE ON FUNCTION {schema}.inbox_reserve FROM PUBLIC;
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'EXECUTE ON FUNCTION {schema}.inbox_reserve');

-- For the retention of discards.
CREATE INDEX CONCURRENTLY outbox_discarded_age ON {schema}.outbox_discarded (discarded_at);
CREATE INDEX CONCURRENTLY inbox_discarded_age ON {schema}.inbox_discarded (consumer, discarded_at);
CREATE INDEX CONCURRENTLY inbox_discarded_failure ON {schema}.inbox_discarded (consumer, discarded_at) WHERE failure <> '';
