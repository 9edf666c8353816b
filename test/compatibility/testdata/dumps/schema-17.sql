SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA pgonce;
CREATE FUNCTION pgonce.await_standby() RETURNS boolean
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' THEN setval('"pgonce".standby_probe', 1) = 1 ELSE false END
$$;
CREATE FUNCTION pgonce.cancel(source text, type text, biz_id text, occurrence text DEFAULT NULL::text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- Events from before version 4 of the schema have their source untrimmed.
    DELETE FROM "pgonce".outbox_scheduled AS s
    WHERE s.biz_id = cancel.biz_id AND s.source IN (cancel.source, "pgonce".trim_space(cancel.source)) AND s.type = cancel.type
        AND (coalesce(cancel.occurrence, '') = '' OR s.occurrence = cancel.occurrence);
    IF FOUND THEN
        RETURN true;
    END IF;
    -- Whoever took the event away may have a commit that the standby still lacks.
    PERFORM "pgonce".await_standby();
    RETURN false;
END
$$;
CREATE FUNCTION pgonce.claim(consumer text, source text, type text, biz_id text, occurrence text DEFAULT ''::text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
    INSERT INTO "pgonce".inbox (consumer, source, type, biz_id, occurrence)
    VALUES ("pgonce".stored_form(btrim(consumer)), "pgonce".stored_form(source), "pgonce".stored_form(type),
        "pgonce".stored_form(biz_id), "pgonce".stored_form(coalesce(occurrence, '')))
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN true;
    END IF;
    PERFORM "pgonce".await_standby();
    RETURN false;
END
$$;
CREATE PROCEDURE pgonce.clean_up(IN consumer text, IN retention interval DEFAULT '90 days'::interval, IN archive boolean DEFAULT false)
    LANGUAGE plpgsql
    AS $$
DECLARE
    name  text := "pgonce".stored_form(btrim(consumer));
    after timestamptz;
BEGIN
    IF coalesce(btrim(consumer), '') = '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: consumer is empty: give the name that you pass to claim';
    ELSIF retention IS NULL OR retention < '1 minute' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: retention is too short: give at least a minute, such as ''90 days''';
    END IF;
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    PERFORM "pgonce".inbox_raise_horizon(name, retention);
    LOOP
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        SELECT reached INTO after FROM "pgonce".inbox_remove_expired(name, retention, archive, after);
        EXIT WHEN after IS NULL;
    END LOOP;
END
$$;
CREATE FUNCTION pgonce.enqueue(source text, topic text, type text, payload bytea, key text DEFAULT NULL::text, biz_id text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS text
    LANGUAGE sql
    AS $$
    SELECT "pgonce".schedule(source, topic, type, payload, key, biz_id, headers, deliver_at)
$$;
CREATE FUNCTION pgonce.enqueue_json(source text, topic text, type text, payload jsonb, key text DEFAULT NULL::text, biz_id text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, occurrence text DEFAULT NULL::text) RETURNS text
    LANGUAGE sql
    AS $$
    SELECT "pgonce".outbox_add(source, topic, type, convert_to(payload::text, 'UTF8'), key, biz_id, headers,
        deliver_at, delay, occurrence, 'application/json', false)
$$;
CREATE FUNCTION pgonce.enqueue_tombstone(source text, topic text, type text, key text, biz_id text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, occurrence text DEFAULT NULL::text) RETURNS text
    LANGUAGE sql
    AS $$
    SELECT "pgonce".outbox_add(source, topic, type, '', key, biz_id, headers, deliver_at, delay, occurrence, '', true)
$$;
CREATE FUNCTION pgonce.faulty_sequences(among text[] DEFAULT NULL::text[]) RETURNS TABLE(name text, highest bigint, behind boolean)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET row_security TO 'on'
    SET enable_incremental_sort TO 'off'
    AS $$
    WITH used(name, id, last, highest) AS MATERIALIZED (
        SELECT * FROM (
            SELECT 'outbox_position' AS name, tableoid, last_value - (NOT is_called)::int,
                greatest((SELECT max(position) FROM "pgonce".outbox), (SELECT mark FROM "pgonce".outbox_cursor))
            FROM "pgonce".outbox_position
            UNION ALL
            SELECT 'outbox_aside_seq_seq', tableoid, last_value - (NOT is_called)::int, (
                -- Each relay checks this one as it starts, so it jumps through an index from topic to topic.
                WITH RECURSIVE newest AS (
                    (SELECT topic, seq FROM "pgonce".outbox_aside ORDER BY topic DESC, seq DESC LIMIT 1)
                    UNION ALL
                    SELECT a.* FROM newest, LATERAL (
                        SELECT topic, seq FROM "pgonce".outbox_aside WHERE topic < newest.topic ORDER BY topic DESC, seq DESC LIMIT 1) AS a
                )
                SELECT max(seq) FROM newest)
            FROM "pgonce".outbox_aside_seq_seq
            UNION ALL
            SELECT 'outbox_scheduled_seq_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(seq) FROM "pgonce".outbox_scheduled)
            FROM "pgonce".outbox_scheduled_seq_seq
            UNION ALL
            SELECT 'inbox_aside_seq_seq', tableoid, last_value - (NOT is_called)::int,
                greatest((SELECT max(seq) FROM "pgonce".inbox_aside), (SELECT max(seq) FROM "pgonce".inbox_discarded))
            FROM "pgonce".inbox_aside_seq_seq
            UNION ALL
            SELECT 'machine_history_seq_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(seq) FROM "pgonce".machine_history)
            FROM "pgonce".machine_history_seq_seq
            UNION ALL
            SELECT 'schema_version_id_seq', tableoid, last_value - (NOT is_called)::int, (SELECT max(id)::bigint FROM "pgonce".schema_version)
            FROM "pgonce".schema_version_id_seq
        ) AS each_one WHERE among IS NULL OR name = ANY (among)
    )
    SELECT name, coalesce(highest, 0), last < coalesce(highest, 0) FROM used JOIN pg_sequence ON seqrelid = id
    WHERE last < highest OR seqcache <> 1 OR seqincrement <> 1 OR seqcycle ORDER BY name
$$;
CREATE FUNCTION pgonce.for_tenant(tenant text, source text) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    plain  text := "pgonce".trim_space(source);
    folded text := 'pgonce-tenant:' || replace(replace(tenant COLLATE "C", '%', '%25'), '/', '%2F') || '/' || plain;
BEGIN
    -- An empty source is for the function that gets it to refuse.
    IF coalesce(tenant, '') = '' OR coalesce(plain, '') = '' THEN
        RETURN source;
    ELSIF octet_length(folded) > 255 THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'pgonce: tenant and source are stored together, and are %s bytes over the limit of 255: shorten or hash the tenant', octet_length(folded) - 255);
    END IF;
    RETURN folded;
END
$$;
CREATE FUNCTION pgonce.inbox_admit(name text, of_gate text, new_lease bigint, lease_seconds double precision, room bigint, slot_bytes bigint, most_running bigint, per_second double precision, probe_seconds double precision, expired_before timestamp with time zone, paused text[]) RETURNS double precision
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    moment   timestamptz := clock_timestamp(); -- now() is from before the wait for the lock
    shared   "pgonce".inbox_gate;
    probing  boolean;
    vacant   bigint; -- under most_running
    allowed  bigint := room;
    started  bigint := 0;
    spared   bigint := 0; -- leased outside the limits
    one      record;
    next_due timestamptz;
BEGIN
    SELECT * INTO shared FROM "pgonce".inbox_gate AS g WHERE (g.consumer, g.gate) = (name, of_gate);
    probing := probe_seconds > 0 AND shared.open_since IS NOT NULL;
    IF most_running > 0 THEN
        -- A row that is locked is in a transaction, and counts as running even if its lease has ended.
        UPDATE "pgonce".inbox_aside SET lease = NULL, tries = coalesce(tries, 0) + 1 WHERE ctid = ANY (ARRAY(
            SELECT a.ctid FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.lease IS NOT NULL AND a.retry_at <= moment FOR UPDATE SKIP LOCKED));
        SELECT most_running - count(*) INTO vacant FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.lease IS NOT NULL;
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
                "pgonce".inbox_ages_from(a.event_time, a.stored_at, a.restarted_at, a.origin) < expired_before OR a.type = ANY (paused) AS will_not_run
            FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.waits_for) = (name, of_gate) AND a.waits_for <> 'key' AND a.parked_at IS NULL AND a.retry_at <= moment
            ORDER BY a.retry_at, a.seq LIMIT greatest(allowed, 0) + 100
        ) AS due ORDER BY CASE WHEN probing THEN due.tries END, due.retry_at, due.seq
    LOOP
        EXIT WHEN room <= 0;
        CONTINUE WHEN started >= allowed AND NOT one.will_not_run;
        PERFORM FROM "pgonce".inbox_aside AS a WHERE a.ctid = one.place FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        -- waits_for is only a hint, so order is checked here. A reprocess can put rows ahead of one at a gate.
        PERFORM FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, one.topic, one.key) AND a.seq < one.seq ORDER BY a.seq DESC LIMIT 1;
        IF FOUND THEN
            UPDATE "pgonce".inbox_aside AS a SET waits_for = 'key', lease = NULL WHERE a.ctid = one.place;
            CONTINUE;
        END IF;
        UPDATE "pgonce".inbox_aside AS a
        SET lease = new_lease, retry_at = moment + interval '1 s' * lease_seconds, tries = one.tries + (a.lease IS NOT NULL)::int
        WHERE a.ctid = one.place;
        room := room - one.slots;
        started := started + (NOT one.will_not_run)::int;
        spared := spared + one.will_not_run::int;
    END LOOP;
    IF started > 0 AND (per_second > 0 OR probing) THEN
        shared.next_at := shared.next_at + interval '1 s' * started / nullif(per_second, 0);
        shared.probe_at := moment + interval '1 s' * probe_seconds;
        INSERT INTO "pgonce".inbox_gate AS g (consumer, gate, used_at, next_at) VALUES (name, of_gate, moment, shared.next_at)
        ON CONFLICT ON CONSTRAINT inbox_gate_pkey
        DO UPDATE SET used_at = moment, next_at = shared.next_at, probe_at = CASE WHEN probing THEN shared.probe_at ELSE g.probe_at END;
    END IF;
    SELECT a.retry_at INTO next_due FROM "pgonce".inbox_aside AS a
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
CREATE FUNCTION pgonce.inbox_ages_from(event_time timestamp with time zone, stored_at timestamp with time zone, restarted_at timestamp with time zone, origin text) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    AS $$
SELECT greatest(coalesce(event_time, stored_at), restarted_at, CASE WHEN origin = 'reprocessed from the outbox' THEN stored_at END)
$$;
CREATE FUNCTION pgonce.inbox_check_horizon(name text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name FOR SHARE;
    RAISE no_data_found;
EXCEPTION WHEN no_data_found THEN
    RETURN;
END
$$;
CREATE FUNCTION pgonce.inbox_claim(name text, idle_ms bigint, biz_ids text[], sources text[], types text[], occurrences text[], message_ids text[], times bigint[], hashes bigint[], topics text[], keys text[], OUT duplicates bigint[], OUT first_times bigint[], OUT first_hashes bigint[], OUT rows_ahead bigint[], OUT horizon_time bigint) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    idle    text := "pgonce".inbox_limit_idle(idle_ms);
    cleaned timestamptz;
BEGIN
    -- Sorted, so that two instances claiming the same messages cannot deadlock.
    WITH claimed AS (
        INSERT INTO "pgonce".inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, payload_hash)
        SELECT m.biz_id, name, m.source, m.type, m.occurrence, m.id,
            coalesce(timestamptz 'epoch' + nullif(m.time, 0) * interval '1 microsecond', now()), nullif(m.hash, 0)
        FROM unnest(biz_ids, sources, types, occurrences, message_ids, times, hashes) AS m(biz_id, source, type, occurrence, id, time, hash)
        ORDER BY m.biz_id COLLATE "C", m.source COLLATE "C", m.type COLLATE "C", m.occurrence COLLATE "C"
        ON CONFLICT DO NOTHING
        RETURNING biz_id, source, type, occurrence
    )
    SELECT array_agg(m.n) INTO duplicates
    FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n)
    WHERE (SELECT count(*) FROM claimed) < cardinality(biz_ids)
        AND (m.biz_id, m.source, m.type, m.occurrence) NOT IN (SELECT * FROM claimed);
    IF duplicates IS NOT NULL THEN
        SELECT array_agg(m.n), array_agg(coalesce((extract(epoch FROM i.applied_at) * 1e6)::bigint, 0)), array_agg(coalesce(i.payload_hash, 0))
        INTO duplicates, first_times, first_hashes
        FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n)
        LEFT JOIN LATERAL (
            SELECT i.applied_at, i.payload_hash FROM "pgonce".inbox AS i
            WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence)
            LIMIT 1
        ) AS i ON true
        WHERE m.n IN (SELECT unnest(duplicates));
    END IF;
    -- What follows must be read after the claim, which may have waited for a
    -- transaction that parked an earlier message or cleaned up this one's claim.
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM "pgonce".inbox_check_horizon(name);
    END IF;
    SELECT c.horizon INTO cleaned FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name;
    IF cleaned > 'epoch' THEN
        horizon_time := extract(epoch FROM least(cleaned, '9999-12-31Z')) * 1e6;
    END IF;
    IF EXISTS (SELECT FROM "pgonce".inbox_aside AS a WHERE a.consumer = name) THEN
        WITH message AS (
            SELECT * FROM unnest(topics, keys) WITH ORDINALITY AS m(topic, key, n)
        ), counted AS MATERIALIZED (
            SELECT k.places, (SELECT count(*) FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, k.topic, k.key)) AS ahead
            FROM (SELECT topic, key, array_agg(n) AS places FROM message GROUP BY topic, key) AS k
        )
        SELECT array_agg(ahead ORDER BY n) INTO rows_ahead FROM counted, unnest(places) AS n;
    END IF;
END
$$;
CREATE FUNCTION pgonce.inbox_claim_one(name text, idle_ms bigint, its_biz_id text, its_source text, its_type text, its_occurrence text, its_id text, its_time timestamp with time zone, its_hash bigint, its_topic text, its_key text) RETURNS bigint[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    usual boolean;
    idle  text;
BEGIN
    INSERT INTO "pgonce".inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, payload_hash)
    VALUES (its_biz_id, name, its_source, its_type, its_occurrence, its_id, coalesce(its_time, now()), its_hash)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN coalesce((
            SELECT ARRAY[1, (extract(epoch FROM i.applied_at) * 1e6)::bigint, coalesce(i.payload_hash, 0)] FROM "pgonce".inbox AS i
            WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (its_biz_id, name, its_source, its_type, its_occurrence)
        ), '{1,0,0}');
    END IF;
    SELECT (its_time IS NULL OR its_time >= c.horizon) AND current_setting('transaction_isolation') = 'read committed'
            AND NOT EXISTS (SELECT FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, its_topic, its_key)),
        "pgonce".inbox_limit_idle(idle_ms)
    INTO usual, idle FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name;
    IF usual THEN
        RETURN NULL;
    END IF;
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM "pgonce".inbox_check_horizon(name);
    END IF;
    RETURN ARRAY[0,
        (SELECT count(*) FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, its_topic, its_key)),
        coalesce((SELECT (extract(epoch FROM least(c.horizon, '9999-12-31Z')) * 1e6)::bigint
            FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name AND c.horizon > 'epoch'), 0)];
END
$$;
CREATE FUNCTION pgonce.inbox_current_epoch() RETURNS TABLE(epoch bigint)
    LANGUAGE sql STABLE
    AS $$
SELECT hashtextextended(
    coalesce(pg_relation_filepath('"pgonce".inbox'), "pgonce".inbox_shard_files())
        || coalesce((SELECT v.xmin::text FROM "pgonce".schema_version AS v WHERE v.version_id = 0 LIMIT 1), ''),
    interval_hash_extended(pg_postmaster_start_time() - timestamptz '2000-01-01Z', 0))
$$;
CREATE FUNCTION pgonce.inbox_epoch() RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    LOCK TABLE ONLY "pgonce".inbox IN ACCESS SHARE MODE;
    RETURN (SELECT epoch FROM "pgonce".inbox_current_epoch());
END
$$;
CREATE FUNCTION pgonce.inbox_first_claims(name text, biz_ids text[], sources text[], types text[], occurrences text[]) RETURNS TABLE(place bigint, microseconds bigint, payload_hash bigint)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET row_security TO 'off'
    AS $$
BEGIN
    PERFORM "pgonce".await_standby();
    RETURN QUERY SELECT m.n, (extract(epoch FROM coalesce(i.applied_at, now())) * 1e6)::bigint, coalesce(i.payload_hash, 0)
    FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n) LEFT JOIN LATERAL (
        SELECT i.applied_at, i.payload_hash FROM "pgonce".inbox AS i
        WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS i ON true;
END
$$;
CREATE FUNCTION pgonce.inbox_heads(name text) RETURNS TABLE(topic text, key text, retry_at timestamp with time zone, parked_at timestamp with time zone)
    LANGUAGE sql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
    WITH RECURSIVE head AS (
        (SELECT a.topic, a.key, a.retry_at, a.parked_at FROM "pgonce".inbox_aside AS a
        WHERE a.consumer = name ORDER BY a.topic, a.key, a.seq LIMIT 1)
        UNION ALL
        SELECT next.* FROM head, LATERAL (
            SELECT a.topic, a.key, a.retry_at, a.parked_at FROM "pgonce".inbox_aside AS a
            WHERE a.consumer = name AND (a.topic, a.key) > (head.topic, head.key)
            ORDER BY a.topic, a.key, a.seq LIMIT 1
        ) AS next
    )
    SELECT * FROM head
$$;
CREATE FUNCTION pgonce.inbox_key_aside(name text, of_topic text, of_key text, OUT counted_rows bigint, OUT last_tally bigint, OUT gated boolean, OUT resting boolean, OUT no_failure boolean) RETURNS record
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    SELECT 1 + greatest(0, newest.tally - coalesce(oldest.tally, 0)), newest.tally, coalesce(oldest.waits_for <> 'key', false),
        oldest.parked_at IS NOT NULL OR oldest.retry_at > now() + interval '1 second' OR coalesce(oldest.waits_for <> 'key', false),
        oldest.deferred IS TRUE AND oldest.reason = ''
    INTO counted_rows, last_tally, gated, resting, no_failure
    FROM (SELECT a.tally, a.waits_for, a.parked_at, a.retry_at, a.deferred, a.reason FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (name, of_topic, of_key) ORDER BY a.seq LIMIT 1) AS oldest,
        (SELECT a.tally FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (name, of_topic, of_key) ORDER BY a.seq DESC LIMIT 1) AS newest;
END
$$;
CREATE FUNCTION pgonce.inbox_limit_idle(milliseconds bigint) RETURNS text
    LANGUAGE sql
    AS $$
    SELECT CASE WHEN current_setting('idle_in_transaction_session_timeout') = '0'
        THEN set_config('idle_in_transaction_session_timeout', milliseconds::text, true) END
$$;
CREATE FUNCTION pgonce.inbox_obstacles(name text, biz_ids text[], sources text[], types text[], occurrences text[], times timestamp with time zone[], topics text[], keys text[]) RETURNS TABLE(place bigint, rows_ahead bigint, too_old boolean, aside_since bigint, gated boolean)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET row_security TO 'off'
    AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM "pgonce".inbox_check_horizon(name);
    END IF;
    IF (SELECT c.horizon FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name) > ANY (times) THEN
        RETURN QUERY SELECT m.n, 0::bigint, true, 0::bigint, false FROM unnest(times, sources) WITH ORDINALITY AS m(time, source, n)
        WHERE m.time < (SELECT c.horizon FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name) AND m.source <> '';
    END IF;
    -- In a large table this look may pass over many deleted rows, which pays only for many messages.
    IF cardinality(keys) > 100 OR pg_relation_size('"pgonce".inbox_aside') < 1 << 20 THEN
        IF NOT EXISTS (SELECT FROM "pgonce".inbox_aside AS a WHERE a.consumer = name) THEN
            RETURN;
        END IF;
    END IF;
    RETURN QUERY
    WITH waiting AS MATERIALIZED (
        SELECT k.* FROM (SELECT m.topic, m.key, array_agg(m.n) AS places FROM unnest(topics, keys) WITH ORDINALITY AS m(topic, key, n) GROUP BY m.topic, m.key) AS k,
            LATERAL (SELECT FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (name, k.topic, k.key) LIMIT 1) AS any_row
    )
    SELECT unnest(w.places), ahead.counted_rows, false, 0::bigint, ahead.gated FROM waiting AS w, "pgonce".inbox_key_aside(name, w.topic, w.key) AS ahead
    UNION ALL
    -- Concatenating to the consumer keeps this probe on the index of biz IDs.
    SELECT m.n, 0, false, (extract(epoch FROM a.stored_at) * 1e6)::bigint, false
    FROM unnest(biz_ids, sources, types, occurrences) WITH ORDINALITY AS m(biz_id, source, type, occurrence, n), LATERAL (
        SELECT a.stored_at FROM "pgonce".inbox_aside AS a
        WHERE (a.biz_id, a.consumer || '', a.source, a.type, a.occurrence) = (m.biz_id, name, m.source, m.type, m.occurrence) LIMIT 1
    ) AS a;
END
$$;
CREATE FUNCTION pgonce.inbox_raise_horizon(name text, keep_for interval) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    cutoff timestamptz := now() - keep_for;
    newest timestamptz;
BEGIN
    SELECT greatest(i.event_time, i.applied_at) INTO newest FROM "pgonce".inbox AS i
    WHERE i.consumer = name AND greatest(i.event_time, i.applied_at) < cutoff
        AND NOT EXISTS (SELECT FROM "pgonce".inbox_aside AS a
            WHERE (a.biz_id, a.consumer || '', a.source, a.type, a.occurrence) = (i.biz_id, name, i.source, i.type, i.occurrence) OFFSET 0)
    ORDER BY greatest(i.event_time, i.applied_at) DESC LIMIT 1;
    IF FOUND THEN
        INSERT INTO "pgonce".inbox_consumer (consumer) VALUES (name) ON CONFLICT DO NOTHING;
        UPDATE "pgonce".inbox_consumer AS c SET horizon = newest + interval '1 microsecond' WHERE c.consumer = name AND c.horizon <= newest;
    END IF;
END
$$;
CREATE FUNCTION pgonce.inbox_release_next() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    following tid[] := ARRAY(
        SELECT next.ctid FROM (SELECT consumer, topic, key, min(seq) AS seq FROM gone GROUP BY consumer, topic, key) AS g, LATERAL (
            SELECT a.ctid, a.waits_for FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key) = (g.consumer, g.topic, g.key) AND a.seq > g.seq ORDER BY a.seq LIMIT 1
        ) AS next WHERE next.waits_for = 'key');
BEGIN
    IF following <> '{}' THEN
        UPDATE "pgonce".inbox_aside SET waits_for = NULL
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM "pgonce".inbox_aside WHERE ctid = ANY (following) FOR UPDATE SKIP LOCKED));
    END IF;
    RETURN NULL;
END
$$;
CREATE FUNCTION pgonce.inbox_remove_expired(name text, keep_for interval, archive boolean, after timestamp with time zone, OUT removed integer, OUT reached timestamp with time zone) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_custom_plan'
    AS $$
DECLARE
    bound timestamptz := (SELECT least(c.horizon, now() - keep_for) FROM "pgonce".inbox_consumer AS c WHERE c.consumer = name);
    kept  "pgonce".inbox_archive[];
BEGIN
    WITH expired AS MATERIALIZED (
        SELECT i.biz_id, i.consumer, i.source, i.type, i.occurrence FROM "pgonce".inbox AS i
        WHERE i.consumer = name AND greatest(i.event_time, i.applied_at) >= coalesce(after, '-infinity') AND greatest(i.event_time, i.applied_at) < bound
            AND NOT EXISTS (SELECT FROM "pgonce".inbox_aside AS a
                WHERE (a.biz_id, a.consumer || '', a.source, a.type, a.occurrence) = (i.biz_id, name, i.source, i.type, i.occurrence) OFFSET 0)
        ORDER BY greatest(i.event_time, i.applied_at) LIMIT 2000
        FOR UPDATE OF i SKIP LOCKED
    ), gone AS (
        DELETE FROM "pgonce".inbox AS i USING expired AS e
        WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (e.biz_id, e.consumer, e.source, e.type, e.occurrence)
        RETURNING i.*
    )
    SELECT count(*), max(greatest(event_time, applied_at)), array_agg(ROW(gone.*, now())::"pgonce".inbox_archive) FILTER (WHERE archive)
    INTO removed, reached, kept FROM gone;
    -- A statement of its own, so that only those who archive need the privilege.
    IF kept IS NOT NULL THEN
        INSERT INTO "pgonce".inbox_archive SELECT * FROM unnest(kept);
    END IF;
END
$$;
CREATE FUNCTION pgonce.inbox_reserve(numbers integer) RETURNS bigint
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    SELECT pg_advisory_xact_lock(hashtextextended('pgonce reserve "pgonce"', 0));
    SELECT setval('"pgonce".inbox_aside_seq_seq', nextval('"pgonce".inbox_aside_seq_seq') + 100000 + greatest(numbers, 0)) - numbers + 1
$$;
CREATE FUNCTION pgonce.inbox_respell(encoding name, name text, its_biz_id text, its_source text, its_type text, its_occurrence text) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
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
    INSERT INTO "pgonce".inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, payload_hash)
    SELECT its_biz_id, name, its_source, its_type, its_occurrence, i.message_id, i.event_time, i.payload_hash FROM "pgonce".inbox AS i
    WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (garbled[1], garbled[2], garbled[3], garbled[4], garbled[5])
    ON CONFLICT DO NOTHING;
END
$$;
CREATE FUNCTION pgonce.inbox_shard_files() RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN ARRAY(SELECT pg_relation_filepath(inhrelid) FROM pg_inherits WHERE inhparent = to_regclass('"pgonce".inbox') ORDER BY 1)::text;
END
$$;
CREATE FUNCTION pgonce.inbox_take(name text, idle_ms bigint, of_topic text, of_key text, at_seq bigint, after_attempts integer) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    idle  text := "pgonce".inbox_limit_idle(idle_ms);
    taken record;
BEGIN
    SELECT a.biz_id, a.source, a.type, a.occurrence INTO taken FROM "pgonce".inbox_aside AS a
    WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, at_seq)
        AND a.attempts = after_attempts AND a.parked_at IS NULL AND a.retry_at <= now()
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, at_seq);
    -- An upsert finds its row through the primary key, whatever the statistics say.
    INSERT INTO "pgonce".inbox (biz_id, consumer, source, type, occurrence)
    VALUES (taken.biz_id, name, taken.source, taken.type, taken.occurrence)
    ON CONFLICT (biz_id, consumer, source, type, occurrence) DO UPDATE SET applied_at = now();
    RETURN true;
END
$$;
CREATE FUNCTION pgonce.inbox_take_rows(name text, of_topic text, of_key text, seqs bigint[], after_attempts integer[], with_lease bigint DEFAULT 0) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    locked tid[] := '{}';
    one    record;
    copies boolean := false;
BEGIN
    -- One by one, so that an instance that loses the first row locks none of the winner's.
    FOR i IN 1 .. cardinality(seqs) LOOP
        IF with_lease = 0 THEN
            SELECT a.ctid AS place, a.parked_at, a.origin, a.attempts = after_attempts[i] AND a.retry_at <= now() AS ours INTO one
            FROM "pgonce".inbox_aside AS a WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, seqs[i]) FOR UPDATE SKIP LOCKED;
        ELSE
            -- This waits for a lock, such as a renewal's, since giving up would throw a call's result away.
            SELECT a.ctid AS place, a.parked_at, a.origin, true AS ours INTO one FROM "pgonce".inbox_aside AS a
            WHERE (a.consumer, a.topic, a.key, a.seq) = (name, of_topic, of_key, seqs[i]) AND a.lease + 0 = with_lease FOR UPDATE;
        END IF;
        IF NOT FOUND OR NOT one.ours OR one.parked_at IS NOT NULL THEN
            RETURN false;
        END IF;
        locked := array_append(locked, one.place);
        copies := copies OR one.origin = 'reprocessed from the outbox';
    END LOOP;
    -- An upsert finds its row through the primary key, whatever the statistics say.
    WITH taken AS (DELETE FROM "pgonce".inbox_aside AS a WHERE a.ctid = ANY (locked) RETURNING a.biz_id, a.source, a.type, a.occurrence)
    INSERT INTO "pgonce".inbox (biz_id, consumer, source, type, occurrence)
    SELECT t.biz_id, name, t.source, t.type, t.occurrence FROM (SELECT DISTINCT * FROM taken ORDER BY 1, 2, 3, 4) AS t
    ON CONFLICT (biz_id, consumer, source, type, occurrence) DO UPDATE SET applied_at = now();
    -- This comes after the upsert, which has locked inbox. A reprocess that stores its first
    -- copy too late to be seen here waits for that lock, and then finds these rows applied.
    IF copies THEN
        RETURN true;
    END IF;
    RETURN NOT EXISTS (SELECT FROM "pgonce".inbox_aside AS a
        WHERE ARRAY[a.consumer, a.topic, a.key] = ARRAY[name, of_topic, of_key] COLLATE "C"
            AND a.origin = 'reprocessed from the outbox' AND a.seq + 0 < seqs[1]);
END
$$;
CREATE FUNCTION pgonce.machine_row_id(id anyelement) RETURNS text
    LANGUAGE plpgsql STABLE
    SET "DateStyle" TO 'ISO, YMD'
    SET "IntervalStyle" TO 'postgres'
    SET "TimeZone" TO 'UTC'
    SET bytea_output TO 'hex'
    SET extra_float_digits TO '1'
    AS $$
BEGIN
    RETURN id::text;
END
$$;
CREATE FUNCTION pgonce.new_ulid() RETURNS text
    LANGUAGE sql
    AS $$
    -- 48 bits of time, then 80 random ones: those bytes of a UUID that hold no version.
    SELECT string_agg(substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', substring(bits FROM i * 5 + 1 FOR 5)::bit(5)::int + 1, 1), '' ORDER BY i)
    FROM (
        SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint::bit(50)
            || ('x' || left(gen_random_uuid()::text, 8) || right(gen_random_uuid()::text, 12))::bit(80) AS bits
        OFFSET 0
    ) AS ulid, generate_series(0, 25) AS i
$$;
CREATE FUNCTION pgonce.note_history() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    happened text := CASE TG_OP WHEN 'UPDATE' THEN 'retried' ELSE 'failed' END;
    who      text := CASE TG_OP WHEN 'UPDATE' THEN coalesce(nullif(current_setting('pgonce.operator', true), ''), session_user) ELSE '' END;
    noted    "pgonce".message_history;
BEGIN
    IF TG_TABLE_NAME = 'inbox_aside' THEN
        INSERT INTO "pgonce".message_history
            (what, asked_by, since, parked, attempts, failure, consumer, biz_id, source, type, occurrence, message_id, topic, key)
        VALUES (happened, who, coalesce(OLD.parked_at, least(OLD.retry_at, now())), OLD.parked_at IS NOT NULL, OLD.attempts,
            left(OLD.reason, 1000), OLD.consumer, OLD.biz_id, OLD.source, OLD.type, OLD.occurrence, OLD.message_id, OLD.topic, OLD.key)
        RETURNING * INTO noted;
    ELSE
        INSERT INTO "pgonce".message_history
            (what, asked_by, since, parked, failure, consumer, biz_id, source, type, occurrence, message_id, topic, key)
        SELECT happened, who, OLD.parked_at, true, left(OLD.reason, 1000), '', o.biz_id, o.source, o.type, o.occurrence, o.id, o.topic, o.key
        FROM "pgonce".outbox AS o WHERE o.position = OLD.position AND o.topic <> ''
        RETURNING * INTO noted;
    END IF;
    -- A script may retry a message for ever, so only the last 20 retries of a biz ID stay.
    -- Concatenating to the consumer keeps this on the primary key.
    IF TG_OP = 'UPDATE' THEN
        DELETE FROM "pgonce".message_history WHERE biz_id = noted.biz_id AND id = (
            SELECT h.id FROM "pgonce".message_history AS h
            WHERE h.biz_id = noted.biz_id AND h.consumer || '' = noted.consumer AND h.what = 'retried'
            ORDER BY h.noted_at DESC OFFSET 20 LIMIT 1);
    END IF;
    RETURN NULL;
END
$$;
CREATE FUNCTION pgonce.note_unparked() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    INSERT INTO "pgonce".outbox_unparked (topic) VALUES (OLD.topic) ON CONFLICT DO NOTHING;
    RETURN NULL;
END
$$;
CREATE FUNCTION pgonce.occurrence_of(deliver_at timestamp with time zone, delay interval) RETURNS text
    LANGUAGE sql STABLE
    AS $$
    SELECT coalesce(
        'at:' || to_char(deliver_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
        'after:' || trim_scale(extract(epoch FROM delay)::numeric) || 's')
$$;
CREATE FUNCTION pgonce.outbox_add(source text, topic text, type text, payload bytea, key text, biz_id text, headers jsonb, deliver_at timestamp with time zone, delay interval, occurrence text, content_type text, tombstone boolean) RETURNS text
    LANGUAGE plpgsql
    AS $_$
DECLARE
    new_id  text := "pgonce".new_ulid();
    -- Added in UTC, a day is 24 hours whatever the session's time zone.
    due     timestamptz := coalesce(deliver_at, (clock_timestamp() AT TIME ZONE 'UTC' + delay) AT TIME ZONE 'UTC');
    size    bigint := octet_length(payload);
    size_limit bigint := coalesce(nullif(nullif(current_setting('pgonce.max_event_bytes', true), '')::bigint, 0), 1000000);
    header  record;
    problem text;
    tenant_prefix text := ''; -- what for_tenant has put before the source, and the key gets too
BEGIN
    source := "pgonce".trim_space(source);
    IF starts_with(source COLLATE "C", 'pgonce-tenant:') THEN
        tenant_prefix := CASE WHEN "pgonce".tenant_of(source) <> '' THEN split_part(source COLLATE "C", '/', 1) || '/' ELSE '' END;
    END IF;
    key := coalesce(nullif(key, ''), nullif(biz_id, ''));
    headers := nullif(nullif(headers, 'null'), '{}');
    problem := CASE
        WHEN coalesce(source, '') = '' THEN 'source is empty: give the stable name of the producer'
        WHEN coalesce("pgonce".trim_space(type), '') = '' THEN 'type is empty: name the kind of event, such as order.placed'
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
        INSERT INTO "pgonce".outbox (id, source, topic, type, key, biz_id, content_type, headers, payload)
        VALUES (new_id, source, topic, type, tenant_prefix || coalesce(key, new_id), biz_id, content_type, headers, payload);
    ELSE
        INSERT INTO "pgonce".outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
        VALUES (due, new_id, source, topic, type, tenant_prefix || coalesce(key, new_id), biz_id,
            coalesce(nullif(occurrence, ''), "pgonce".occurrence_of(deliver_at, delay)), content_type, headers, payload);
    END IF;
    RETURN new_id;
END
$_$;
CREATE FUNCTION pgonce.outbox_await_position(sequences regclass[], seen bigint[], nap interval, timeout interval) RETURNS regclass[]
    LANGUAGE plpgsql STRICT
    SET lock_timeout TO '5ms'
    AS $$
DECLARE
    longest  interval := least(timeout, nullif(current_setting('statement_timeout')::interval, '0') / 2);
    deadline timestamptz := clock_timestamp() + longest;
    seconds  float8 := date_part('epoch', least(nap, longest));
    -- The naps are counted too, since the clock can be set back.
    naps     integer := CASE WHEN seconds > 0 THEN ceil(date_part('epoch', longest) / seconds) ELSE 0 END;
    moved    regclass[] := '{}';
    last     bigint;
BEGIN
    IF cardinality(sequences) <> cardinality(seen) OR nap < '1 millisecond' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: give one position for each sequence, and a nap of at least a millisecond';
    END IF;
    FOR taken IN 0 .. naps LOOP
        FOR i IN 1 .. cardinality(sequences) LOOP
            -- The first look takes the sequence's lock. Later ones have it, so they spare the cost of a handler.
            IF taken = 0 THEN
                BEGIN
                    last := pg_sequence_last_value(sequences[i]);
                EXCEPTION WHEN OTHERS THEN
                    last := seen[i] + 1;
                END;
            ELSE
                last := pg_sequence_last_value(sequences[i]);
            END IF;
            -- The value is NULL until the sequence has been used.
            IF last <> seen[i] THEN
                moved := moved || sequences[i];
            END IF;
        END LOOP;
        -- The nap is part of this expression, because each statement adds to an idle server's work.
        EXIT WHEN CASE WHEN cardinality(moved) > 0 OR taken = naps OR clock_timestamp() >= deadline THEN true ELSE pg_sleep(seconds) IS NULL END;
    END LOOP;
    RETURN moved;
END
$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE pgonce.outbox_recurring (
    declared_at timestamp with time zone NOT NULL,
    done_until timestamp with time zone NOT NULL,
    next_at timestamp with time zone NOT NULL,
    every interval,
    skip_missed boolean NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    cron text NOT NULL,
    time_zone text NOT NULL,
    problem text DEFAULT ''::text NOT NULL,
    source text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    content_type text NOT NULL,
    headers jsonb,
    payload bytea NOT NULL,
    CONSTRAINT outbox_recurring_has_usable_times CHECK (((done_until >= '1970-01-01 00:00:00+00'::timestamp with time zone) AND (done_until <= '9000-01-01 00:00:00+00'::timestamp with time zone) AND isfinite(next_at)))
);
CREATE FUNCTION pgonce.outbox_declare(d pgonce.outbox_recurring) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- Every instance declares the same at each start. That must not even lock the row.
    IF EXISTS (SELECT FROM "pgonce".outbox_recurring AS r WHERE (r.biz_id, r.source, r.type) = (d.biz_id, d.source, d.type)
        AND (r.every, r.skip_missed, r.cron, r.time_zone, r.topic, r.key, r.content_type, r.headers, r.payload)
            IS NOT DISTINCT FROM (d.every, d.skip_missed, d.cron, d.time_zone, d.topic, d.key, d.content_type, d.headers, d.payload))
    THEN
        RETURN;
    END IF;
    d.declared_at := clock_timestamp();
    d.done_until := d.declared_at;
    d.next_at := d.declared_at;
    d.problem := '';
    INSERT INTO "pgonce".outbox_recurring AS r SELECT d.*
    ON CONFLICT ON CONSTRAINT outbox_recurring_pkey DO UPDATE SET
        (declared_at, every, skip_missed, id, cron, time_zone, problem, topic, key, content_type, headers, payload) =
            (d.declared_at, d.every, d.skip_missed, d.id, d.cron, d.time_zone, '', d.topic, d.key, d.content_type, d.headers, d.payload),
        -- The new schedule applies from now. If a tick is overdue it applies from that
        -- tick on, so that a deployment during an outage loses none.
        (done_until, next_at) = (SELECT since, since FROM greatest(r.done_until, least(d.declared_at, r.next_at - interval '1 microsecond')) AS since);
END
$$;
CREATE FUNCTION pgonce.outbox_look(relay text, relay_term bigint, lease interval) RETURNS jsonb
    LANGUAGE plpgsql
    AS $$
DECLARE
    c        record;
    reached  integer;
    -- A role that may not read outbox_unparked must assume that it has rows.
    unparked boolean := true;
BEGIN
    SELECT * INTO STRICT c FROM "pgonce".outbox_cursor;
    IF c.holder = relay AND c.term = relay_term
        AND c.lease_until NOT BETWEEN clock_timestamp() + lease * 0.92 AND clock_timestamp() + lease
    THEN
        UPDATE "pgonce".outbox_cursor SET lease_until = clock_timestamp() + lease
        WHERE EXISTS (SELECT FROM "pgonce".outbox_cursor WHERE holder = relay AND term = relay_term FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    IF has_table_privilege('"pgonce".outbox_report'::regclass, 'SELECT') THEN
        SELECT brokers_reached INTO reached FROM "pgonce".outbox_report WHERE term = c.term;
    END IF;
    IF has_table_privilege('"pgonce".outbox_unparked'::regclass, 'SELECT') THEN
        unparked := EXISTS (SELECT FROM "pgonce".outbox_unparked);
    END IF;
    RETURN jsonb_build_object(
        'version', (SELECT max(version_id) FROM "pgonce".schema_version),
        'holder', CASE WHEN c.lease_until BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes' THEN c.holder END,
        'wanted_by', CASE WHEN c.wanted_until BETWEEN clock_timestamp() AND clock_timestamp() + interval '1 minute' THEN c.wanted_by END,
        'term', c.term, 'revision', c.revision, 'mark', c.mark, 'newest', c.newest,
        'id_at_mark', (SELECT id FROM "pgonce".outbox WHERE position = c.mark),
        'sequence', '"pgonce".outbox_position'::regclass::bigint,
        'last_position', (SELECT last_value - (NOT is_called)::int FROM "pgonce".outbox_position),
        'due', least((SELECT due_at FROM "pgonce".outbox_scheduled ORDER BY due_at LIMIT 1),
            (SELECT next_at FROM "pgonce".outbox_recurring ORDER BY next_at LIMIT 1)) <= now(),
        'brokers_reached', reached, 'unparked', unparked);
END
$$;
CREATE FUNCTION pgonce.outbox_look_at(schemas text[], relay text, terms bigint[], lease interval) RETURNS TABLE(look jsonb, error_code text, error_message text)
    LANGUAGE plpgsql
    SET lock_timeout TO '5ms'
    AS $_$
BEGIN
    FOR i IN 1 .. cardinality(schemas) LOOP
        BEGIN
            EXECUTE format('SELECT %I.outbox_look($1, $2, $3), NULL, NULL', schemas[i])
                INTO look, error_code, error_message USING relay, terms[i], lease;
        EXCEPTION WHEN OTHERS THEN
            SELECT NULL, SQLSTATE, SQLERRM INTO look, error_code, error_message;
        END;
        RETURN NEXT;
    END LOOP;
END
$_$;
CREATE FUNCTION pgonce.recur(source text, topic text, type text, biz_id text, cron text DEFAULT NULL::text, time_zone text DEFAULT NULL::text, every interval DEFAULT NULL::interval, skip_missed boolean DEFAULT false, payload bytea DEFAULT '\x'::bytea, key text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $_$
DECLARE
    never   CONSTANT timestamptz := '9999-12-31 00:00+00';
    d       "pgonce".outbox_recurring;
    problem text;
BEGIN
    d.cron := coalesce(btrim(cron), '');
    d.time_zone := coalesce(time_zone, '');
    d.every := every;
    d.skip_missed := coalesce(skip_missed, false);
    problem := CASE
        WHEN coalesce(biz_id, '') = '' THEN 'biz_id is empty: name the recurring event, such as nightly-report'
        WHEN (d.cron = '') = (every IS NULL) THEN 'give either cron or every'
        WHEN every IS NOT NULL AND d.time_zone <> '' THEN 'time_zone is set with every, which knows no time of day: use cron'
        WHEN date_trunc('month', every) <> '0' THEN 'every has months or years, whose length varies: use cron'
        WHEN every NOT BETWEEN '1 second' AND '366 days' THEN 'every is out of range: use 1 second to 366 days'
        WHEN octet_length(d.cron) > 255 OR d.cron COLLATE "C" !~ '^(|@(yearly|annually|monthly|weekly|daily|midnight|hourly)|([0-9A-Za-z*?,/#-]+[[:space:]]+){4}[0-9A-Za-z*?,/#-]+)$'
            THEN 'cron is invalid: give minute, hour, day, month and weekday, such as 30 2 * * *'
        WHEN d.time_zone NOT IN ('', 'UTC') AND d.time_zone COLLATE "C" !~ '^[A-Za-z0-9_+/-]{1,64}$'
            THEN 'time_zone is invalid: give a name such as Europe/Berlin'
    END;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgonce: ' || problem;
    END IF;
    -- This fails for a zone that PostgreSQL does not know.
    PERFORM now() AT TIME ZONE nullif(d.time_zone, '');
    -- Scheduling the event and taking it back checks it, and fills in its defaults, by the rules of any other.
    d.id := "pgonce".schedule(source, topic, type, payload, key, biz_id, headers, never);
    DELETE FROM "pgonce".outbox_scheduled AS s WHERE s.due_at = never AND s.biz_id = recur.biz_id AND s.id = d.id
    RETURNING s.source, s.topic, s.type, s.key, s.biz_id, s.content_type, s.headers, s.payload
    INTO d.source, d.topic, d.type, d.key, d.biz_id, d.content_type, d.headers, d.payload;
    PERFORM "pgonce".outbox_declare(d);
END
$_$;
CREATE FUNCTION pgonce.schedule(source text, topic text, type text, payload bytea, key text DEFAULT NULL::text, biz_id text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, occurrence text DEFAULT NULL::text) RETURNS text
    LANGUAGE sql
    AS $$
    SELECT "pgonce".outbox_add(source, topic, type, payload, key, biz_id, headers, deliver_at, delay, occurrence, '', false)
$$;
CREATE FUNCTION pgonce.shard_inbox(shards integer) RETURNS void
    LANGUAGE plpgsql
    SET lock_timeout TO '10s'
    AS $_$
DECLARE
    present integer;
    in_use  boolean;
    owner   regrole;
    steps   text[];
    step    text;
BEGIN
    IF shards IS NULL OR shards NOT BETWEEN 2 AND 64 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('pgonce: the inbox cannot have %s shards: give 2 to 64', shards);
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('pgonce shards "pgonce"', 0));
    SELECT count(*) INTO present FROM pg_partition_tree(to_regclass('"pgonce".inbox')) WHERE level = 1;
    IF present = shards THEN
        RETURN;
    ELSIF present > 0 THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            format('pgonce: the inbox has %s shards, which cannot be changed: ask for %1$s, or leave the setting out', present);
    END IF;
    -- An inbox in use is refused without being locked.
    in_use := EXISTS (SELECT FROM "pgonce".inbox);
    IF NOT in_use THEN
        LOCK TABLE "pgonce".inbox;
        -- Above READ COMMITTED the snapshot may miss a claim, but the file's size does not.
        in_use := EXISTS (SELECT FROM "pgonce".inbox) OR pg_relation_size(to_regclass('"pgonce".inbox')) > 0
            AND current_setting('transaction_isolation') IN ('repeatable read', 'serializable');
    END IF;
    IF in_use THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            'pgonce: the inbox holds claims, so it is left unsharded: leave the setting out, or move the claims as docs/retention.md shows';
    END IF;
    SELECT c.relowner,
        ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid AND NOT indisprimary)
        || ARRAY(SELECT format('GRANT %s ON "pgonce".inbox TO %s %s', privilege_type,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
            FROM aclexplode(c.relacl))
    INTO owner, steps FROM pg_class AS c WHERE c.oid = to_regclass('"pgonce".inbox');
    ALTER TABLE "pgonce".inbox RENAME TO inbox_unsharded;
    CREATE TABLE "pgonce".inbox (LIKE "pgonce".inbox_unsharded INCLUDING ALL EXCLUDING INDEXES) PARTITION BY HASH (biz_id);
    DROP TABLE "pgonce".inbox_unsharded;
    ALTER TABLE "pgonce".inbox ADD CONSTRAINT inbox_pkey PRIMARY KEY (biz_id, consumer, source, type, occurrence);
    EXECUTE format('ALTER TABLE "pgonce".inbox OWNER TO %s', owner);
    FOR n IN 0 .. shards - 1 LOOP
        EXECUTE format('CREATE TABLE "pgonce".inbox_%s PARTITION OF "pgonce".inbox FOR VALUES WITH (MODULUS %s, REMAINDER %1$s)', n, shards);
        EXECUTE format('ALTER TABLE "pgonce".inbox_%s OWNER TO %s', n, owner);
    END LOOP;
    FOREACH step IN ARRAY steps LOOP
        EXECUTE step;
    END LOOP;
END
$_$;
CREATE FUNCTION pgonce.stop_recurring(source text, type text, biz_id text) RETURNS boolean
    LANGUAGE sql
    AS $$
    WITH stopped AS (
        DELETE FROM "pgonce".outbox_recurring AS r
        WHERE r.biz_id = stop_recurring.biz_id AND r.source = "pgonce".trim_space(stop_recurring.source) AND r.type = stop_recurring.type
        RETURNING 1
    )
    SELECT EXISTS (SELECT FROM stopped)
$$;
CREATE FUNCTION pgonce.stored_form(part text) RETURNS text
    LANGUAGE sql STABLE
    AS $$
    SELECT CASE WHEN octet_length(convert_to(part, 'UTF8')) <= 255 AND left(part, 8) <> '#sha256:' THEN part
        ELSE '#sha256:' || encode(sha256(convert_to(part, 'UTF8')), 'hex') END
$$;
CREATE FUNCTION pgonce.tenant_of(folded text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    SELECT CASE WHEN folded COLLATE "C" ~ '^pgonce-tenant:(?:[^/%]|%25|%2F)+/.'
        THEN replace(replace(split_part(substr(folded COLLATE "C", length('pgonce-tenant:') + 1), '/', 1), '%2F', '/'), '%25', '%')
        ELSE '' END
$$;
CREATE FUNCTION pgonce.trim_space(value text) RETURNS text
    LANGUAGE sql STABLE
    AS $_$
    SELECT CASE WHEN value COLLATE "C" ~ '^[!-~]+$' THEN value ELSE convert_from(decode(regexp_replace(
        encode(convert_to(value, getdatabaseencoding()), 'hex'),
        replace('^SPACE+|SPACE+$', 'SPACE', '(?:0[9a-d]|20|c285|c2a0|e19a80|e2808[0-9a]|e280a[89f]|e2819f|e38080)'),
        '', 'g'), 'hex'), getdatabaseencoding()) END
$_$;
CREATE TABLE pgonce.erasure (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    erased_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    finished boolean DEFAULT false NOT NULL,
    key text COLLATE pg_catalog."C",
    biz_id text COLLATE pg_catalog."C",
    tenant text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    erased_by text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE pgonce.http_response (
    expires_at timestamp with time zone NOT NULL,
    id bytea NOT NULL,
    fingerprint bytea NOT NULL,
    response bytea
);
CREATE TABLE pgonce.http_token (
    expires_at timestamp with time zone NOT NULL,
    id bytea NOT NULL
);
CREATE TABLE pgonce.inbox (
    event_time timestamp with time zone DEFAULT now() NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL,
    payload_hash bigint,
    biz_id text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    occurrence text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    message_id text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE pgonce.inbox_archive (
    event_time timestamp with time zone NOT NULL,
    applied_at timestamp with time zone NOT NULL,
    payload_hash bigint,
    biz_id text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    archived_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE ONLY pgonce.inbox_archive REPLICA IDENTITY FULL;
CREATE TABLE pgonce.inbox_aside (
    seq bigint NOT NULL,
    stored_at timestamp with time zone DEFAULT now() NOT NULL,
    retry_at timestamp with time zone DEFAULT now() NOT NULL,
    parked_at timestamp with time zone,
    event_time timestamp with time zone,
    attempts integer DEFAULT 0 NOT NULL,
    unprovable boolean DEFAULT false NOT NULL,
    forced boolean DEFAULT false NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    origin text DEFAULT ''::text NOT NULL,
    reason text DEFAULT ''::text NOT NULL,
    exact bytea[] DEFAULT '{}'::bytea[] NOT NULL,
    headers bytea[] DEFAULT '{}'::bytea[] NOT NULL,
    payload bytea,
    deferred boolean,
    waits_for text COLLATE pg_catalog."C",
    tally bigint,
    restarted_at timestamp with time zone,
    intercepted boolean,
    own_gate text COLLATE pg_catalog."C",
    lease bigint,
    tries integer,
    CONSTRAINT inbox_aside_unprovable_needs_force CHECK (((NOT unprovable) OR forced OR (parked_at IS NOT NULL)))
)
WITH (autovacuum_vacuum_scale_factor='0.02', vacuum_index_cleanup='on');
ALTER TABLE pgonce.inbox_aside ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgonce.inbox_aside_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgonce.inbox_consumer (
    consumer text NOT NULL COLLATE pg_catalog."C",
    horizon timestamp with time zone DEFAULT '-infinity'::timestamp with time zone NOT NULL,
    topics text[] DEFAULT '{}'::text[] NOT NULL,
    handled text[] DEFAULT '{}'::text[] NOT NULL,
    ignored text[] DEFAULT '{}'::text[] NOT NULL,
    retention interval DEFAULT '90 days'::interval
);
CREATE TABLE pgonce.inbox_cursor (
    term bigint DEFAULT 0 NOT NULL,
    lease_until timestamp with time zone DEFAULT '1970-01-01 00:00:00+00'::timestamp with time zone NOT NULL,
    mark bigint DEFAULT 0 NOT NULL,
    first_position bigint DEFAULT 0 NOT NULL,
    newest timestamp with time zone DEFAULT '1970-01-01 00:00:00+00'::timestamp with time zone NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    outbox text NOT NULL COLLATE pg_catalog."C",
    inbox text NOT NULL COLLATE pg_catalog."C",
    holder text DEFAULT ''::text NOT NULL,
    mark_id text DEFAULT ''::text NOT NULL,
    server text DEFAULT ''::text NOT NULL,
    topics text[] DEFAULT '{}'::text[] NOT NULL,
    finished jsonb DEFAULT '{}'::jsonb NOT NULL
)
WITH (fillfactor='50');
CREATE TABLE pgonce.inbox_discarded (
    seq bigint NOT NULL,
    discarded_at timestamp with time zone DEFAULT now() NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    failure text NOT NULL,
    discarded_by text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE pgonce.inbox_gap (
    first bigint NOT NULL,
    last bigint NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    outbox text NOT NULL COLLATE pg_catalog."C",
    CONSTRAINT inbox_gap_is_a_range CHECK (((0 < first) AND (first <= last)))
);
CREATE TABLE pgonce.inbox_gate (
    used_at timestamp with time zone DEFAULT now() NOT NULL,
    next_at timestamp with time zone,
    open_since timestamp with time zone,
    probe_at timestamp with time zone,
    consumer text NOT NULL COLLATE pg_catalog."C",
    gate text NOT NULL COLLATE pg_catalog."C",
    failing_keys bigint[] DEFAULT '{}'::bigint[] NOT NULL
)
WITH (fillfactor='50');
CREATE TABLE pgonce.inbox_intercept (
    consumer text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    reason text DEFAULT ''::text NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE pgonce.inbox_limit (
    since timestamp with time zone DEFAULT now() NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    setting text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE pgonce.inbox_mismatch (
    noticed_at timestamp with time zone DEFAULT now() NOT NULL,
    payload_hash bigint NOT NULL,
    parked boolean NOT NULL,
    biz_id text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    origin text NOT NULL,
    cleared_at timestamp with time zone
);
CREATE TABLE pgonce.inbox_pause (
    paused_at timestamp with time zone DEFAULT now() NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    type text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    paused_by text DEFAULT ''::text NOT NULL,
    reason text DEFAULT ''::text NOT NULL
);
CREATE TABLE pgonce.inbox_place (
    next_offset bigint NOT NULL,
    first_offset bigint NOT NULL,
    holder bigint NOT NULL,
    start_at timestamp with time zone,
    partition integer NOT NULL,
    leader_epoch integer NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    cluster_id text NOT NULL COLLATE pg_catalog."C",
    consumer_group text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    topic_id text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50');
CREATE TABLE pgonce.inbox_reprocess (
    started_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    first_seq bigint NOT NULL,
    last_seq bigint NOT NULL,
    complete boolean DEFAULT false NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    asked_by text NOT NULL
);
CREATE TABLE pgonce.inbox_skipped (
    noticed_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    first_offset bigint NOT NULL,
    records bigint,
    partition integer NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    topic_id text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    cause text NOT NULL
);
CREATE TABLE pgonce.machine_history (
    seq bigint NOT NULL,
    moved_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    table_name text NOT NULL,
    column_name text NOT NULL,
    row_id text NOT NULL,
    from_status text NOT NULL,
    to_status text NOT NULL
);
ALTER TABLE pgonce.machine_history ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgonce.machine_history_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgonce.message_history (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    noted_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    since timestamp with time zone,
    attempts integer DEFAULT 0 NOT NULL,
    parked boolean DEFAULT false NOT NULL,
    what text NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    message_id text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    failure text DEFAULT ''::text NOT NULL,
    asked_by text DEFAULT ''::text NOT NULL,
    detail text DEFAULT ''::text NOT NULL
);
CREATE TABLE pgonce.outbox (
    "position" bigint NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    scheduled_at timestamp with time zone,
    id text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    content_type text DEFAULT ''::text NOT NULL,
    headers jsonb,
    payload bytea NOT NULL
);
CREATE TABLE pgonce.outbox_archive (
    "position" bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    scheduled_at timestamp with time zone,
    id text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    content_type text NOT NULL,
    headers jsonb,
    payload bytea NOT NULL,
    archived_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE ONLY pgonce.outbox_archive REPLICA IDENTITY FULL;
CREATE TABLE pgonce.outbox_aside (
    "position" bigint NOT NULL,
    seq bigint NOT NULL,
    parked_at timestamp with time zone,
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    reason text DEFAULT ''::text NOT NULL
);
ALTER TABLE pgonce.outbox_aside ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgonce.outbox_aside_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgonce.outbox_cursor (
    only_row boolean DEFAULT true NOT NULL,
    holder text DEFAULT ''::text NOT NULL,
    term bigint DEFAULT 0 NOT NULL,
    revision bigint DEFAULT 0 NOT NULL,
    lease_until timestamp with time zone DEFAULT '1970-01-01 00:00:00+00'::timestamp with time zone NOT NULL,
    mark bigint DEFAULT 0 NOT NULL,
    mark_id text DEFAULT ''::text NOT NULL,
    newest timestamp with time zone DEFAULT '1970-01-01 00:00:00+00'::timestamp with time zone NOT NULL,
    wanted_by text,
    wanted_until timestamp with time zone,
    CONSTRAINT outbox_cursor_has_one_row CHECK (only_row)
)
WITH (fillfactor='10');
CREATE TABLE pgonce.outbox_discarded (
    "position" bigint NOT NULL,
    discarded_at timestamp with time zone DEFAULT now() NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    discarded_by text NOT NULL,
    reason text NOT NULL
);
CREATE TABLE pgonce.outbox_gap (
    first bigint NOT NULL,
    last bigint NOT NULL,
    opened_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT outbox_gap_is_a_range CHECK (((0 < first) AND (first <= last)))
);
CREATE TABLE pgonce.outbox_left_alone (
    after bigint NOT NULL,
    through bigint,
    topic text NOT NULL COLLATE pg_catalog."C"
);
CREATE SEQUENCE pgonce.outbox_position
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE pgonce.outbox_position OWNED BY pgonce.outbox."position";
CREATE TABLE pgonce.outbox_published (
    "position" bigint NOT NULL,
    published_at timestamp with time zone DEFAULT now() NOT NULL,
    late boolean NOT NULL
);
CREATE TABLE pgonce.outbox_reader (
    "position" bigint NOT NULL,
    mark bigint NOT NULL,
    first_position bigint DEFAULT 0 NOT NULL,
    holder bigint NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL,
    newest timestamp with time zone NOT NULL,
    retention interval,
    archive boolean NOT NULL,
    running boolean DEFAULT true NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    inbox text NOT NULL COLLATE pg_catalog."C",
    known_as text NOT NULL,
    mark_id text NOT NULL,
    topics text[] NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50');
CREATE TABLE pgonce.outbox_report (
    only_row boolean DEFAULT true NOT NULL,
    term bigint NOT NULL,
    reported_at timestamp with time zone NOT NULL,
    lease interval NOT NULL,
    renew_every interval NOT NULL,
    brokers_reached integer,
    trouble jsonb NOT NULL,
    trouble_omitted integer NOT NULL,
    CONSTRAINT outbox_report_has_one_row CHECK (only_row)
);
CREATE TABLE pgonce.outbox_rewind (
    noticed_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    read_up_to bigint NOT NULL,
    rewound_to bigint NOT NULL
);
CREATE TABLE pgonce.outbox_scheduled (
    due_at timestamp with time zone NOT NULL,
    seq bigint NOT NULL,
    scheduled_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    topic text NOT NULL COLLATE pg_catalog."C",
    type text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    biz_id text NOT NULL COLLATE pg_catalog."C",
    occurrence text NOT NULL COLLATE pg_catalog."C",
    content_type text DEFAULT ''::text NOT NULL,
    headers jsonb,
    payload bytea NOT NULL
);
ALTER TABLE pgonce.outbox_scheduled ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgonce.outbox_scheduled_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgonce.outbox_unparked (
    topic text NOT NULL COLLATE pg_catalog."C",
    xid xid8 DEFAULT pg_current_xact_id() NOT NULL
);
CREATE TABLE pgonce.saga (
    started_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    stepped_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    stuck_at timestamp with time zone,
    ended_at timestamp with time zone,
    version integer DEFAULT 0 NOT NULL,
    entries integer DEFAULT 0 NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    status text DEFAULT 'unstarted'::text NOT NULL COLLATE pg_catalog."C",
    step text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    state json,
    pending json,
    history json[] DEFAULT '{}'::json[] NOT NULL
)
WITH (fillfactor='70', toast_tuple_target='4080');
CREATE TABLE pgonce.schema_version (
    id integer NOT NULL,
    version_id bigint NOT NULL,
    is_applied boolean NOT NULL,
    tstamp timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE pgonce.schema_version ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME pgonce.schema_version_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE SEQUENCE pgonce.standby_probe
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE public.orders (
    id integer,
    status text,
    token text
);
ALTER TABLE ONLY pgonce.outbox ALTER COLUMN "position" SET DEFAULT 
CASE
    WHEN (pg_current_xact_id() IS NOT NULL) THEN nextval('pgonce.outbox_position'::regclass)
    ELSE NULL::bigint
END;
INSERT INTO pgonce.http_response VALUES ('2226-11-11 19:00:49.169061+00', '\x688600786b6a802d944851e7720bdea5ee124aaaf85e0ef53a2b432e74d68acf', '\xe256cd0a66df04cd06592492bce56bbd431803774d5339a2c13e0c4fe645289d', '\x3dabb80571020607e8331ce7f387a0c3af5110c83ee82becfe9c8fe003b3d663450734f27738d98676dc6d5b34058e6a38cc9ca178f7f4fbb33613ebcfc0e9355efd5407fbecb09cb404d0c4e60519037bdbae356fb6eeb36b2d85900639247aba501b03e62e9e4c1b9b56c417c4eaa8d85a2214f60ef5355b01841d665a79334137cc32f221d184');
INSERT INTO pgonce.http_token VALUES ('2226-11-11 19:00:49.171779+00', '\x5ad04cde6b4ab16d73d80b0ce1857b5aa865d4adadf6bfc1dfe255ee21a6420e');
INSERT INTO pgonce.inbox VALUES ('2026-12-29 19:00:48.972786+00', '2026-12-29 19:00:49.002063+00', 6602400517840566892, 'applied', 'stock', 'shop', 'order.placed', '', '01MB1JTCP6VPDTVA7HS72R5VD4');
INSERT INTO pgonce.inbox VALUES ('2026-12-29 19:00:48.973037+00', '2026-12-29 19:00:49.045629+00', -5713796429283574511, 'poison', 'stock', 'shop', 'order.placed', '', '01MB1JTCP6GADXJ4JEFRGMYW3P');
INSERT INTO pgonce.inbox VALUES ('2026-12-29 19:00:48.973044+00', '2026-12-29 19:00:49.07221+00', -2694044160254280823, 'waiting', 'stock', 'shop', 'order.placed', '', '01MB1JTCP6JKDPHXKTBQRM72XT');
INSERT INTO pgonce.inbox VALUES ('2026-12-29 19:00:48.973047+00', '2026-12-29 19:00:49.089819+00', 6168375387561822863, 'discarded-message', 'stock', 'shop', 'order.placed', '', '01MB1JTCP63ZY1JQ1JAWS0G93E');
INSERT INTO pgonce.inbox VALUES ('2026-12-29 19:00:48.97304+00', '2026-12-29 19:00:49.090037+00', 1174480894983804810, 'behind-poison', 'stock', 'shop', 'order.placed', '', '01MB1JTCP6V2X73KA8XMN8C2G5');
INSERT INTO pgonce.inbox_aside OVERRIDING SYSTEM VALUE VALUES (1, '2026-12-29 19:00:49.045629+00', '2026-12-29 19:00:49.045629+00', '2026-12-29 19:00:49.045629+00', '2026-12-29 19:00:48.973037+00', 1, false, false, 'stock', 'orders', 'p', 'shop', 'order.placed', 'poison', '', '01MB1JTCP6GADXJ4JEFRGMYW3P', '', 'no such stock', '{"\\x6f7264657273","\\x70","\\x73686f70","\\x6f726465722e706c61636564","\\x706f69736f6e","\\x","\\x30314d42314a54435036474144584a344a454652474d59573350"}', '{"\\x636f6e74656e742d74797065","\\x6170706c69636174696f6e2f6f637465742d73747265616d","\\x63655f62697a6964","\\x706f69736f6e","\\x74656e616e74","\\x5a6fc3ab","\\x63655f7370656376657273696f6e","\\x312e30","\\x63655f74696d65","\\x323032362d31322d32395431393a30303a34382e3937333033375a","\\x63655f6964","\\x30314d42314a54435036474144584a344a454652474d59573350","\\x63655f736f75726365","\\x73686f70","\\x63655f74797065","\\x6f726465722e706c61636564","\\x63655f706172746974696f6e6b6579","\\x70"}', '\x00ff706f69736f6e', false, NULL, 1, NULL, NULL, NULL, NULL, 1);
INSERT INTO pgonce.inbox_aside OVERRIDING SYSTEM VALUE VALUES (2, '2026-12-29 19:00:49.07221+00', '2226-11-11 19:00:49.07221+00', NULL, '2026-12-29 19:00:48.973044+00', 0, false, false, 'stock', 'orders', 'w', 'shop', 'order.placed', 'waiting', '', '01MB1JTCP6JKDPHXKTBQRM72XT', '', 'not yet', '{"\\x6f7264657273","\\x77","\\x73686f70","\\x6f726465722e706c61636564","\\x77616974696e67","\\x","\\x30314d42314a544350364a4b445048584b544251524d37325854"}', '{"\\x63655f736f75726365","\\x73686f70","\\x636f6e74656e742d74797065","\\x6170706c69636174696f6e2f6f637465742d73747265616d","\\x63655f74797065","\\x6f726465722e706c61636564","\\x63655f706172746974696f6e6b6579","\\x77","\\x63655f62697a6964","\\x77616974696e67","\\x74656e616e74","\\x5a6fc3ab","\\x63655f7370656376657273696f6e","\\x312e30","\\x63655f74696d65","\\x323032362d31322d32395431393a30303a34382e3937333034345a","\\x63655f6964","\\x30314d42314a544350364a4b445048584b544251524d37325854"}', '\x00ff77616974696e67', false, NULL, 1, NULL, NULL, NULL, NULL, 1);
INSERT INTO pgonce.inbox_aside OVERRIDING SYSTEM VALUE VALUES (3, '2026-12-29 19:00:49.090037+00', '2026-12-29 19:00:49.090037+00', NULL, '2026-12-29 19:00:48.97304+00', 0, false, false, 'stock', 'orders', 'p', 'shop', 'order.placed', 'behind-poison', '', '01MB1JTCP6V2X73KA8XMN8C2G5', '', '', '{"\\x6f7264657273","\\x70","\\x73686f70","\\x6f726465722e706c61636564","\\x626568696e642d706f69736f6e","\\x","\\x30314d42314a5443503656325837334b4138584d4e3843324735"}', '{"\\x63655f736f75726365","\\x73686f70","\\x63655f62697a6964","\\x626568696e642d706f69736f6e","\\x636f6e74656e742d74797065","\\x6170706c69636174696f6e2f6f637465742d73747265616d","\\x63655f74797065","\\x6f726465722e706c61636564","\\x63655f706172746974696f6e6b6579","\\x70","\\x74656e616e74","\\x5a6fc3ab","\\x63655f74696d65","\\x323032362d31322d32395431393a30303a34382e39373330345a","\\x63655f7370656376657273696f6e","\\x312e30","\\x63655f6964","\\x30314d42314a5443503656325837334b4138584d4e3843324735"}', '\x00ff626568696e642d706f69736f6e', false, 'key', 2, NULL, NULL, NULL, NULL, 0);
INSERT INTO pgonce.inbox_consumer VALUES ('stock', '-infinity', '{orders}', '{order.placed}', '{}', NULL);
INSERT INTO pgonce.inbox_discarded VALUES (4, '2026-12-29 19:00:49.150758+00', 'stock', 'orders', 'e', 'shop', 'order.placed', 'discarded-message', '', '01MB1JTCP63ZY1JQ1JAWS0G93E', 'no such stock', 'on-call', 'sent by hand');
INSERT INTO pgonce.inbox_intercept VALUES ('stock', 'shop', 'order.placed', 'intercepted', '', 'parked by an operator: it crashes', '2026-12-29 19:00:49.166688+00');
INSERT INTO pgonce.machine_history OVERRIDING SYSTEM VALUE VALUES (1, '2026-12-29 19:00:49.176363+00', 'orders', 'status', '1', 'pending', 'paid');
INSERT INTO pgonce.message_history VALUES ('065da532-2dfe-44cb-8dbf-89b767f9fd20', '2026-12-29 19:00:49.145664+00', '2026-12-29 19:00:49.022013+00', 0, true, 'failed', '', 'discarded-event', 'shop', 'order.placed', '', '01MB1JTCP691BV7GD2H8QTM3XG', 'orders', 'd', 'rejected by the broker', '', '');
INSERT INTO pgonce.message_history VALUES ('5a46fa9e-f060-490f-8fd3-946f3e4211fa', '2026-12-29 19:00:49.151596+00', '2026-12-29 19:00:49.089819+00', 1, true, 'failed', 'stock', 'discarded-message', 'shop', 'order.placed', '', '01MB1JTCP63ZY1JQ1JAWS0G93E', 'orders', 'e', 'no such stock', '', '');
INSERT INTO pgonce.outbox VALUES (1, '2026-12-29 19:00:48.94825+00', NULL, '01MB1JTCNECMXMQZ9WSFA3712G', 'shop', 'orders', 'order.placed', 'late', 'late', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff6c617465');
INSERT INTO pgonce.outbox VALUES (2, '2026-12-29 19:00:48.972786+00', NULL, '01MB1JTCP6VPDTVA7HS72R5VD4', 'shop', 'orders', 'order.placed', 'a', 'applied', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff6170706c696564');
INSERT INTO pgonce.outbox VALUES (3, '2026-12-29 19:00:48.973025+00', NULL, '01MB1JTCP6N6SV8NC3VAJK5YZX', 'shop', 'orders', 'order.placed', 'r', 'rejected', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff72656a6563746564');
INSERT INTO pgonce.outbox VALUES (4, '2026-12-29 19:00:48.97303+00', NULL, '01MB1JTCP6D85Q6F5K03MCWV1K', 'shop', 'orders', 'order.placed', 'r', 'behind-rejected', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff626568696e642d72656a6563746564');
INSERT INTO pgonce.outbox VALUES (5, '2026-12-29 19:00:48.973034+00', NULL, '01MB1JTCP691BV7GD2H8QTM3XG', 'shop', 'orders', 'order.placed', 'd', 'discarded-event', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff6469736361726465642d6576656e74');
INSERT INTO pgonce.outbox VALUES (6, '2026-12-29 19:00:48.973037+00', NULL, '01MB1JTCP6GADXJ4JEFRGMYW3P', 'shop', 'orders', 'order.placed', 'p', 'poison', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff706f69736f6e');
INSERT INTO pgonce.outbox VALUES (7, '2026-12-29 19:00:48.97304+00', NULL, '01MB1JTCP6V2X73KA8XMN8C2G5', 'shop', 'orders', 'order.placed', 'p', 'behind-poison', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff626568696e642d706f69736f6e');
INSERT INTO pgonce.outbox VALUES (8, '2026-12-29 19:00:48.973044+00', NULL, '01MB1JTCP6JKDPHXKTBQRM72XT', 'shop', 'orders', 'order.placed', 'w', 'waiting', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff77616974696e67');
INSERT INTO pgonce.outbox VALUES (9, '2026-12-29 19:00:48.973047+00', NULL, '01MB1JTCP63ZY1JQ1JAWS0G93E', 'shop', 'orders', 'order.placed', 'e', 'discarded-message', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff6469736361726465642d6d657373616765');
INSERT INTO pgonce.outbox VALUES (10, '2026-12-29 19:00:49.15969+00', NULL, '01MB1JTCW5RSCRR1XNC9MDFWWQ', 'shop', 'orders', 'order.placed', 'a', 'pending', '', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff70656e64696e67');
INSERT INTO pgonce.outbox_aside OVERRIDING SYSTEM VALUE VALUES (3, 1, '2026-12-29 19:00:49.022013+00', 'orders', 'r', 'rejected by the broker');
INSERT INTO pgonce.outbox_aside OVERRIDING SYSTEM VALUE VALUES (4, 3, NULL, 'orders', 'r', '');
INSERT INTO pgonce.outbox_cursor VALUES (true, '', 1, 3, '1970-01-01 00:00:00+00', 9, '01MB1JTCP63ZY1JQ1JAWS0G93E', '2026-12-29 19:00:48.973047+00', NULL, NULL);
INSERT INTO pgonce.outbox_discarded VALUES (5, '2026-12-29 19:00:49.141557+00', '01MB1JTCP691BV7GD2H8QTM3XG', 'discarded-event', 'orders', 'd', 'on-call', 'sent by hand');
INSERT INTO pgonce.outbox_gap VALUES (1, 1, '2026-12-29 19:00:49.0542+00');
INSERT INTO pgonce.outbox_published VALUES (9, '2026-12-29 19:00:49.0542+00', false);
INSERT INTO pgonce.outbox_report VALUES (true, 1, '2026-12-29 19:00:49.015604+00', '00:00:06', '00:00:01', NULL, '[]', 0);
INSERT INTO pgonce.outbox_scheduled OVERRIDING SYSTEM VALUE VALUES ('2026-12-29 19:00:49.160535+00', 1, '2026-12-29 19:00:49.159805+00', '01MB1JTCW5QFFCK9FA16V7389E', 'shop', 'orders', 'order.placed', 's', 'due', 'after:0.001s', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff647565');
INSERT INTO pgonce.outbox_scheduled OVERRIDING SYSTEM VALUE VALUES ('2226-11-11 19:00:49.159535+00', 2, '2026-12-29 19:00:49.16008+00', '01MB1JTCW579R8SKXF3YQWW875', 'shop', 'orders', 'order.placed', 's', 'distant', 'after:6307200000s', 'application/octet-stream', '{"tenant": "Zoë"}', '\x00ff64697374616e74');
INSERT INTO pgonce.outbox_unparked VALUES ('orders', '778');
INSERT INTO pgonce.schema_version VALUES (1, 0, true, '2026-12-29 19:00:48.786795+00');
INSERT INTO pgonce.schema_version VALUES (2, 1, true, '2026-12-29 19:00:48.795798+00');
INSERT INTO pgonce.schema_version VALUES (3, 2, true, '2026-12-29 19:00:48.815221+00');
INSERT INTO pgonce.schema_version VALUES (4, 3, true, '2026-12-29 19:00:48.83194+00');
INSERT INTO pgonce.schema_version VALUES (5, 4, true, '2026-12-29 19:00:48.837634+00');
INSERT INTO pgonce.schema_version VALUES (6, 5, true, '2026-12-29 19:00:48.847181+00');
INSERT INTO pgonce.schema_version VALUES (7, 6, true, '2026-12-29 19:00:48.854875+00');
INSERT INTO pgonce.schema_version VALUES (8, 7, true, '2026-12-29 19:00:48.859736+00');
INSERT INTO pgonce.schema_version VALUES (9, 8, true, '2026-12-29 19:00:48.865039+00');
INSERT INTO pgonce.schema_version VALUES (10, 9, true, '2026-12-29 19:00:48.8689+00');
INSERT INTO pgonce.schema_version VALUES (11, 10, true, '2026-12-29 19:00:48.885803+00');
INSERT INTO pgonce.schema_version VALUES (12, 11, true, '2026-12-29 19:00:48.889409+00');
INSERT INTO pgonce.schema_version VALUES (13, 12, true, '2026-12-29 19:00:48.898962+00');
INSERT INTO pgonce.schema_version VALUES (14, 13, true, '2026-12-29 19:00:48.902015+00');
INSERT INTO pgonce.schema_version VALUES (15, 14, true, '2026-12-29 19:00:48.907028+00');
INSERT INTO pgonce.schema_version VALUES (16, 15, true, '2026-12-29 19:00:48.912999+00');
INSERT INTO pgonce.schema_version VALUES (17, 16, true, '2026-12-29 19:00:48.919141+00');
INSERT INTO pgonce.schema_version VALUES (18, 17, true, '2026-12-29 19:00:48.92731+00');
INSERT INTO public.orders VALUES (1, 'paid', 'J365GPGL6ABEOHAXMNXU5FDTKU');
SELECT pg_catalog.setval('pgonce.inbox_aside_seq_seq', 4, true);
SELECT pg_catalog.setval('pgonce.machine_history_seq_seq', 1, true);
SELECT pg_catalog.setval('pgonce.outbox_aside_seq_seq', 3, true);
SELECT pg_catalog.setval('pgonce.outbox_position', 10, true);
SELECT pg_catalog.setval('pgonce.outbox_scheduled_seq_seq', 2, true);
SELECT pg_catalog.setval('pgonce.schema_version_id_seq', 18, true);
SELECT pg_catalog.setval('pgonce.standby_probe', 1, false);
ALTER TABLE ONLY pgonce.erasure
    ADD CONSTRAINT erasure_pkey PRIMARY KEY (id);
ALTER TABLE ONLY pgonce.http_response
    ADD CONSTRAINT http_response_pkey PRIMARY KEY (id);
ALTER TABLE ONLY pgonce.http_token
    ADD CONSTRAINT http_token_pkey PRIMARY KEY (id);
ALTER TABLE ONLY pgonce.inbox_aside
    ADD CONSTRAINT inbox_aside_pkey PRIMARY KEY (consumer, topic, key, seq);
ALTER TABLE ONLY pgonce.inbox_consumer
    ADD CONSTRAINT inbox_consumer_pkey PRIMARY KEY (consumer);
ALTER TABLE ONLY pgonce.inbox_cursor
    ADD CONSTRAINT inbox_cursor_pkey PRIMARY KEY (consumer, outbox);
ALTER TABLE ONLY pgonce.inbox_discarded
    ADD CONSTRAINT inbox_discarded_pkey PRIMARY KEY (biz_id, seq);
ALTER TABLE ONLY pgonce.inbox_gap
    ADD CONSTRAINT inbox_gap_pkey PRIMARY KEY (consumer, outbox, first);
ALTER TABLE ONLY pgonce.inbox_gate
    ADD CONSTRAINT inbox_gate_pkey PRIMARY KEY (consumer, gate);
ALTER TABLE ONLY pgonce.inbox_intercept
    ADD CONSTRAINT inbox_intercept_pkey PRIMARY KEY (consumer, biz_id, source, type, occurrence);
ALTER TABLE ONLY pgonce.inbox_limit
    ADD CONSTRAINT inbox_limit_pkey PRIMARY KEY (consumer, setting, topic, key);
ALTER TABLE ONLY pgonce.inbox_mismatch
    ADD CONSTRAINT inbox_mismatch_pkey PRIMARY KEY (biz_id, consumer, source, type, occurrence, payload_hash);
ALTER TABLE ONLY pgonce.inbox_pause
    ADD CONSTRAINT inbox_pause_pkey PRIMARY KEY (consumer, type);
ALTER TABLE ONLY pgonce.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (biz_id, consumer, source, type, occurrence);
ALTER TABLE ONLY pgonce.inbox_place
    ADD CONSTRAINT inbox_place_pkey PRIMARY KEY (consumer, cluster_id, consumer_group, topic, partition);
ALTER TABLE ONLY pgonce.inbox_reprocess
    ADD CONSTRAINT inbox_reprocess_pkey PRIMARY KEY (consumer);
ALTER TABLE ONLY pgonce.inbox_skipped
    ADD CONSTRAINT inbox_skipped_pkey PRIMARY KEY (consumer, topic, partition, topic_id, first_offset, cause);
ALTER TABLE ONLY pgonce.machine_history
    ADD CONSTRAINT machine_history_pkey PRIMARY KEY (row_id, seq);
ALTER TABLE ONLY pgonce.message_history
    ADD CONSTRAINT message_history_pkey PRIMARY KEY (biz_id, id);
ALTER TABLE ONLY pgonce.outbox_aside
    ADD CONSTRAINT outbox_aside_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY pgonce.outbox_cursor
    ADD CONSTRAINT outbox_cursor_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY pgonce.outbox_cursor
    ADD CONSTRAINT outbox_cursor_term_is_a_key UNIQUE (term);
ALTER TABLE ONLY pgonce.outbox_discarded
    ADD CONSTRAINT outbox_discarded_pkey PRIMARY KEY ("position", id);
ALTER TABLE ONLY pgonce.outbox_gap
    ADD CONSTRAINT outbox_gap_pkey PRIMARY KEY (first);
ALTER TABLE ONLY pgonce.outbox_left_alone
    ADD CONSTRAINT outbox_left_alone_pkey PRIMARY KEY (topic, after);
ALTER TABLE ONLY pgonce.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY pgonce.outbox_published
    ADD CONSTRAINT outbox_published_pkey PRIMARY KEY (late, "position");
ALTER TABLE ONLY pgonce.outbox_reader
    ADD CONSTRAINT outbox_reader_pkey PRIMARY KEY (consumer, inbox);
ALTER TABLE ONLY pgonce.outbox_recurring
    ADD CONSTRAINT outbox_recurring_pkey PRIMARY KEY (biz_id, source, type);
ALTER TABLE ONLY pgonce.outbox_report
    ADD CONSTRAINT outbox_report_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY pgonce.outbox_rewind
    ADD CONSTRAINT outbox_rewind_pkey PRIMARY KEY (noticed_at);
ALTER TABLE ONLY pgonce.outbox_scheduled
    ADD CONSTRAINT outbox_scheduled_pkey PRIMARY KEY (due_at, seq);
ALTER TABLE ONLY pgonce.outbox_unparked
    ADD CONSTRAINT outbox_unparked_pkey PRIMARY KEY (topic, xid);
ALTER TABLE ONLY pgonce.saga
    ADD CONSTRAINT saga_pkey PRIMARY KEY (id, name, tenant, consumer);
ALTER TABLE ONLY pgonce.schema_version
    ADD CONSTRAINT schema_version_pkey PRIMARY KEY (id);
CREATE INDEX erasure_name ON pgonce.erasure USING btree (COALESCE(key, biz_id));
CREATE INDEX http_response_expiry ON pgonce.http_response USING btree (expires_at);
CREATE INDEX http_token_expiry ON pgonce.http_token USING btree (expires_at);
CREATE INDEX inbox_age ON pgonce.inbox USING btree (consumer, GREATEST(event_time, applied_at)) WHERE (GREATEST(event_time, applied_at) IS NOT NULL);
CREATE INDEX inbox_aside_behind ON pgonce.inbox_aside USING btree (consumer, topic, key) WHERE (waits_for = 'key'::text);
CREATE INDEX inbox_aside_biz_id ON pgonce.inbox_aside USING btree (biz_id);
CREATE INDEX inbox_aside_due ON pgonce.inbox_aside USING btree (consumer, retry_at, seq) WHERE ((parked_at IS NULL) AND (waits_for IS NULL));
CREATE INDEX inbox_aside_failing ON pgonce.inbox_aside USING btree (consumer) WHERE ((reason <> ''::text) AND (waits_for IS NULL));
CREATE INDEX inbox_aside_gated ON pgonce.inbox_aside USING btree (consumer, waits_for, retry_at, seq) WHERE ((waits_for <> 'key'::text) AND (parked_at IS NULL));
CREATE INDEX inbox_aside_leased ON pgonce.inbox_aside USING btree (consumer, waits_for, lease) WHERE (lease IS NOT NULL);
CREATE INDEX inbox_aside_listed_failing ON pgonce.inbox_aside USING btree (consumer, seq) WHERE ((seq > 0) AND (parked_at IS NULL) AND (reason <> ''::text));
CREATE INDEX inbox_aside_listed_parked ON pgonce.inbox_aside USING btree (consumer, seq) WHERE ((seq > 0) AND (parked_at IS NOT NULL));
CREATE INDEX inbox_aside_listed_waiting ON pgonce.inbox_aside USING btree (consumer, seq) WHERE ((seq > 0) AND (parked_at IS NULL));
CREATE INDEX inbox_aside_reprocessed ON pgonce.inbox_aside USING btree ((ARRAY[consumer, topic, key])) WHERE (origin = 'reprocessed from the outbox'::text);
CREATE INDEX inbox_discarded_age ON pgonce.inbox_discarded USING btree (consumer, discarded_at);
CREATE INDEX inbox_discarded_failure ON pgonce.inbox_discarded USING btree (consumer, discarded_at) WHERE (failure <> ''::text);
CREATE INDEX inbox_mismatch_cleared ON pgonce.inbox_mismatch USING btree (consumer, cleared_at) WHERE (cleared_at IS NOT NULL);
CREATE INDEX inbox_mismatch_open ON pgonce.inbox_mismatch USING btree (consumer, noticed_at) WHERE (cleared_at IS NULL);
CREATE INDEX message_history_age ON pgonce.message_history USING btree (consumer, noted_at);
CREATE INDEX outbox_aside_key ON pgonce.outbox_aside USING btree (topic, key, seq);
CREATE INDEX outbox_aside_listed_failing ON pgonce.outbox_aside USING btree (seq) WHERE ((seq > 0) AND (parked_at IS NULL) AND (reason <> ''::text));
CREATE INDEX outbox_aside_listed_parked ON pgonce.outbox_aside USING btree (seq) WHERE ((seq > 0) AND (parked_at IS NOT NULL));
CREATE INDEX outbox_aside_listed_waiting ON pgonce.outbox_aside USING btree (seq) WHERE ((seq > 0) AND (parked_at IS NULL));
CREATE INDEX outbox_aside_parked ON pgonce.outbox_aside USING btree (topic, key) WHERE (parked_at IS NOT NULL);
CREATE INDEX outbox_aside_topic ON pgonce.outbox_aside USING btree (topic, seq);
CREATE INDEX outbox_biz_id ON pgonce.outbox USING btree (biz_id);
CREATE INDEX outbox_created_at ON pgonce.outbox USING brin (created_at) WITH (autosummarize='on');
CREATE INDEX outbox_discarded_age ON pgonce.outbox_discarded USING btree (discarded_at);
CREATE INDEX outbox_recurring_id ON pgonce.outbox_recurring USING btree (id);
CREATE INDEX outbox_recurring_invalid ON pgonce.outbox_recurring USING btree (declared_at) WHERE (problem <> ''::text);
CREATE INDEX outbox_recurring_next ON pgonce.outbox_recurring USING btree (next_at);
CREATE INDEX outbox_scheduled_biz_id ON pgonce.outbox_scheduled USING btree (biz_id);
CREATE INDEX saga_age ON pgonce.saga USING btree (consumer, name, status, ended_at) WHERE (ended_at IS NOT NULL);
CREATE INDEX saga_open ON pgonce.saga USING btree (consumer, name, stuck_at) WHERE (ended_at IS NULL);
CREATE TRIGGER inbox_release_next AFTER DELETE ON pgonce.inbox_aside REFERENCING OLD TABLE AS gone FOR EACH STATEMENT EXECUTE FUNCTION pgonce.inbox_release_next();
CREATE TRIGGER note_failure AFTER DELETE ON pgonce.inbox_aside FOR EACH ROW WHEN (((old.parked_at IS NOT NULL) OR (old.attempts > 0))) EXECUTE FUNCTION pgonce.note_history();
CREATE TRIGGER note_failure AFTER DELETE ON pgonce.outbox_aside FOR EACH ROW WHEN ((old.parked_at IS NOT NULL)) EXECUTE FUNCTION pgonce.note_history();
CREATE TRIGGER note_retry AFTER UPDATE OF parked_at ON pgonce.inbox_aside FOR EACH ROW WHEN (((new.parked_at IS NULL) AND ((old.parked_at IS NOT NULL) OR (current_setting('pgonce.operator'::text, true) <> ''::text)))) EXECUTE FUNCTION pgonce.note_history();
CREATE TRIGGER note_retry AFTER UPDATE OF parked_at ON pgonce.outbox_aside FOR EACH ROW WHEN (((new.parked_at IS NULL) AND (old.parked_at IS NOT NULL))) EXECUTE FUNCTION pgonce.note_history();
CREATE TRIGGER note_unparked AFTER DELETE OR UPDATE OF parked_at ON pgonce.outbox_aside FOR EACH ROW WHEN ((old.parked_at IS NOT NULL)) EXECUTE FUNCTION pgonce.note_unparked();
ALTER TABLE pgonce.outbox_aside ENABLE ALWAYS TRIGGER note_unparked;
