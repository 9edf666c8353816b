-- +goose Up

-- The times that a relay found its database back at an earlier state, as after
-- a failover to a standby that lagged. Events that it had published may no
-- longer be in the outbox. A row stays until an operator clears it.
CREATE TABLE {schema}.outbox_rewind (
    noticed_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    read_up_to  bigint NOT NULL, -- the highest position that the relay had read
    rewound_to  bigint NOT NULL, -- the highest position that the outbox still had
    CONSTRAINT outbox_rewind_pkey PRIMARY KEY (noticed_at)
);
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_gap', 'SELECT, INSERT ON {schema}.outbox_rewind');
CALL {schema}.carry_grants('SELECT', '{schema}.outbox_cursor', 'SELECT ON {schema}.outbox_rewind');
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_discarded', 'DELETE ON {schema}.outbox_rewind');

-- PostgreSQL refuses to update or delete in a published table that has no replica
-- identity. The archives have no key to serve as one, so the whole row does.
ALTER TABLE {schema}.outbox_archive REPLICA IDENTITY FULL;
ALTER TABLE {schema}.inbox_archive REPLICA IDENTITY FULL;

-- The sequences, among the given ones or else all, that could hand out a number out
-- of order: those that are below the highest number in use, as after a copy by
-- logical replication, and those that cache, skip or cycle. It runs as the owner,
-- so that a relay's role can check the sequences of tables that it may not read.
-- +goose StatementBegin
CREATE FUNCTION {schema}.faulty_sequences(among text[] DEFAULT NULL) RETURNS TABLE (name text, highest bigint, behind boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = on SET enable_incremental_sort = off AS $$
    WITH used(name, id, last, highest) AS MATERIALIZED (
        SELECT * FROM (
            SELECT 'outbox_position' AS name, tableoid, last_value - (NOT is_called)::int,
                greatest((SELECT max(position) FROM {schema}.outbox), (SELECT mark FROM {schema}.outbox_cursor))
            FROM {schema}.outbox_position
            UNION ALL
            SELECT 'outbox_aside_seq_seq', tableoid, last_value - (NOT is_called)::int, (
                -- Each relay checks this one as it starts, so it jumps through an index from topic to topic.
                WITH RECURSIVE newest AS (
                    (SELECT topic, seq FROM {schema}.outbox_aside ORDER BY topic DESC, seq DESC LIMIT 1)
                    UNION ALL
                    SELECT a.* FROM newest, LATERAL (
                        SELECT topic, seq FROM {schema}.outbox_aside WHERE topic < newest.topic ORDER BY topic DESC, seq DESC LIMIT 1) AS a
                )
                SELECT max(seq) FROM newest)
            FROM {schema}.outbox_aside_seq_seq
            UNION ALL
            SELECT 'outbox_scheduled_seq_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(seq) FROM {schema}.outbox_scheduled)
            FROM {schema}.outbox_scheduled_seq_seq
            UNION ALL
            SELECT 'inbox_aside_seq_seq', tableoid, last_value - (NOT is_called)::int,
                greatest((SELECT max(seq) FROM {schema}.inbox_aside), (SELECT max(seq) FROM {schema}.inbox_discarded))
            FROM {schema}.inbox_aside_seq_seq
            UNION ALL
            SELECT 'machine_history_seq_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(seq) FROM {schema}.machine_history)
            FROM {schema}.machine_history_seq_seq
            UNION ALL
            SELECT 'schema_version_id_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(id)::bigint FROM {schema}.schema_version)
            FROM {schema}.schema_version_id_seq
        ) AS each_one WHERE among IS NULL OR name = ANY (among)
    )
    SELECT name, coalesce(highest, 0), last < coalesce(highest, 0) FROM used JOIN pg_sequence ON seqrelid = id
    WHERE last < highest OR seqcache <> 1 OR seqincrement <> 1 OR seqcycle ORDER BY name
$$;
-- +goose StatementEnd

-- Removes what Go's strings.TrimSpace does: Unicode's white space, at both ends.
-- The pattern lists it as UTF-8 in hex, which a database of any encoding can read.
-- +goose StatementBegin
CREATE FUNCTION {schema}.trim_space(value text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN value COLLATE "C" ~ '^[!-~]+$' THEN value ELSE convert_from(decode(regexp_replace(
        encode(convert_to(value, getdatabaseencoding()), 'hex'),
        replace('^SPACE+|SPACE+$', 'SPACE', '(?:0[9a-d]|20|c285|c2a0|e19a80|e2808[0-9a]|e280a[89f]|e2819f|e38080)'),
        '', 'g'), 'hex'), getdatabaseencoding()) END
$$;
-- +goose StatementEnd

-- Checks and stores an event, for the functions below. Its rules are those of the
-- Go package outbox. content_type applies unless the headers give one.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_add(
    source text, topic text, type text, payload bytea, key text, biz_id text, headers jsonb,
    deliver_at timestamptz, delay interval, occurrence text, content_type text, tombstone boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    new_id  text := {schema}.new_ulid();
    -- Added in UTC, a day is 24 hours whatever the session's time zone.
    due     timestamptz := coalesce(deliver_at, (clock_timestamp() AT TIME ZONE 'UTC' + delay) AT TIME ZONE 'UTC');
    size    bigint := octet_length(payload);
    size_limit bigint := coalesce(nullif(nullif(current_setting('pgonce.max_event_bytes', true), '')::bigint, 0), 1000000);
    header  record;
    problem text;
    tenant_prefix text := ''; -- what for_tenant has put before the source, and the key gets too
BEGIN
    source := {schema}.trim_space(source);
    IF starts_with(source COLLATE "C", 'pgonce-tenant:') THEN
        tenant_prefix := CASE WHEN {schema}.tenant_of(source) <> '' THEN split_part(source COLLATE "C", '/', 1) || '/' ELSE '' END;
    END IF;
    key := coalesce(nullif(key, ''), nullif(biz_id, ''));
    headers := nullif(nullif(headers, 'null'), '{}');
    problem := CASE
        WHEN coalesce(source, '') = '' THEN 'source is empty: give the stable name of the producer'
        WHEN coalesce({schema}.trim_space(type), '') = '' THEN 'type is empty: name the kind of event, such as order.placed'
        WHEN coalesce(topic, '') COLLATE "C" !~ '^[a-zA-Z0-9._-]{1,249}$' OR topic IN ('.', '..')
            THEN 'topic is invalid: use 1 to 249 letters, digits, dots, underscores and hyphens'
        WHEN payload IS NULL THEN 'payload is NULL: pass an empty bytea or a JSON null for an event without one, or call enqueue_tombstone'
        WHEN tombstone AND key IS NULL THEN 'key is empty: give the key that the tombstone deletes'
        WHEN octet_length(source) > 255 THEN 'source is over 255 bytes: shorten it'
        WHEN octet_length(type) > 255 THEN 'type is over 255 bytes: shorten it'
        WHEN octet_length(biz_id) > 255 THEN 'biz_id is over 255 bytes: shorten or hash it'
        WHEN octet_length(occurrence) > 255 THEN 'occurrence is over 255 bytes: shorten it'
        WHEN octet_length(key) > 1024 THEN 'key is over 1024 bytes: shorten or hash it'
        WHEN octet_length(tenant_prefix || key) > 1024 THEN 'tenant and key are stored together, and are over 1024 bytes: shorten or hash the key'
        WHEN jsonb_typeof(headers) <> 'object' THEN 'headers is not a JSON object: pass an object of strings'
        WHEN deliver_at IS NOT NULL AND delay IS NOT NULL THEN 'deliver_at and delay are both set: give one'
        WHEN delay < '0' THEN 'delay is negative: give zero or more'
        WHEN due NOT BETWEEN '0001-01-01 00:00+00' AND '9999-12-31 23:59:59.999999+00'
            THEN 'deliver_at or delay is out of range: stay within the years 1 to 9999'
        WHEN occurrence <> '' AND due IS NULL THEN 'occurrence is set on an event that is not scheduled: give deliver_at or delay'
    END;
    IF problem IS NULL AND headers IS NOT NULL THEN
        -- Under the "C" collation I is lowered to i, in a Turkish database too.
        FOR header IN SELECT name, lower(name COLLATE "C") AS lowered, jsonb_typeof(value) AS kind, value #>> '{}' AS value
            FROM jsonb_each(headers) AS h(name, value)
        LOOP
            size := size + octet_length(header.name) + octet_length(header.value);
            IF header.kind <> 'string' THEN
                problem := format('headers: %s is not a string: quote its value', to_json(header.name));
            ELSIF header.name = '' THEN
                problem := 'headers: a name is empty: name each header';
            ELSIF header.lowered IN ('ce_specversion', 'ce_id', 'ce_source', 'ce_type', 'ce_time', 'ce_bizid',
                    'ce_occurrence', 'ce_partitionkey', '_watermill_message_uuid', 'pgonce_tombstone') THEN
                problem := format('headers: %s is reserved: choose another name', to_json(header.name));
            ELSIF header.lowered = 'content-type' THEN
                IF octet_length(header.value) > 255 THEN
                    problem := 'headers: content-type is over 255 bytes: shorten it';
                END IF;
                content_type := coalesce(nullif(header.value, ''), content_type);
                headers := nullif(headers - header.name, '{}');
            END IF;
        END LOOP;
    END IF;
    IF problem IS NOT NULL OR size > size_limit THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: ' || coalesce(problem, format(
            'payload and headers are %s bytes, over the limit of %s: send a reference, or raise the setting pgonce.max_event_bytes and the broker''s limit',
            size, size_limit));
    END IF;

    IF tombstone THEN
        headers := coalesce(headers, '{}') || '{"pgonce_tombstone": "true"}';
    END IF;
    biz_id := coalesce(nullif(biz_id, ''), new_id);
    IF due IS NULL THEN
        INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, content_type, headers, payload)
        VALUES (new_id, source, topic, type, tenant_prefix || coalesce(key, new_id), biz_id, content_type, headers, payload);
    ELSE
        INSERT INTO {schema}.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
        VALUES (due, new_id, source, topic, type, tenant_prefix || coalesce(key, new_id), biz_id,
            coalesce(nullif(occurrence, ''), {schema}.occurrence_of(deliver_at, delay)), content_type, headers, payload);
    END IF;
    RETURN new_id;
