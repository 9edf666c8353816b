-- +goose Up

-- The lease and the cursor of a consumer that reads an outbox itself. Every event at
-- or below the mark is applied, parked or held in this database, unless it lies in
-- inbox_gap. A failover or a restore takes both back together with the claims.
CREATE TABLE {schema}.inbox_cursor (
    term           bigint NOT NULL DEFAULT 0, -- rises each time the lease is taken
    lease_until    timestamptz NOT NULL DEFAULT 'epoch',
    mark           bigint NOT NULL DEFAULT 0,
    first_position bigint NOT NULL DEFAULT 0, -- what lies below had expired when the consumer began; 0 until that is known
    newest         timestamptz NOT NULL DEFAULT 'epoch', -- the latest created_at ever read
    consumer       text COLLATE "C" NOT NULL,
    outbox         text COLLATE "C" NOT NULL, -- its cluster, database and schema
    inbox          text COLLATE "C" NOT NULL, -- as in outbox_reader
    holder         text NOT NULL DEFAULT '',
    mark_id        text NOT NULL DEFAULT '', -- the id of the event at the mark
    server         text NOT NULL DEFAULT '', -- when the outbox's server had started
    topics         text[] NOT NULL DEFAULT '{}',
    finished       jsonb NOT NULL DEFAULT '{}', -- how far each topic had been read when the topics last changed
    CONSTRAINT inbox_cursor_pkey PRIMARY KEY (consumer, outbox)
) WITH (fillfactor = 50);

CREATE TABLE {schema}.inbox_gap (
    first    bigint NOT NULL,
    last     bigint NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    outbox   text COLLATE "C" NOT NULL,
    CONSTRAINT inbox_gap_pkey PRIMARY KEY (consumer, outbox, first),
    CONSTRAINT inbox_gap_is_a_range CHECK (0 < first AND first <= last)
);
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_consumer', 'SELECT, INSERT, UPDATE, DELETE ON {schema}.inbox_cursor, {schema}.inbox_gap');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_gap');

-- The consumers that read this outbox themselves, as each last reported. Retention
-- waits for them. A row stays until an operator drops it.
CREATE TABLE {schema}.outbox_reader (
    position       bigint NOT NULL, -- it has finished every event up to here
    mark           bigint NOT NULL,
    first_position bigint NOT NULL DEFAULT 0,
    holder         bigint NOT NULL, -- drawn anew for each term, so that a former instance cannot write here
    seen_at        timestamptz NOT NULL DEFAULT now(),
    newest         timestamptz NOT NULL, -- the latest enqueue time among the events that it has read
    retention      interval, -- how long it wants events kept where there is no relay; NULL is for good
    archive        boolean NOT NULL,
    running        boolean NOT NULL DEFAULT true, -- false after a clean stop
    consumer       text COLLATE "C" NOT NULL,
    inbox          text COLLATE "C" NOT NULL, -- the cluster, database and schema in which it first kept its claims
    known_as       text NOT NULL, -- inbox_cursor.outbox there, by which it finds its cursor in a restored copy
    mark_id        text NOT NULL,
    topics         text[] COLLATE "C" NOT NULL,
    CONSTRAINT outbox_reader_pkey PRIMARY KEY (consumer, inbox)
) WITH (fillfactor = 50);

-- The stretches of the log in which the relay was told to leave a topic alone. It
-- has passed those events, but they do not count as published.
CREATE TABLE {schema}.outbox_left_alone (
    after   bigint NOT NULL,
    through bigint, -- NULL while the topic is still left alone
    topic   text COLLATE "C" NOT NULL,
    CONSTRAINT outbox_left_alone_pkey PRIMARY KEY (topic, after)
);
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_gap', 'INSERT, UPDATE ON {schema}.outbox_reader, {schema}.outbox_left_alone');
CALL {schema}.carry_grants('INSERT', '{schema}.outbox_discarded', 'UPDATE, DELETE ON {schema}.outbox_reader');

-- Every relay and every status reads these, whether or not there is a reader. They hold only names and positions.
GRANT SELECT ON {schema}.outbox_reader, {schema}.outbox_left_alone, {schema}.inbox_cursor TO PUBLIC;
