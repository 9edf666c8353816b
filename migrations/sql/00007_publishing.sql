-- +goose Up

-- What the active relay says about itself, for status and for the standbys. The row
-- counts only while its term is outbox_cursor's: relays of the first release write none.
CREATE TABLE {schema}.outbox_report (
    only_row        boolean     NOT NULL DEFAULT true,
    term            bigint      NOT NULL,
    reported_at     timestamptz NOT NULL,
    -- How long the relay takes the lease for, and how often it renews it.
    lease           interval    NOT NULL,
    renew_every     interval    NOT NULL,
    -- How many brokers answer it. NULL unless some do not.
    brokers_reached integer,
    -- What it cannot publish to: an array of objects, and how many did not fit in it.
    trouble         jsonb       NOT NULL,
    trouble_omitted integer     NOT NULL,
    CONSTRAINT outbox_report_pkey PRIMARY KEY (only_row),
    CONSTRAINT outbox_report_has_one_row CHECK (only_row)
);
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_gap', 'SELECT, INSERT, UPDATE ON {schema}.outbox_report');
CALL {schema}.carry_grants('SELECT', '{schema}.outbox_cursor', 'SELECT ON {schema}.outbox_report');

-- The topics in which an operator has retried or discarded parked events. The active
-- relay takes these rows, and so learns of that without looking at outbox_aside.
--
-- Each transaction adds a row of its own. Were they to share one, the relay could
-- take it and look for the freed events before a later transaction has committed.
CREATE TABLE {schema}.outbox_unparked (
    topic text COLLATE "C" NOT NULL,
    xid   xid8             NOT NULL DEFAULT pg_current_xact_id(),
    CONSTRAINT outbox_unparked_pkey PRIMARY KEY (topic, xid)
);
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_gap', 'SELECT, DELETE ON {schema}.outbox_unparked');

-- A trigger serves the first release's commands too. It runs as the owner, so that
-- operators need no further grant.
-- +goose StatementBegin
CREATE FUNCTION {schema}.note_unparked() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.outbox_unparked (topic) VALUES (OLD.topic) ON CONFLICT DO NOTHING;
    RETURN NULL;
END
$$;
-- +goose StatementEnd
CREATE TRIGGER note_unparked AFTER UPDATE OF parked_at OR DELETE ON {schema}.outbox_aside
    FOR EACH ROW WHEN (OLD.parked_at IS NOT NULL) EXECUTE FUNCTION {schema}.note_unparked();
-- It must fire whatever session_replication_role is.
ALTER TABLE {schema}.outbox_aside ENABLE ALWAYS TRIGGER note_unparked;
