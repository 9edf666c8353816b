package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/test/bench/internal/event"
)

const (
	ordersTable = `CREATE TABLE orders (id integer PRIMARY KEY, sku text NOT NULL, quantity integer NOT NULL)`
	insertOrder = `INSERT INTO orders VALUES ($1, $2, 1)`

	receivedTable  = `CREATE TABLE received (id integer NOT NULL)`
	insertReceived = `INSERT INTO received VALUES ($1)`
)

// enqueuer writes event id in a business transaction.
type enqueuer func(ctx context.Context, tx pgx.Tx, id int) error

// placeOrder is the business transaction: one row and its event.
func (db *database) placeOrder(ctx context.Context, id int, enqueue enqueuer) error {
	return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, insertOrder, id, keyOf(id)); err != nil {
			return err
		}
		return enqueue(ctx, tx, id)
	})
}

// commitTimes returns when each row of a table committed, by the id column.
// The server takes that time just before it flushes the commit to disk.
func (db *database) commitTimes(ctx context.Context, table string, count int) ([]time.Time, error) {
	times := make([]time.Time, count)
	tally := event.NewTally(count)
	var id int
	var at time.Time
	rows, _ := db.Query(ctx, `SELECT id, pg_xact_commit_timestamp(xmin) FROM `+table)
	_, err := pgx.ForEachRow(rows, []any{&id, &at}, func() error {
		if first, err := tally.Add(id); err != nil {
			return err
		} else if !first {
			return fmt.Errorf("event %d took effect twice", id)
		}
		times[id] = at
		return nil
	})
	if err != nil {
		return nil, err
	}
	return times, tally.All()
}

// live is a running carrier whose events are observed as they arrive.
type live struct {
	site
	carrier carrier
	events  int
	tally   *event.Tally
	// arrivals returns when each event arrived, once the tally is complete.
	arrivals func(context.Context) ([]time.Time, error)
	// partitions says where each event arrived, if they are observed at Kafka.
	partitions []int32
}

// observer starts whatever counts as a live event's arrival, and sets arrivals.
type observer func(context.Context, *scope, *live) error

// newLive returns when event 0 has gone all the way, so that everything is connected.
func (s *scope) newLive(ctx context.Context, create newCarrier, observe observer, events int) (l *live, err error) {
	l = &live{events: events, tally: event.NewTally(events)}
	if l.site, err = s.newSite(ctx, ordersTable); err != nil {
		return nil, err
	}
	if l.carrier, err = create(ctx, s, l.site); err != nil {
		return nil, err
	}
	if err := observe(ctx, s, l); err != nil {
		return nil, err
	}
	if _, err := l.carrier.start(ctx, s, lowLatency); err != nil {
		return nil, err
	}
	if err := l.send(ctx, 0); err != nil {
		return nil, err
	}
	return l, l.await(ctx, 1)
}

func (l *live) send(ctx context.Context, id int) error {
	return l.db.placeOrder(ctx, id, l.carrier.enqueue)
}

func (l *live) await(ctx context.Context, events int) error {
	return await(ctx, "the events to arrive", events, func() (int, error) { return l.tally.Distinct(), nil })
}

// delays waits for every event, and returns the milliseconds from each one's commit to its arrival.
func (l *live) delays(ctx context.Context) ([]float64, error) {
	if err := l.await(ctx, l.events); err != nil {
		return nil, err
	}
	arrived, err := l.arrivals(ctx)
	if err != nil {
		return nil, err
	}
	committed, err := l.db.commitTimes(ctx, "orders", l.events)
	if err != nil {
		return nil, err
	}
	delays := make([]float64, l.events)
	for id := range delays {
		delays[id] = arrived[id].Sub(committed[id]).Seconds() * 1000
	}
	return delays, nil
}

// atKafka observes events as a plain Kafka consumer receives them.
func atKafka(ctx context.Context, s *scope, l *live) error {
	written, err := s.newTail(ctx, l.topic)
	if err != nil {
		return err
	}
	times := make([]time.Time, l.events)
	l.partitions = make([]int32, l.events)
	stop := s.background(ctx, func(ctx context.Context) error {
		complete := func(int) bool { return l.tally.Distinct() == l.events }
		return written.read(ctx, l.format, l.tally, complete, func(id int, r *kgo.Record) { times[id], l.partitions[id] = time.Now(), r.Partition })
	})
	l.arrivals = func(context.Context) ([]time.Time, error) {
		stop()
		return times, l.tally.All()
	}
	return nil
}
