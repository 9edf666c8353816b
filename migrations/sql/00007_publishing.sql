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
