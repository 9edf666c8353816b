-- +goose Up

-- Gives privileges on a new object to each role that holds one on a released
-- table, so that grants made for an earlier version stay enough. It is dropped
-- at the end of the upgrade.
-- +goose StatementBegin
CREATE PROCEDURE {schema}.carry_grants(held text, held_on regclass, granted text) LANGUAGE plpgsql AS $$
DECLARE
    holder text;
BEGIN
    FOR holder IN
        SELECT DISTINCT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class AS c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) AS a
        WHERE c.oid = held_on AND a.privilege_type = held
    LOOP
        EXECUTE format('GRANT %s TO %s', granted, holder);
    END LOOP;
END
$$;
-- +goose StatementEnd

-- Messages whose identity was claimed already, but with another payload: most
-- likely their producer has used one biz ID for two operations. Each payload is
-- noted once, and stays until an operator clears it.
CREATE TABLE {schema}.inbox_mismatch (
    noticed_at   timestamptz NOT NULL DEFAULT now(),
    payload_hash bigint NOT NULL,
    parked       boolean NOT NULL, -- it went to inbox_aside; otherwise it was skipped
    biz_id       text COLLATE "C" NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    source       text COLLATE "C" NOT NULL,
    type         text COLLATE "C" NOT NULL,
    occurrence   text COLLATE "C" NOT NULL,
    message_id   text COLLATE "C" NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    key          text COLLATE "C" NOT NULL,
    origin       text NOT NULL, -- where the broker keeps it, for people
    cleared_at   timestamptz,   -- an operator has seen it; the row stays, so that a redelivery is not news
    CONSTRAINT inbox_mismatch_pkey PRIMARY KEY (biz_id, consumer, source, type, occurrence, payload_hash)
);
CREATE INDEX inbox_mismatch_open ON {schema}.inbox_mismatch (consumer, noticed_at) WHERE cleared_at IS NULL;
CREATE INDEX inbox_mismatch_cleared ON {schema}.inbox_mismatch (consumer, cleared_at) WHERE cleared_at IS NOT NULL;
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_aside', 'SELECT, INSERT, UPDATE, DELETE ON {schema}.inbox_mismatch');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_mismatch');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'UPDATE ON {schema}.inbox_mismatch');
-- A discard makes a claim anew where that was deleted.
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'INSERT ON {schema}.inbox');

-- Only await_standby sets this, and nothing reads it.
CREATE SEQUENCE {schema}.standby_probe;
GRANT SELECT ON SEQUENCE {schema}.standby_probe TO PUBLIC; -- for pg_dump

-- Makes the caller's commit wait until the synchronous standby has all that the
-- caller has seen. PostgreSQL waits only in a transaction that has written to
-- its log. Setting a sequence does, without a lock or a dead row. It runs as its
-- owner, so that no role needs a grant on that sequence.
-- +goose StatementBegin
CREATE FUNCTION {schema}.await_standby() RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' THEN setval('{schema}.standby_probe', 1) = 1 ELSE false END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.await_standby TO PUBLIC;

-- The next two functions pin their plans, because one that was cached while a
-- table was empty would go on scanning all of it. Both take parallel arrays, and
-- answer by places in them, counted from 1.

