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
	const whole, light, leg = "pgonce, to the consumer's commit", ", at 200/s", ", to Kafka"
	targets := []report.Target{
		{Name: "Commit to commit, p50", Of: p50.Of(whole), Below: 10, InTen: 9},
		{Name: "Commit to commit, p99", Of: p99.Of(whole), Below: 50},
	}
	for _, peer := range []string{forwarderName, debeziumName} {
		targets = append(targets,
			report.Target{Name: "To Kafka, p50 against " + peer, Of: p50.Of(ours + leg), Over: p50.Of(peer + leg), Below: 1},
			report.Target{Name: "To Kafka, p99 against " + peer, Of: p99.Of(ours + leg), Over: p99.Of(peer + leg), Below: 1})
	}
	return measure{
		name: "latency", rounds: 10, budget: 335 * time.Second,
		title: "Latency at 1,000 events a second",
		method: "Business transactions run on a fixed schedule: for 5 seconds from commit to commit, and for 2 in the other rows, each after a lead-in that is not counted. " +
			"The broker is warmed by 40 seconds of the same load. Both commits are timed by PostgreSQL, and the leg to Kafka ends when a plain consumer has the record. " +
			"Both peers poll every millisecond and send at once; pgonce runs on its defaults, but for the row with shared transactions.",
		targets: targets,
		prepare: func(context.Context, *scope) ([]contestant, error) {
			long := schedule{rate: 1000, leadIn: time.Second, window: 5 * time.Second}
			short := schedule{rate: 1000, leadIn: time.Second, window: 2 * time.Second}
			slow := schedule{rate: 200, leadIn: time.Second / 2, window: 2 * time.Second}
			startDebezium := func(ctx context.Context, s *scope) error { return s.needWorker(ctx) }
			// The JVMs take all these warm-ups to compile their code for small requests, which no backlog does.
			return []contestant{
				{name: whole, ours: true, warmUps: 4, run: long.run(newRelay, atInbox(inbox.Config{}))},
				{name: whole + light, ours: true, run: slow.run(newRelay, atInbox(inbox.Config{}))},
				{name: whole + ", shared", ours: true, rounds: 3, run: short.run(newRelay, atInbox(inbox.Config{SharedTransaction: 100}))},
				{name: forwarderName + leg, warmUps: 1, rounds: 8, run: short.run(newForwarder, atKafka)},
				{name: ours + leg, ours: true, warmUps: 1, rounds: 8, run: short.run(newRelay, atKafka)},
				{name: debeziumName + leg, prepare: startDebezium, warmUps: 4, rounds: 8, run: short.run(newDebezium, atKafka)},
			}, nil
		},
	}
}

// schedule is a steady load of rate events a second. Those of the lead-in are not counted.
type schedule struct {
	rate           int
	leadIn, window time.Duration
}

func (sc schedule) events(in time.Duration) int { return int(float64(sc.rate) * in.Seconds()) }

// send sends the events from first to before end. A slow one delays no later one: each starts at its own time.
func (sc schedule) send(ctx context.Context, first, end int, send func(ctx context.Context, id int) error) error {
	writers, writing := errgroup.WithContext(ctx)
	began, interval := time.Now(), time.Second/time.Duration(sc.rate)
	for id := first; id < end && sleep(writing, time.Until(began.Add(time.Duration(id-first+1)*interval))) == nil; id++ {
		writers.Go(func() error { return send(writing, id) })
	}
	if err := writers.Wait(); err != nil {
		return fmt.Errorf("send an event: %w", err)
	}
	return ctx.Err()
}

func (sc schedule) run(create newCarrier, observe observer) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		leadIn := sc.events(s.window(sc.leadIn))
		l, err := s.newLive(ctx, create, observe, leadIn+sc.events(s.window(sc.window)))
		if err != nil {
			return nil, err
		}
		if err := l.db.fillPool(ctx); err != nil {
			return nil, err
		}
		var delays []float64
		var offered float64
		err = s.timed(ctx, func() (err error) {
			began := time.Now()
			if err := sc.send(ctx, 1, l.events, l.send); err != nil {
				return err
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
		db, err := s.newDatabase(ctx, receivedTable)
		if err != nil {
			return err
		}
		if err := db.fillPool(ctx); err != nil {
			return err
		}
		return s.startInbox(ctx, db, l.topic, config, func(in *inbox.Inbox) { inbox.Handle(in, eventType, inbox.JSON[order], l.receiveIn(db)) })
	}
}

// receiveIn returns a handler whose commits in db, which has receivedTable, count as arrivals.
func (l *live) receiveIn(db *database) handler {
	l.arrivals = func(ctx context.Context) ([]time.Time, error) {
		if err := await(ctx, "the consumer to commit", l.events, db.counter(ctx, "received")); err != nil {
			return nil, err
		}
		return db.commitTimes(ctx, "received", l.events)
	}
	return func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o order) error {
		id, err := o.count(l.tally)
		if err == nil {
			_, err = tx.Exec(ctx, insertReceived, id)
		}
		return err
	}
}
