-- +goose Up

ALTER TABLE {schema}.inbox_aside
    -- When an operator last gave the row a fresh start. Its time of retrying counts from then.
    ADD COLUMN restarted_at timestamptz,
    -- An operator has parked the row by its identity, as one does when it crashes its consumer.
    ADD COLUMN intercepted boolean;

-- These let an operator count, list, retry and discard a batch at a time, at a cost
-- that does not depend on how much is aside. seq > 0 is always true, and only an
-- operator's statements say it. That keeps a consumer's lookups by key off these
-- indexes, which look as cheap as the primary key while the table is empty.
CREATE INDEX inbox_aside_listed_parked ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NOT NULL;
CREATE INDEX inbox_aside_listed_waiting ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NULL;
-- The few that have failed, among the many that may be held.
CREATE INDEX inbox_aside_listed_failing ON {schema}.inbox_aside (consumer, seq) WHERE seq > 0 AND parked_at IS NULL AND reason <> '';
CREATE INDEX outbox_aside_listed_parked ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NOT NULL;
CREATE INDEX outbox_aside_listed_waiting ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NULL;
CREATE INDEX outbox_aside_listed_failing ON {schema}.outbox_aside (seq) WHERE seq > 0 AND parked_at IS NULL AND reason <> '';