END
$$;
-- +goose StatementEnd

-- Enqueues an event for deliver_at, or after delay, or with neither at once.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION {schema}.schedule(
    source text, topic text, type text, payload bytea, key text DEFAULT NULL, biz_id text DEFAULT NULL,
    headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL, delay interval DEFAULT NULL,
    occurrence text DEFAULT NULL
) RETURNS text LANGUAGE sql AS $$
    SELECT {schema}.outbox_add(source, topic, type, payload, key, biz_id, headers, deliver_at, delay, occurrence, '', false)
$$;
-- +goose StatementEnd

-- Like schedule, for a JSON payload. It travels as UTF-8.
-- +goose StatementBegin
CREATE FUNCTION {schema}.enqueue_json(
    source text, topic text, type text, payload jsonb, key text DEFAULT NULL, biz_id text DEFAULT NULL,
    headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL, delay interval DEFAULT NULL,
    occurrence text DEFAULT NULL
) RETURNS text LANGUAGE sql AS $$
    SELECT {schema}.outbox_add(source, topic, type, convert_to(payload::text, 'UTF8'), key, biz_id, headers,
        deliver_at, delay, occurrence, 'application/json', false)
$$;
-- +goose StatementEnd

-- Like schedule, for an event with no value at all, which deletes its key from a compacted topic.
-- +goose StatementBegin
CREATE FUNCTION {schema}.enqueue_tombstone(
    source text, topic text, type text, key text, biz_id text DEFAULT NULL,
    headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL, delay interval DEFAULT NULL,
    occurrence text DEFAULT NULL
) RETURNS text LANGUAGE sql AS $$
    SELECT {schema}.outbox_add(source, topic, type, '', key, biz_id, headers, deliver_at, delay, occurrence, '', true)
