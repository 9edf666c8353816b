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
GRANT SELECT, UPDATE ON SEQUENCE {schema}.standby_probe TO PUBLIC;

-- Makes the caller's commit wait until the synchronous standby has all that the
-- caller has seen. PostgreSQL waits only in a transaction that has written to
-- its log. Setting a sequence does, without a lock or a dead row.
-- +goose StatementBegin
CREATE FUNCTION {schema}.await_standby() RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' THEN setval('{schema}.standby_probe', 1) = 1 ELSE false END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.await_standby TO PUBLIC;

-- Claims messages, given as parallel arrays. Their identities are distinct, and
-- sorted so that two instances claiming the same ones cannot deadlock. A time
-- of infinity is unknown.
--
-- It returns a row for each thing that keeps a message from simply being applied,
-- so usually none. Its plans are pinned, because one that was cached while a
-- table was empty would go on scanning all of it.
-- +goose StatementBegin
CREATE FUNCTION {schema}.inbox_claim_messages(
    name text, biz_ids text[], sources text[], types text[], occurrences text[],
    message_ids text[], times timestamptz[], hashes bigint[], topics text[], keys text[]
) RETURNS TABLE (
    place      bigint,      -- in the arrays, from 1
    first_time timestamptz, -- it is a duplicate, first claimed then
    first_hash bigint,      -- and with what payload
    rows_ahead bigint,      -- this many messages of its key are aside
    too_old    boolean      -- an earlier claim of it may have been cleaned up
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
    SET plan_cache_mode = force_generic_plan SET row_security = off AS $$
DECLARE
    inserted  text[];
    horizon   timestamptz;
    any_aside boolean;
BEGIN
    WITH claimed AS (
        INSERT INTO {schema}.inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, payload_hash)
        SELECT unnest(biz_ids), name, unnest(sources), unnest(types), unnest(occurrences), unnest(message_ids),
            unnest(array_replace(times, 'infinity', now())), unnest(hashes)
        ON CONFLICT DO NOTHING
        RETURNING ROW(biz_id, source, type, occurrence)::text AS whole
    )
    SELECT array_agg(whole) INTO inserted FROM claimed;

    -- What follows must be read after the claim, which may have waited for a
    -- transaction that parked an earlier message or cleaned up this one's claim.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM {schema}.inbox_check_horizon(name);
    END IF;
    SELECT (SELECT c.horizon FROM {schema}.inbox_consumer AS c WHERE c.consumer = name),
        EXISTS (SELECT FROM {schema}.inbox_aside AS a WHERE a.consumer = name)
    INTO horizon, any_aside;
    IF cardinality(inserted) = cardinality(biz_ids) AND NOT any_aside AND (horizon > ANY (times)) IS NOT TRUE THEN
        RETURN;
    END IF;

    RETURN QUERY
    WITH message AS (
        SELECT m.*, ROW(m.biz_id, m.source, m.type, m.occurrence)::text IN (SELECT unnest(inserted)) AS is_new
        FROM unnest(biz_ids, sources, types, occurrences, times, topics, keys) WITH ORDINALITY AS m(biz_id, source, type, occurrence, time, topic, key, n)
    ), counted AS MATERIALIZED (
        SELECT k.places, (SELECT count(*) FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, k.topic, k.key)) AS ahead
        FROM (SELECT m.topic, m.key, array_agg(m.n) AS places FROM message AS m WHERE any_aside GROUP BY m.topic, m.key) AS k
    )
    SELECT n, NULL::timestamptz, NULL::bigint, c.ahead, false FROM counted AS c, unnest(c.places) AS n WHERE c.ahead > 0
    UNION ALL
    SELECT m.n, NULL, NULL, 0, true FROM message AS m WHERE m.time < horizon AND m.source <> ''
    UNION ALL
    SELECT m.n, coalesce(i.applied_at, now()), i.payload_hash, 0, false FROM message AS m LEFT JOIN LATERAL (
        SELECT i.applied_at, i.payload_hash FROM {schema}.inbox AS i
        WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS i ON true WHERE NOT m.is_new
    UNION ALL
    -- Someone has deleted the claim of a message that is still aside. Concatenating
    -- to the consumer keeps this probe on the index of biz IDs.
    SELECT m.n, a.stored_at, NULL, 0, false FROM message AS m, LATERAL (
        SELECT a.stored_at FROM {schema}.inbox_aside AS a
        WHERE (a.biz_id, a.consumer || '', a.source, a.type, a.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS a WHERE m.is_new AND any_aside;

    -- A duplicate is acknowledged on the strength of another transaction's claim.
    IF cardinality(inserted) IS DISTINCT FROM cardinality(biz_ids) THEN
        PERFORM {schema}.await_standby();
    END IF;
END
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.inbox_claim_messages TO PUBLIC;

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