-- What keeps messages that have just been claimed from simply being applied: a row
-- for each obstacle. It must be read after the claim, which may have waited for
-- a transaction that parked an earlier message or cleaned up this one's claim.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_obstacles(
    name text, biz_ids text[], sources text[], types text[], occurrences text[], times timestamptz[], topics text[], keys text[]
) RETURNS TABLE (
    place       bigint,
    rows_ahead  bigint,  -- unless 0, its key has messages aside, of which about this many count against MaxHeldPerKey
    too_old     boolean, -- an earlier claim of it may have been cleaned up
    aside_since bigint,  -- its own identity is aside, since then, in microseconds since 1970
    gated       boolean  -- the oldest message of its key waits at a gate, such as a pause
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
    SET plan_cache_mode = force_generic_plan SET row_security = off AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM {schema}.inbox_check_horizon(name);
    END IF;
    IF (SELECT c.horizon FROM {schema}.inbox_consumer AS c WHERE c.consumer = name) > ANY (times) THEN
        RETURN QUERY SELECT m.n, 0::bigint, true, 0::bigint, false FROM unnest(times, sources) WITH ORDINALITY AS m(time, source, n)
        WHERE m.time < (SELECT c.horizon FROM {schema}.inbox_consumer AS c WHERE c.consumer = name) AND m.source <> '';
    END IF;
    -- In a large table this look may pass over many deleted rows, which pays only for many messages.
    IF cardinality(keys) > 100 OR pg_relation_size('{schema}.inbox_aside') < 1 << 20 THEN
        IF NOT EXISTS (SELECT FROM {schema}.inbox_aside AS a WHERE a.consumer = name) THEN
            RETURN;
        END IF;
    END IF;
    RETURN QUERY
    WITH waiting AS MATERIALIZED (
        SELECT k.* FROM (SELECT m.topic, m.key, array_agg(m.n) AS places FROM unnest(topics, keys) WITH ORDINALITY AS m(topic, key, n) GROUP BY m.topic, m.key) AS k,
            LATERAL (SELECT FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, k.topic, k.key) LIMIT 1) AS any_row
    )
    SELECT unnest(w.places), ahead.counted_rows, false, 0::bigint, ahead.gated FROM waiting AS w, {schema}.inbox_key_aside(name, w.topic, w.key) AS ahead
    UNION ALL
    -- Concatenating to the consumer keeps this probe on the index of biz IDs.
    SELECT m.n, 0, false, (extract(epoch FROM a.stored_at) * 1e6)::bigint, false
    FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n), LATERAL (
        SELECT a.stored_at FROM {schema}.inbox_aside AS a
        WHERE (a.biz_id, a.consumer || '', a.source, a.type, a.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS a;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_obstacles TO PUBLIC;

-- When each of some duplicates was first claimed, and with what payload. They are
-- acknowledged on the strength of those claims, so the commit awaits the standby.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_first_claims(name text, biz_ids text[], sources text[], types text[], occurrences text[])
RETURNS TABLE (place bigint, microseconds bigint, payload_hash bigint) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan SET row_security = off AS $$
BEGIN
    PERFORM {schema}.await_standby();
    RETURN QUERY SELECT m.n, (extract(epoch FROM coalesce(i.applied_at, now())) * 1e6)::bigint, coalesce(i.payload_hash, 0)
    FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n) LEFT JOIN LATERAL (
        SELECT i.applied_at, i.payload_hash FROM {schema}.inbox AS i
        WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS i ON true;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_first_claims TO PUBLIC;

-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_shard_files() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT pg_relation_filepath(inhrelid) FROM pg_inherits WHERE inhparent = to_regclass('{schema}.inbox') ORDER BY 1)::text;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_shard_files TO PUBLIC;

-- The epoch changes whenever the database may have gone back, and on some harmless
-- occasions, such as a restart. Each kind of restore changes a part: a physical one
-- or a failover the server's start, a logical one the path of the table's file, and
-- one that reloads rows their xmin. Each claim reads it, so it has the form of
-- a table, which lets PostgreSQL plan its body as part of the caller's statement.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_current_epoch() RETURNS TABLE (epoch bigint) LANGUAGE sql STABLE AS $$
SELECT hashtextextended(
    coalesce(pg_relation_filepath('{schema}.inbox'), {schema}.inbox_shard_files())
        || coalesce((SELECT v.xmin::text FROM {schema}.schema_version AS v WHERE v.version_id = 0 LIMIT 1), ''),
    interval_hash_extended(pg_postmaster_start_time() - timestamptz '2000-01-01Z', 0))
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_current_epoch TO PUBLIC;

-- The epoch, for a caller that has claimed nothing. The lock waits for a restore
-- that is under way, as a claim does.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION {schema}.inbox_epoch() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE ONLY {schema}.inbox IN ACCESS SHARE MODE;
    RETURN (SELECT epoch FROM {schema}.inbox_current_epoch());
END
$$;
-- +goose StatementEnd

-- Schema 3's consumers stored their text garbled if client_encoding was not
-- UTF8: under LATIN1, é became Ã©. Where an identity has such a claim, this adds
-- one with the true spelling.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_respell(encoding name, name text, its_biz_id text, its_source text, its_type text, its_occurrence text)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    garbled text[];
BEGIN
    IF encoding = 'UTF8' OR getdatabaseencoding() <> 'UTF8' THEN
        RETURN;
    END IF;
    BEGIN
        garbled := ARRAY(SELECT convert_from(convert_to(part, 'UTF8'), encoding) FROM unnest(ARRAY[its_biz_id, name, its_source, its_type, its_occurrence]) AS part);
    EXCEPTION WHEN data_exception THEN
        RETURN; -- The encoding refuses these bytes, so they were never stored.
    END;
    INSERT INTO {schema}.inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, payload_hash)
    SELECT its_biz_id, name, its_source, its_type, its_occurrence, i.message_id, i.event_time, i.payload_hash FROM {schema}.inbox AS i
    WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (garbled[1], garbled[2], garbled[3], garbled[4], garbled[5])
    ON CONFLICT DO NOTHING;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_respell TO PUBLIC;

-- Claims an identity in the caller's transaction. True means that it is new:
-- apply it in that same transaction. False means a duplicate, and the caller's
-- commit then waits until the synchronous standby has the first claim.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION {schema}.claim(consumer text, source text, type text, biz_id text, occurrence text DEFAULT '')
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    missing text := CASE
        WHEN coalesce(btrim(consumer), '') = '' THEN 'consumer'
        WHEN coalesce(source, '') = '' THEN 'source'
        WHEN coalesce(type, '') = '' THEN 'type'
        WHEN coalesce(biz_id, '') = '' THEN 'biz_id'
    END;
BEGIN
    IF missing IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE =
            format('pgonce: %s is empty: an identity needs a consumer, a source, a type and a biz_id', missing);
    END IF;
    INSERT INTO {schema}.inbox (consumer, source, type, biz_id, occurrence)
    VALUES ({schema}.stored_form(btrim(consumer)), {schema}.stored_form(source), {schema}.stored_form(type),
        {schema}.stored_form(biz_id), {schema}.stored_form(coalesce(occurrence, '')))
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN true;
    END IF;
    PERFORM {schema}.await_standby();
    RETURN false;
END
$$;
-- +goose StatementEnd
