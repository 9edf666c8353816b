package main

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// batchEvents keeps a batch handler busy for a few seconds.
const batchEvents = 300_000

var messageRate = report.Metric{Name: "rate", Unit: "messages/s"}

func inboxMeasure() measure {
	const handName, defaultName, sharedName, batchName = "by hand", "pgonce, default", "pgonce, shared transactions", "pgonce, batch handler"
	against := func(name, contestant string, ratio float64) report.Target {
		return report.Target{Name: name + " against by hand", Of: messageRate.Of(contestant), Over: messageRate.Of(handName), AtLeast: ratio}
	}
	return measure{
		name:  "inbox",
		title: "Inbox: consuming from Kafka",
		method: "Each message is decoded from JSON and updates one of 1,000 stock rows. By hand is watermill-kafka's Subscriber on all 12 partitions, " +
			"with a transaction per message that inserts the biz ID first. Shared transactions hold up to 100 messages. " +
			"A round is 20,000 messages, 100,000 with shared transactions and 300,000 with the batch handler, timed from the first handler's call to the last commit.",
		targets: []report.Target{against("Default", defaultName, 1.1), against("Shared transactions", sharedName, 4), against("Batch handler", batchName, 15)},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			db, err := s.newDatabase(ctx, stockTable, processedTable)
			of := func(consume consumer, events int) consumption {
				return consumption{db: db, consume: consume, events: s.size(events), newID: newULID}
			}
			return []contestant{
				{name: handName, run: of(byHand, 20_000).run},
				{name: defaultName, ours: true, run: of(eachMessage(inbox.Config{}), 20_000).run},
				{name: sharedName, ours: true, run: of(eachMessage(inbox.Config{SharedTransaction: 100}), 100_000).run},
				{name: batchName, ours: true, warmUps: 1, run: of(inBatches(inbox.Config{}), batchEvents).run},
			}, err
		},
	}
}

// idKind is a kind of biz ID.
type idKind struct {
	name  string
	newID func() string
	// oldSQL makes the n-th of the earlier IDs.
	oldSQL string
	// fill is the percentage to which such IDs fill an index that grows by inserts.
	fill int
}

func keysMeasure() measure {
	const empty, full = ", empty inbox", ", 10,000,000 keys"
	kinds := []idKind{
		{name: "ULIDs", newID: newULID, oldSQL: ulidSQL("n", 1), fill: 90},
		{name: "Random IDs", newID: watermill.NewUUID, oldSQL: "md5(n::text)::uuid::text", fill: 70},
	}
	var targets []report.Target
	for _, kind := range kinds {
		targets = append(targets, report.Target{
			Name: kind.name + ": full against empty", Of: messageRate.Of(kind.name + full), Over: messageRate.Of(kind.name + empty), AtLeast: 0.8,
		})
	}
	return measure{
		name:  "keys",
		title: "Inbox: holding 10,000,000 keys",
		method: "The batch handler, where claims weigh most, takes 300,000 new messages a round. The keys are loaded in bulk and then indexed, " +
			"as loosely as inserts would leave them. A round that is not counted follows the checkpoint and pays for most full-page writes.",
		targets: targets,
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			bare, err := s.newDatabase(ctx, stockTable, processedTable)
			if err != nil {
				return nil, err
			}
			var contestants []contestant
			loaded := make([]*database, len(kinds))
			for i, kind := range kinds {
				if loaded[i], err = s.newDatabase(ctx, stockTable, processedTable); err != nil {
					return nil, err
				}
				onEmpty := consumption{db: bare, consume: inBatches(inbox.Config{}), events: s.size(batchEvents), newID: kind.newID}
				onFull := onEmpty
				onFull.db, onFull.keepClaims = loaded[i], true
				contestants = append(contestants,
					contestant{name: kind.name + empty, ours: true, run: onEmpty.run},
					contestant{name: kind.name + full, ours: true, warmUps: 1, run: onFull.run})
			}
			var loads errgroup.Group
			for i, kind := range kinds {
				loads.Go(func() error { return loadClaims(ctx, loaded[i], kind, s.size(10_000_000)) })
			}
			if err := loads.Wait(); err != nil {
				return nil, err
			}
			return contestants, s.settle(ctx, loaded...)
		},
	}
}

// loadClaims fills an inbox with the last hour's claims. It drops the indexes
// meanwhile, and rebuilds them from the catalog's own definitions.
func loadClaims(ctx context.Context, db *database, kind idKind, count int) error {
	return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		var drop, rebuild string
		err := tx.QueryRow(ctx, `
			SELECT string_agg(CASE WHEN c.oid IS NULL THEN 'DROP INDEX ' || i.indexrelid::regclass
					ELSE format('ALTER TABLE pgonce.inbox DROP CONSTRAINT %I', c.conname) END, '; '),
				string_agg(CASE WHEN c.oid IS NULL THEN pg_get_indexdef(i.indexrelid)
					ELSE format('ALTER TABLE pgonce.inbox ADD CONSTRAINT %I %s WITH (fillfactor = %s)', c.conname, pg_get_constraintdef(c.oid), $1::int) END, '; ')
			FROM pg_index AS i LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid
			WHERE i.indrelid = 'pgonce.inbox'::regclass`, kind.fill).Scan(&drop, &rebuild)
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, fmt.Sprintf(`
			SET LOCAL maintenance_work_mem = '1GB';
			%s;
			INSERT INTO pgonce.inbox (event_time, applied_at, payload_hash, biz_id, consumer, source, type, message_id)
			SELECT at, at, n, %s, '%s', '%s', '%s', '%s'
			FROM (SELECT generate_series(1, %[7]d) AS n) AS series, LATERAL (SELECT now() - interval '1 hour' * (1 - n::float8 / %[7]d) AS at) AS time;
			%s`, drop, kind.oldSQL, consumerName, source, eventType, newULID(), count, rebuild))
		return err
	})
}
