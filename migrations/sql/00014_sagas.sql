-- +goose Up

-- One row for each saga, which a step locks, reads and writes once. status is:
--   'unstarted'            events have come, but not yet the one that starts it;
--   'running';
--   'completed', 'failed'  it has ended, and can still answer a late event;
--   'expired', 'erased'    its data is gone. The row stays for a while, so that a
--                          late event cannot pass for the start of a new saga.
--
-- No index has a column that every step changes, and pages keep some room. So most
-- steps update their row within its page, and write to no index.
CREATE TABLE {schema}.saga (
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    stepped_at timestamptz NOT NULL DEFAULT clock_timestamp(), -- when its last step ran
    stuck_at   timestamptz, -- when it counts as stuck, unless a step runs first; NULL for never
    ended_at   timestamptz, -- NULL while it is unstarted or running; once its data is gone, when that went
    version    integer NOT NULL DEFAULT 0, -- of the state
    entries    integer NOT NULL DEFAULT 0, -- how many the history has had, with those that it has dropped
    id         text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    tenant     text COLLATE "C" NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    status     text COLLATE "C" NOT NULL DEFAULT 'unstarted',
    step       text COLLATE "C" NOT NULL DEFAULT '',
    state      json, -- not jsonb, which cannot hold every string
    pending    json, -- deadlines, compensations, and the events that wait for the start
    history    json[] NOT NULL DEFAULT '{}',
    CONSTRAINT saga_pkey PRIMARY KEY (id, name, tenant, consumer)
) WITH (fillfactor = 70, toast_tuple_target = 4080);
CREATE INDEX saga_open ON {schema}.saga (consumer, name, stuck_at) WHERE ended_at IS NULL;
CREATE INDEX saga_age ON {schema}.saga (consumer, name, status, ended_at) WHERE ended_at IS NOT NULL;
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_consumer', 'SELECT, INSERT, UPDATE, DELETE ON {schema}.saga');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.saga');
