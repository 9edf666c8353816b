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
CALL {schema}.carry_grants('DELETE', '{schema}.inbox', 'SELECT, INSERT, DELETE ON {schema}.inbox_mismatch');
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
