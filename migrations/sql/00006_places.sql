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
CALL {schema}.carry_grants('DELETE', '{schema}.inbox', 'SELECT, INSERT, UPDATE ON {schema}.inbox_place');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_place');

-- PostgreSQL empties an unlogged table whenever it recovers from a crash, which
-- it can do without a restart. A source puts the one row back before it reads
-- its place.
CREATE UNLOGGED TABLE {schema}.inbox_epoch_start (
    noticed_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    only_row   boolean NOT NULL DEFAULT true,
    CONSTRAINT inbox_epoch_start_pkey PRIMARY KEY (only_row),
    CONSTRAINT inbox_epoch_start_only_row CHECK (only_row)
);
GRANT SELECT ON {schema}.inbox_epoch_start TO PUBLIC;
CALL {schema}.carry_grants('DELETE', '{schema}.inbox', 'INSERT ON {schema}.inbox_epoch_start');

-- Changes whenever the database may have gone back, and on some harmless
-- occasions, such as a restart. A physical restore or a failover changes the
-- server's start; a logical restore the database or the table's files; one that
-- reloads rows their xmin; and crash recovery inbox_epoch_start. The lock waits
-- for a restore that is under way.
-- +goose StatementBegin
CREATE OR REPLACE FUNCTION {schema}.inbox_epoch() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    since_crash text;
BEGIN
    LOCK TABLE ONLY {schema}.inbox IN ACCESS SHARE MODE;
    IF NOT pg_is_in_recovery() THEN -- a standby cannot read an unlogged table
        SELECT concat_ws(' ', xmin, extract(epoch FROM noticed_at)) INTO since_crash FROM {schema}.inbox_epoch_start;
    END IF;
    RETURN hashtextextended(concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
        (SELECT oid FROM pg_database WHERE datname = current_database()),
        pg_relation_filenode('{schema}.inbox'::regclass),
        ARRAY(SELECT pg_relation_filenode(inhrelid) FROM pg_inherits WHERE inhparent = '{schema}.inbox'::regclass ORDER BY 1),
        (SELECT xmin FROM {schema}.schema_version WHERE version_id = 0 LIMIT 1), since_crash), 0);
END
$$;
-- +goose StatementEnd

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
    cause        text NOT NULL, -- 'retention', 'truncated' or 'recreated'
    CONSTRAINT inbox_skipped_pkey PRIMARY KEY (consumer, topic, partition, topic_id, first_offset, cause)
);
CALL {schema}.carry_grants('DELETE', '{schema}.inbox', 'SELECT, INSERT, UPDATE ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('SELECT', '{schema}.inbox_aside', 'SELECT ON {schema}.inbox_skipped');
CALL {schema}.carry_grants('INSERT', '{schema}.inbox_discarded', 'DELETE ON {schema}.inbox_skipped');

DROP PROCEDURE {schema}.carry_grants;
