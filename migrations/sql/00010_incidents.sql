-- +goose Up

-- A poll reads the first index, which leaves out parked and held rows, so its cost
-- does not grow with them.
CREATE INDEX CONCURRENTLY inbox_aside_due ON {schema}.inbox_aside (consumer, retry_at, seq) WHERE parked_at IS NULL AND waits_for IS NULL;
CREATE INDEX CONCURRENTLY inbox_aside_behind ON {schema}.inbox_aside (consumer, topic, key) WHERE waits_for = 'key';
CREATE INDEX CONCURRENTLY inbox_aside_gated ON {schema}.inbox_aside (consumer, waits_for, retry_at, seq) WHERE waits_for <> 'key' AND parked_at IS NULL;
CREATE INDEX CONCURRENTLY inbox_aside_failing ON {schema}.inbox_aside (consumer) WHERE reason <> '' AND waits_for IS NULL;

-- These let an operator count, list, retry and discard a batch at a time, at a cost
-- that does not depend on how much is aside. seq > 0 is always true, and only an
-- operator's statements say it. That keeps a consumer's lookups by key off these
-- indexes, which look as cheap as the primary key while the table is empty.
CREATE INDEX CONCURRENTLY inbox_aside_listed_parked ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NOT NULL;
CREATE INDEX CONCURRENTLY inbox_aside_listed_waiting ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NULL;
-- The few that have failed, among the many that may be held.
CREATE INDEX CONCURRENTLY inbox_aside_listed_failing ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NULL AND reason <> '';
CREATE INDEX CONCURRENTLY outbox_aside_listed_parked ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NOT NULL;
CREATE INDEX CONCURRENTLY outbox_aside_listed_waiting ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NULL;
CREATE INDEX CONCURRENTLY outbox_aside_listed_failing ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NULL AND reason <> '';
