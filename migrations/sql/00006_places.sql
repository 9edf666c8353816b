-- +goose Up

-- Records that left the broker before a consumer had read them. A row stays
-- until an operator clears it.
CREATE TABLE {schema}.inbox_skipped (
    noticed_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    first_offset bigint NOT NULL,
    records      bigint,        -- how many offsets; NULL where nobody can know, as when the topic was deleted
    partition    integer NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    topic        text COLLATE "C" NOT NULL,
    topic_id     text COLLATE "C" NOT NULL DEFAULT '', -- a topic that is made again uses its offsets again
    cause        text NOT NULL, -- 'retention', 'truncated' or 'recreated'
    CONSTRAINT inbox_skipped_pkey PRIMARY KEY (consumer, topic, partition, topic_id, first_offset, cause)
);
CALL {schema}.carry_grants('DELETE', '{schema}.inbox', 'SELECT, INSERT, UPDATE ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'DELETE ON {schema}.inbox_skipped');

DROP PROCEDURE {schema}.carry_grants;
