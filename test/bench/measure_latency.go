package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	p50 = report.Metric{Name: "latency, p50", Unit: "ms"}
	p99 = report.Metric{Name: "latency, p99", Unit: "ms"}
	// load shows a machine that could not keep to the schedule.
	load = report.Metric{Name: "load reached", Unit: "events/s"}
)

func latencyMeasure() measure {
	const whole, leg = "pgonce, to the consumer's commit", ", to Kafka"
	targets := []report.Target{
		{Name: "Commit to commit, p50", Of: p50.Of(whole), Below: 10},
		{Name: "Commit to commit, p99", Of: p99.Of(whole), Below: 50},
	}
	for _, peer := range []string{forwarderName, debeziumName} {
		targets = append(targets,
			report.Target{Name: "To Kafka, p50 against " + peer, Of: p50.Of(ours + leg), Over: p50.Of(peer + leg), Below: 1},
			report.Target{Name: "To Kafka, p99 against " + peer, Of: p99.Of(ours + leg), Over: p99.Of(peer + leg), Below: 1})
	}
	return measure{
		name:  "latency",
		title: "Latency at 1,000 events a second",
		method: "Business transactions run on a fixed schedule for 5 seconds, after a second that is not counted. " +
			"The broker is warmed by a minute of the same load. Both commits are timed by PostgreSQL, and the leg to Kafka ends when a plain consumer has the record. " +
			"Both peers poll every millisecond and send at once; pgonce runs on its defaults, but for the row with shared transactions.",
		targets: targets,
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			return []contestant{
				// The broker takes about this long to compile its code for small requests.
				{name: whole, ours: true, warmUps: 10, run: steadyLoad(newRelay, atInbox(inbox.Config{}))},
				{name: whole + ", shared", ours: true, run: steadyLoad(newRelay, atInbox(inbox.Config{SharedTransaction: 100}))},
				{name: ours + leg, ours: true, warmUps: 1, run: steadyLoad(newRelay, atKafka)},
				// A backlog does not compile the code for small batches.
				{name: debeziumName + leg, warmUps: 1, run: steadyLoad(newDebezium, atKafka)},
				{name: forwarderName + leg, run: steadyLoad(newForwarder, atKafka)},
			}, s.needWorker(ctx)
		},
	}
}

func steadyLoad(create newCarrier, observe observer) func(context.Context, *scope) ([]reading, error) {
	const interval = time.Millisecond
	return func(ctx context.Context, s *scope) ([]reading, error) {
		leadIn := int(s.window(time.Second) / interval)
		l, err := s.newLive(ctx, create, observe, leadIn+int(s.window(5*time.Second)/interval))
		if err != nil {
			return nil, err
		}
		if err := l.db.fillPool(ctx); err != nil {
			return nil, err
		}
		var delays []float64
		var offered float64
		err = s.timed(ctx, func() error {
			// A slow commit delays no later one: each starts at its own time.
			writers, writing := errgroup.WithContext(ctx)
			began := time.Now()
			for id := 1; id < l.events && sleep(writing, time.Until(began.Add(time.Duration(id)*interval))) == nil; id++ {
				writers.Go(func() error { return l.send(writing, id) })
			}
			if err := writers.Wait(); err != nil {
				return fmt.Errorf("place an order: %w", err)
			}
			offered = float64(l.events-1) / time.Since(began).Seconds()
			delays, err = l.delays(ctx)
			return err
		})
		if err != nil {
			return nil, err
		}
		delays = delays[leadIn:]
		return []reading{{p50, report.Quantile(delays, 0.5)}, {p99, report.Quantile(delays, 0.99)}, {load, offered}}, nil
	}
}

// atInbox observes events as an inbox commits them, in a database of its own.
func atInbox(config inbox.Config) observer {
	return func(ctx context.Context, s *scope, l *live) error {
		db, err := s.newDatabase(ctx, `CREATE TABLE received (id integer NOT NULL)`)
		if err != nil {
			return err
		}
		if err := db.fillPool(ctx); err != nil {
			return err
		}
		l.arrivals = func(ctx context.Context) ([]time.Time, error) {
			err := await(ctx, "the consumer to commit", l.events, func() (rows int, err error) {
				err = db.QueryRow(ctx, `SELECT count(*) FROM received`).Scan(&rows)
				return rows, err
			})
			if err != nil {
				return nil, err
			}
			return db.commitTimes(ctx, "received", l.events)
		}
		return s.startInbox(ctx, db, l.topic, config, func(in *inbox.Inbox) {
			inbox.Handle(in, eventType, inbox.JSON[order], func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o order) error {
				id, err := o.count(l.tally)
				if err == nil {
					_, err = tx.Exec(ctx, `INSERT INTO received VALUES ($1)`, id)
				}
				return err
			})
		})
	}
}
