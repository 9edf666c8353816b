package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const (
	ulidClaim, randomClaim = "claim, ULID biz ID", "claim, random UUID biz ID"
	storedEvent            = "event of 256 bytes"
	storedRows             = 10_000
)

var (
	diskBytes = report.Metric{Name: "on disk", Unit: "B"}
	walBytes  = report.Metric{Name: "WAL", Unit: "B"}
)

func storageMeasure() measure {
	const released = ", schema version 3"
	kinds := []struct {
		name  string
		newID func() string
	}{{ulidClaim, newULID}, {randomClaim, watermill.NewUUID}}
	var targets []report.Target
	for _, kind := range kinds {
		for _, metric := range []report.Metric{diskBytes, walBytes} {
			targets = append(targets, report.Target{
				Name: fmt.Sprintf("A %s: %s, against version 3", kind.name, metric.Name),
				Of:   metric.Of(kind.name), Over: metric.Of(kind.name + released), Below: 0.8, InTen: report.EveryRound,
			})
		}
	}
	return measure{
		name: "storage", rounds: 1, budget: 30 * time.Second,
		title: "Bytes for a claim and an event",
		method: "The growth of pgonce's tables with their indexes, and of the WAL, over 10,000 transactions of one claim or one event each, in a new database. " +
			"They take turns, since PostgreSQL adds empty pages to a table that several are waiting to extend. The inbox makes the claims in its default mode, with a handler that writes nothing. The same messages are then claimed as the first release did, " +
			"by `inbox_claim_one` in schema version 3. The WAL includes the commit, and no full-page writes. Bytes hardly vary, so one round is enough.",
		targets: targets,
		derive:  sizingTable,
		prepare: func(_ context.Context, s *scope) (contestants []contestant, _ error) {
			for _, kind := range kinds {
				records := make([]inbox.Record, s.size(storedRows))
				for id := range records {
					now := time.Now()
					records[id] = inbox.Record{Topic: "orders", Key: keyOf(id), Payload: s.format.Payload(id), Time: now, Headers: map[string]string{
						wire.ID: newULID(), wire.Source: source, wire.Type: eventType, wire.BizID: kind.newID(), wire.Time: now.UTC().Format(time.RFC3339Nano),
					}}
				}
				contestants = append(contestants,
					contestant{name: kind.name, ours: true, run: claimToday(records)},
					contestant{name: kind.name + released, run: claimAsReleased(records)})
			}
			return append(contestants, contestant{name: storedEvent, ours: true, run: storeEvents}), nil
		},
	}
}

func claimToday(records []inbox.Record) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		db, err := s.newDatabase(ctx)
		if err != nil {
			return nil, err
		}
		in, err := inbox.New(db.Pool, inbox.Config{Consumer: consumerName, Concurrency: 1, Logger: s.log})
		if err != nil {
			return nil, err
		}
		inbox.Handle(in, eventType, inbox.JSON[order], func(context.Context, pgx.Tx, inbox.Message, order) error { return nil })
		deliver, err := s.runFromMemory(ctx, in)
		if err != nil {
			return nil, err
		}
		return s.weigh(ctx, db, "pgonce.inbox", len(records), func() error { return feed(ctx, deliver, records) })
	}
}

func claimAsReleased(records []inbox.Record) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		all, err := migrations.SQL(migrations.Config{}, 0)
		if err != nil {
			return nil, err
		}
		released, _, found := strings.Cut(all, "\n-- pgonce version 4\n")
		if !found {
			return nil, errors.New("the migrations' text does not say where version 4 begins")
		}
		db, err := s.newEmptyDatabase(ctx)
		if err != nil {
			return nil, err
		}
		if err := db.execAll(ctx, released, `INSERT INTO pgonce.inbox_consumer (consumer) VALUES ('`+consumerName+`')`); err != nil {
			return nil, err
		}
		return s.weigh(ctx, db, "pgonce.inbox", len(records), func() error {
			return inTurn(len(records), func(id int) error {
				r := records[id]
				// Any number takes the room of the payload's hash.
				_, err := db.Exec(ctx, `SELECT pgonce.inbox_claim_one($1, 60000, $2, $3, $4, '', $5, $6, $7, $8, $9)`,
					consumerName, r.Headers[wire.BizID], source, eventType, r.Headers[wire.ID], r.Time, rand.Int64(), r.Topic, r.Key)
				return err
			})
		})
	}
}

