-- +goose Up

-- A relay that serves many outboxes, and has less than its share of them, asks for
-- this one here. The active relay then finishes what is in flight and hands the lease
-- over. The request lapses by itself, in case the relay that made it has died.
ALTER TABLE {schema}.outbox_cursor ADD COLUMN wanted_by text, ADD COLUMN wanted_until timestamptz;

-- Returns all that a relay must know of this outbox while nothing happens in it.
-- If the relay has the lease in the given term, and has not just renewed it, this does.
--
-- A cursor row that is locked is skipped: as a rule it is being stored, which renews
-- the lease too. The result is JSON, so that a later version can add to it.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_look(relay text, relay_term bigint, lease interval) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    c        record;
    reached  integer;
    -- A role that may not read outbox_unparked must assume that it has rows.
    unparked boolean := true;
BEGIN
    SELECT * INTO STRICT c FROM {schema}.outbox_cursor;
    IF c.holder = relay AND c.term = relay_term
        AND c.lease_until NOT BETWEEN clock_timestamp() + lease * 0.92 AND clock_timestamp() + lease
    THEN
        UPDATE {schema}.outbox_cursor SET lease_until = clock_timestamp() + lease
        WHERE EXISTS (SELECT FROM {schema}.outbox_cursor WHERE holder = relay AND term = relay_term FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    IF has_table_privilege('{schema}.outbox_report'::regclass, 'SELECT') THEN
        SELECT brokers_reached INTO reached FROM {schema}.outbox_report WHERE term = c.term;
    END IF;
    IF has_table_privilege('{schema}.outbox_unparked'::regclass, 'SELECT') THEN
        unparked := EXISTS (SELECT FROM {schema}.outbox_unparked);
    END IF;
    RETURN jsonb_build_object(
        'version', (SELECT max(version_id) FROM {schema}.schema_version),
        'holder', CASE WHEN c.lease_until BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes' THEN c.holder END,
        'wanted_by', CASE WHEN c.wanted_until BETWEEN clock_timestamp() AND clock_timestamp() + interval '1 minute' THEN c.wanted_by END,
        'term', c.term, 'revision', c.revision, 'mark', c.mark, 'newest', c.newest,
        'id_at_mark', (SELECT id FROM {schema}.outbox WHERE position = c.mark),
        'sequence', '{schema}.outbox_position'::regclass::bigint,
        'last_position', (SELECT last_value - (NOT is_called)::int FROM {schema}.outbox_position),
        'due', least((SELECT due_at FROM {schema}.outbox_scheduled ORDER BY due_at LIMIT 1),
            (SELECT next_at FROM {schema}.outbox_recurring ORDER BY next_at LIMIT 1)) <= now(),
        'brokers_reached', reached, 'unparked', unparked);
END
$$;
-- +goose StatementEnd

-- Calls outbox_look in each of the schemas, so that one statement serves them all.
-- A schema that is locked, dropped or forbidden yields its error, and the others
-- go on. Everything runs with the caller's privileges.
-- +goose StatementBegin
CREATE FUNCTION {schema}.outbox_look_at(schemas text[], relay text, terms bigint[], lease interval)
RETURNS TABLE (look jsonb, error_code text, error_message text) LANGUAGE plpgsql SET lock_timeout = '5ms' AS $$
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
$$;
-- +goose StatementEnd
GRANT EXECUTE ON FUNCTION {schema}.outbox_look, {schema}.outbox_look_at TO PUBLIC;

DROP PROCEDURE {schema}.carry_grants;
