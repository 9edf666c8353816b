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
