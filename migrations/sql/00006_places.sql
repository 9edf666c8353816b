-- +goose Up

-- How far each consumer has read each partition: every record before
-- next_offset is applied, parked or held in this database. A failover or a
-- restore takes a row back together with the claims that it covers.
CREATE TABLE {schema}.inbox_place (
    next_offset    bigint NOT NULL,
    first_offset   bigint NOT NULL,  -- where the consumer first started
    holder         bigint NOT NULL,  -- drawn anew by whoever takes the partition, so that its former reader cannot write here
    start_at       timestamptz,      -- the source's StartAt back then, which also holds for partitions added since
    partition      integer NOT NULL,
    leader_epoch   integer NOT NULL, -- of the record before next_offset, or -1
    consumer       text COLLATE "C" NOT NULL,
    cluster_id     text COLLATE "C" NOT NULL,
    consumer_group text COLLATE "C" NOT NULL,
    topic          text COLLATE "C" NOT NULL,
    topic_id       text COLLATE "C" NOT NULL, -- empty if the broker has none
    CONSTRAINT inbox_place_pkey PRIMARY KEY (consumer, cluster_id, consumer_group, topic, partition)
) WITH (fillfactor = 50);
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_consumer', 'SELECT, INSERT, UPDATE ON {schema}.inbox_place');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_place');

-- Records that left the broker before a consumer had read them. A row stays
-- until an operator clears it.
CREATE TABLE {schema}.inbox_skipped (
    noticed_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    first_offset bigint NOT NULL,
    records      bigint,        -- how many offsets; NULL where nobody can know, as when the log was truncated or deleted
    partition    integer NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    topic_id     text COLLATE "C" NOT NULL DEFAULT '', -- a topic that is made again uses its offsets again
    cause        text NOT NULL, -- 'retention', 'truncated' or 'recreated'; 'overtaken' where first_offset is a position of the outbox topic_id
    CONSTRAINT inbox_skipped_pkey PRIMARY KEY (consumer, topic, partition, topic_id, first_offset, cause)
);
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_consumer', 'SELECT, INSERT, UPDATE ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'DELETE ON {schema}.inbox_skipped');
