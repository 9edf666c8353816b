package main

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var messageRate = report.Metric{Name: "rate", Unit: "messages/s"}

func inboxMeasure() measure {
	const handName, defaultName, sharedName = "by hand", "pgonce, default", "pgonce, shared transactions"
	const queuedName, batchName = "pgonce, shared and queued", "pgonce, batch handler"
	against := func(name, contestant string, ratio float64) report.Target {
		return report.Target{Name: name + " against by hand", Of: messageRate.Of(contestant), Over: messageRate.Of(handName), AtLeast: ratio}
	}
	return measure{
		name: "inbox", rounds: 14, budget: 160 * time.Second,
		title: "Inbox: consuming from Kafka",
		method: "Each message is decoded from JSON and updates one of 1,000 stock rows. By hand is watermill-kafka's Subscriber on all 12 partitions, " +
			"with a transaction per message that inserts the biz ID first. Shared transactions hold up to 100 messages, and the queued handler gives its update to `inbox.Queue`. " +
			"A round is 8,000 messages, 50,000 with shared transactions, 90,000 when queued and 180,000 with the batch handler, timed from the first handler's call to the last commit.",
		targets: []report.Target{
			against("Default", defaultName, 1.3), against("Shared transactions", sharedName, 8),
			against("Shared and queued", queuedName, 15), against("Batch handler", batchName, 30),
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			db, err := s.newDatabase(ctx, stockTable, processedTable)
			of := func(name string, consume consumer, events int) contestant {
				c := consumption{db: db, consume: consume, events: s.size(events), newID: newULID}
				return c.as(contestant{name: name, ours: name != handName, warmUps: 1})
			}
			shared := inbox.Config{SharedTransaction: 100}
			return []contestant{
				of(batchName, inBatches(inbox.Config{}), 180_000),
				of(defaultName, eachMessage(inbox.Config{}), 8000),
				of(handName, byHand, 8000),
				of(sharedName, eachMessage(shared), 50_000),
				of(queuedName, eachMessageQueued(shared), 90_000),
			}, err
		},
	}
}

func keysMeasure() measure {
	const empty, full = "empty inbox", "10,000,000 keys"
	return measure{
		name: "keys", rounds: 5, budget: 115 * time.Second,
		title: "Inbox: holding 10,000,000 keys",
		method: "The batch handler, where claims weigh most, takes 80,000 new messages a round. Biz IDs are random, so claims land all over the index. " +
			"The keys are loaded in bulk and then indexed, as loosely as inserts would leave them. Three rounds that are not counted follow the checkpoint and pay for most full-page writes.",
		targets: []report.Target{{Name: "Full against empty", Of: messageRate.Of(full), Over: messageRate.Of(empty), AtLeast: 0.8}},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			bare, err := s.newDatabase(ctx, stockTable, processedTable)
			if err != nil {
				return nil, err
			}
			loaded, err := s.newDatabase(ctx, stockTable, processedTable)
			if err != nil {
				return nil, err
			}
			if err := loadClaims(ctx, loaded, s.size(10_000_000)); err != nil {
				return nil, err
			}
			onEmpty := consumption{db: bare, consume: inBatches(inbox.Config{}), events: s.size(80_000), newID: watermill.NewUUID}
			onFull := onEmpty
			onFull.db, onFull.keepClaims = loaded, true
			return []contestant{
				onEmpty.as(contestant{name: empty, ours: true, warmUps: 1}),
				onFull.as(contestant{name: full, ours: true, warmUps: 3}),
			}, s.settle(ctx, loaded)
		},
	}
}

// loadClaims fills an inbox with the last hour's claims. It drops the indexes
// meanwhile, and rebuilds them from the catalog's own definitions.
func loadClaims(ctx context.Context, db *database, count int) error {
	// Random inserts leave the pages of an index this full.
	const fillPercent = 70
	return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		var drop, rebuild string
		err := tx.QueryRow(ctx, `
			SELECT string_agg(CASE WHEN c.oid IS NULL THEN 'DROP INDEX ' || i.indexrelid::regclass
					ELSE format('ALTER TABLE pgonce.inbox DROP CONSTRAINT %I', c.conname) END, '; '),
				string_agg(CASE WHEN c.oid IS NULL THEN pg_get_indexdef(i.indexrelid)
					ELSE format('ALTER TABLE pgonce.inbox ADD CONSTRAINT %I %s WITH (fillfactor = %s)', c.conname, pg_get_constraintdef(c.oid), $1::int) END, '; ')
			FROM pg_index AS i LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid
			WHERE i.indrelid = 'pgonce.inbox'::regclass`, fillPercent).Scan(&drop, &rebuild)
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, fmt.Sprintf(`
			SET LOCAL maintenance_work_mem = '1GB';
			%s;
			INSERT INTO pgonce.inbox (event_time, applied_at, payload_hash, biz_id, consumer, source, type, message_id)
			SELECT at, at, n, %s, '%s', '%s', '%s', '%s'
			FROM (SELECT generate_series(1, %[7]d) AS n) AS series, LATERAL (SELECT now() - interval '1 hour' * (1 - n::float8 / %[7]d) AS at) AS time;
			%s`, drop, "md5(n::text)::uuid::text", consumerName, source, eventType, newULID(), count, rebuild))
		return err
	})
}
