package main

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/oklog/ulid/v2"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const (
	writers = 8

	bareTable = `CREATE TABLE bare (
		position bigserial PRIMARY KEY, id text, source text, topic text, type text, key text, biz_id text, payload bytea)`
)

var commitRate = report.Metric{Name: "rate", Unit: "transactions/s"}

func enqueueMeasure() measure {
	const batchName, watermillName, bareName = "pgonce, in the caller's batch", "watermill-sql", "bare INSERT"
	return measure{
		name: "enqueue", rounds: 8, budget: 35 * time.Second,
		title: "A business transaction with an enqueue",
		method: "For a second, 8 clients each begin, insert an order, write its event and commit. pgonce's table has all its indexes. " +
			"The bare INSERT writes the same values to a table with only a serial primary key. watermill-sql publishes without the Forwarder's envelope.",
		targets: []report.Target{
			{Name: "Against watermill-sql", Of: commitRate.Of(ours), Over: commitRate.Of(watermillName), AtLeast: 1},
			{Name: "Against the bare INSERT", Of: commitRate.Of(ours), Over: commitRate.Of(bareName), AtLeast: 0.9},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			at, err := s.newSite(ctx, ordersTable, bareTable)
			if err != nil {
				return nil, err
			}
			if _, err := newForwarder(ctx, s, at); err != nil {
				return nil, err
			}
			c, err := relayAt(at)
			if err != nil {
				return nil, err
			}
			with := func(enqueue enqueuer) func(context.Context, int) error {
				return func(ctx context.Context, id int) error { return at.db.placeOrder(ctx, id, enqueue) }
			}
			return []contestant{
				{name: watermillName, warmUps: 1, run: at.commitLoad(watermillSchema.MessagesTable(forwarderTopic), with(forwarderCarrier{at}.publish))},
				{name: ours, ours: true, warmUps: 1, run: at.commitLoad("pgonce.outbox", with(c.enqueue))},
				{name: bareName, warmUps: 1, run: at.commitLoad("bare", with(c.insertBare))},
				{name: batchName, ours: true, rounds: 3, run: at.commitLoad("pgonce.outbox", c.placeOrderInBatch)},
			}, at.db.fillPool(ctx)
		},
	}
}

func (c *relayCarrier) placeOrderInBatch(ctx context.Context, id int) error {
	return pgx.BeginFunc(ctx, c.db, func(tx pgx.Tx) error {
		var batch pgx.Batch
		batch.Queue(insertOrder, id, keyOf(id))
		if _, err := c.box.EnqueueInBatch(ctx, &batch, c.event(id)); err != nil {
			return err
		}
		return tx.SendBatch(ctx, &batch).Close()
	})
}

func (c *relayCarrier) insertBare(ctx context.Context, tx pgx.Tx, id int) error {
	e := c.event(id)
	_, err := tx.Exec(ctx, `INSERT INTO bare (id, source, topic, type, key, biz_id, payload) VALUES ($1, $2, $3, $4, $5, $6, $7)`,
		ulid.Make().String(), source, e.Topic, e.Type, e.Key, e.BizID, e.Payload)
	return err
}

func (c forwarderCarrier) publish(_ context.Context, tx pgx.Tx, id int) error {
	publisher, err := watermillPublisher(tx)
	if err != nil {
		return err
	}
	return publisher.Publish(forwarderTopic, c.message(id))
}

// commitLoad runs transact from every writer at once, and then finds each event in table.
func (at site) commitLoad(table string, transact func(ctx context.Context, id int) error) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		if err := at.db.execAll(ctx, "TRUNCATE orders, "+table); err != nil {
			return nil, err
		}
		var started atomic.Int64
		var took time.Duration
		err := s.timed(ctx, func() error {
			group, ctx := errgroup.WithContext(ctx)
			began, window := time.Now(), s.window(time.Second)
			for range writers {
				group.Go(func() (err error) {
					for err == nil && time.Since(began) < window {
						err = transact(ctx, int(started.Add(1)-1))
					}
					return err
				})
			}
			err := group.Wait()
			took = time.Since(began)
			return err
		})
		if err != nil {
			return nil, err
		}
		tally := event.NewTally(int(started.Load()))
		var payload []byte
		rows, _ := at.db.Query(ctx, "SELECT payload FROM "+table)
		_, err = pgx.ForEachRow(rows, []any{&payload}, func() error {
			id, err := at.format.ID(payload)
			if err == nil {
				_, err = tally.Add(id)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		return []reading{{commitRate, float64(tally.Distinct()) / took.Seconds()}}, tally.All()
	}
}