$$;
-- +goose StatementEnd

-- Cancels the scheduled events of one operation, or only its given occurrence.
-- True means that they were still waiting, and never go out if the caller commits.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION {schema}.cancel(source text, type text, biz_id text, occurrence text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- Events from before version 4 of the schema have their source untrimmed.
    DELETE FROM {schema}.outbox_scheduled AS s
    WHERE s.biz_id = cancel.biz_id AND s.source IN (cancel.source, {schema}.trim_space(cancel.source)) AND s.type = cancel.type
        AND (coalesce(cancel.occurrence, '') = '' OR s.occurrence = cancel.occurrence);
    IF FOUND THEN
        RETURN true;
    END IF;
    -- Whoever took the event away may have a commit that the standby still lacks.
    PERFORM {schema}.await_standby();
    RETURN false;
END
$$;
-- +goose StatementEnd

-- A row's ID as machine_history has it: the same text from every session.
-- +goose StatementBegin
CREATE FUNCTION {schema}.machine_row_id(id anyelement) RETURNS text LANGUAGE plpgsql STABLE
SET DateStyle = 'ISO, YMD' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC' SET bytea_output = 'hex' SET extra_float_digits = 1 AS $$
BEGIN
    RETURN id::text;
END
$$;
-- +goose StatementEnd

GRANT EXECUTE ON FUNCTION {schema}.trim_space, {schema}.outbox_add, {schema}.enqueue_json, {schema}.enqueue_tombstone,
    {schema}.machine_row_id, {schema}.faulty_sequences TO PUBLIC;