func storeEvents(ctx context.Context, s *scope) ([]reading, error) {
	db, err := s.newDatabase(ctx)
	if err != nil {
		return nil, err
	}
	c, err := relayAt(site{db: db, topic: "orders", format: s.format})
	if err != nil {
		return nil, err
	}
	return s.weigh(ctx, db, "pgonce.outbox", s.size(storedRows), func() error {
		return inTurn(s.size(storedRows), func(id int) error {
			return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error { return c.enqueue(ctx, tx, id) })
		})
	})
}

// inTurn calls fn for each number below count.
func inTurn(count int, fn func(id int) error) (err error) {
	for id := 0; id < count && err == nil; id++ {
		err = fn(id)
	}
	return err
}

// weigh returns the bytes that fill writes for each of the rows that it must add to table.
func (s *scope) weigh(ctx context.Context, db *database, table string, rows int, fill func() error) ([]reading, error) {
	const sizes = `
		SELECT sum(pg_total_relation_size(oid))::float8, (pg_current_wal_insert_lsn() - '0/0')::float8
		FROM pg_class WHERE relnamespace = 'pgonce'::regnamespace AND relkind = 'r'`
	if err := db.execAll(ctx, "ALTER TABLE "+table+" SET (autovacuum_enabled = off)"); err != nil {
		return nil, err
	}
	var diskBefore, walBefore, disk, wal float64
	var added int
	err := s.timed(ctx, func() error {
		return errors.Join(db.QueryRow(ctx, sizes).Scan(&diskBefore, &walBefore), fill(), db.QueryRow(ctx, sizes).Scan(&disk, &wal))
	})
	if err := errors.Join(err, db.QueryRow(ctx, "SELECT count(*) FROM "+table).Scan(&added)); err != nil {
		return nil, err
	}
	if added != rows {
		return nil, fmt.Errorf("%s has %d rows instead of %d", table, added, rows)
	}
	return []reading{{diskBytes, (disk - diskBefore) / float64(rows)}, {walBytes, (wal - walBefore) / float64(rows)}}, nil
}

func sizingTable(r *report.Result) *report.Table {
	const day = 24 * 60 * 60
	bytes := func(ref report.Ref) float64 { return report.Quantile(r.Rounds(ref), 0.5) }
	size := func(bytes float64) string {
		if bytes >= 1e12 {
			return report.Metric{Unit: "TB"}.Format(bytes / 1e12)
		}
		return report.Metric{Unit: "GB"}.Format(bytes / 1e9)
	}
	table := &report.Table{
		Title: "Sizing",
		Caption: "The bytes above, at a steady rate and the default retention. Claims and their WAL are for one consumer. " +
			"Longer names and payloads, vacuum's free space and full-page writes come on top.",
		Rows: [][]string{{"Events a second", "Outbox, 7 days", "Claims, 90 days, ULIDs", "Claims, 90 days, random UUIDs", "WAL a day, outbox and inbox"}},
	}
	for _, rate := range []float64{10, 100, 1000} {
		table.Rows = append(table.Rows, []string{
			fmt.Sprint(rate),
			size(rate * 7 * day * bytes(diskBytes.Of(storedEvent))),
			size(rate * 90 * day * bytes(diskBytes.Of(ulidClaim))),
			size(rate * 90 * day * bytes(diskBytes.Of(randomClaim))),
			size(rate * day * (bytes(walBytes.Of(storedEvent)) + bytes(walBytes.Of(randomClaim)))),
		})
	}
	return table
}
