package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const smallPool = 8

var (
	mostInFlight = report.Metric{Name: "most calls in flight", Unit: "calls"}
	meanInFlight = report.Metric{Name: "mean calls in flight", Unit: "calls"}
	slowestOther = report.Metric{Name: "the healthy tenant's slowest message", Unit: "ms"}
)

func effectMeasures() []measure { return []measure{callsMeasure(), deadTenantMeasure()} }

// newSmallWard is a ward whose consumer has few connections. The benchmark's own statements use other ones.
func (s *scope) newSmallWard(ctx context.Context) (w *ward, small *database, err error) {
	if w, err = s.newWard(ctx, 1); err != nil {
		return nil, nil, err
	}
	config := w.db.Config()
	config.MaxConns = smallPool
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	s.onExit(func(context.Context) error {
		pool.Close()
		return nil
	})
	return w, &database{Pool: pool}, nil
}

func recordReceipt(ctx context.Context, tx pgx.Tx, _ inbox.Message, o order, _ struct{}) error {
	id, err := strconv.Atoi(o.ID)
	if err == nil {
		_, err = tx.Exec(ctx, insertReceived, id)
	}
	return err
}

func callsMeasure() measure {
	const asEffect, inHandler = "an effect", "a handler that calls"
	return measure{
		name: "effects-calls", rounds: 5, budget: 50 * time.Second,
		title: "Effects: slow calls on a pool of 8",
		method: "Each message has a key of its own, a call that takes 200 ms, and one INSERT. The effect gets 5,000 messages and the handler 60. " +
			"The clock runs from the first call to the last commit.",
		targets: []report.Target{
			{Name: "Most calls in flight", Of: mostInFlight.Of(asEffect), AtLeast: 500, InTen: report.EveryRound},
			{Name: "Mean calls in flight", Of: meanInFlight.Of(asEffect), AtLeast: 500},
		},
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return []contestant{{name: asEffect, ours: true, run: slowCalls(5000, true)}, {name: inHandler, run: slowCalls(60, false)}}, nil
		},
	}
}

func slowCalls(count int, asEffect bool) round {
	const callTime = 200 * time.Millisecond
	return func(ctx context.Context, s *scope) ([]reading, error) {
		count := s.size(count)
		w, small, err := s.newSmallWard(ctx)
		if err != nil {
			return nil, err
		}
		if err := w.produce(ctx, s, count, strconv.Itoa); err != nil {
			return nil, err
		}
		var mu sync.Mutex
		var inFlight, most int
		note := func(n int) {
			mu.Lock()
			defer mu.Unlock()
			inFlight += n
			most = max(most, inFlight)
		}
		call := func(ctx context.Context, _ inbox.Message, _ order) (struct{}, error) {
			w.began()
			note(1)
			defer note(-1)
			return struct{}{}, sleep(ctx, callTime)
		}
		var ended time.Time
		err = s.timed(ctx, func() error {
			err := s.startInbox(ctx, small, w.topic, inbox.Config{}, func(in *inbox.Inbox) {
				if asEffect {
					inbox.HandleEffect(in, eventType, inbox.JSON[order], call, recordReceipt)
					return
				}
				inbox.Handle(in, eventType, inbox.JSON[order], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o order) error {
					result, err := call(ctx, m, o)
					return errors.Join(err, recordReceipt(ctx, tx, m, o, result))
				})
			})
			if err == nil {
				err = await(ctx, "results", count, w.db.counter(ctx, "received"))
			}
			if err == nil {
				ended, err = w.lastCommit(ctx, "received")
			}
			return err
		})
		mu.Lock()
		defer mu.Unlock()
		rate := float64(count) / ended.Sub(w.began()).Seconds()
		return []reading{{mostInFlight, float64(most)}, {meanInFlight, rate * callTime.Seconds()}, {eventRate, rate}}, err
	}
}

func deadTenantMeasure() measure {
	hanging, refusing := tenfold(100_000, "calls that hang"), tenfold(100_000, "calls that fail at once")[1:]
	return measure{
		name: "effects-dead", rounds: 5, budget: 70 * time.Second,
		title: "Effects: a healthy tenant beside a dead one",
		method: "The dead tenant's messages have each a key of their own, and are all stored first. There is no limit and no breaker. The healthy tenant then sends " +
			"20 messages, 50 ms apart, on the same partition. Each is timed from its sending to its result's commit.",
		targets: limitsOn(slices.Concat(hanging, refusing), slowestOther, 1000),
		prepare: func(context.Context, *scope) (contestants []contestant, _ error) {
			for _, t := range hanging {
				contestants = append(contestants, besideDeadTenant(t, func(ctx context.Context) error { return sleep(ctx, time.Hour) }))
			}
			return append(contestants, besideDeadTenant(refusing[0], func(context.Context) error { return errors.New("connection refused") })), nil
		},
	}
}

func besideDeadTenant(t trouble, dead func(context.Context) error) contestant {
	const healthyMessages = 20
	var w *ward
	var small *database
	// The tenant is told by the key, so that the records are the other measures'.
	consume := func(ctx context.Context, s *scope, topic string, callDead func() error) error {
		return s.startInbox(ctx, small, topic, inbox.Config{Logger: slog.New(slog.DiscardHandler)}, func(in *inbox.Inbox) {
			inbox.HandleEffect(in, eventType, inbox.JSON[order], func(_ context.Context, m inbox.Message, _ order) (struct{}, error) {
				if strings.HasPrefix(m.Key, badKey) {
					return struct{}{}, inbox.RetryAfter(time.Second, callDead())
				}
				return struct{}{}, nil
			}, recordReceipt)
			in.SetPolicy(eventType, inbox.Policy{GroupBy: func(m inbox.Message) string { return fmt.Sprint(strings.HasPrefix(m.Key, badKey)) }})
		})
	}
	prepare := func(ctx context.Context, s *scope) (err error) {
		if w, small, err = s.newSmallWard(ctx); err != nil {
			return err
		}
		return s.within(ctx, func(ctx context.Context, s *scope) error {
			// A very low rate keeps the calls waiting while the messages are stored.
			err := errors.Join(w.produce(ctx, s, s.size(t.size), ownBadKey), s.startInbox(ctx, small, w.topic, inbox.Config{Logger: slog.New(slog.DiscardHandler)}, func(in *inbox.Inbox) {
				inbox.HandleEffect(in, eventType, inbox.Raw, func(context.Context, inbox.Message, []byte) (bool, error) { return false, inbox.RetryAfter(0, nil) }, nil)
				in.SetPolicy(eventType, inbox.Policy{PerSecond: 0.01, GroupBy: func(inbox.Message) string { return "true" }})
			}))
			if err != nil {
				return err
			}
			return await(ctx, "stored messages", s.size(t.size), w.db.counter(ctx, "pgonce.inbox_aside"))
		})
	}
	run := func(ctx context.Context, s *scope) ([]reading, error) {
		// Ending the calls that hang spares each round the shutdown's wait for them.
		ending, end := context.WithCancel(ctx)
		defer end()
		topic, err := s.newTopicOf(ctx, 1, nil)
		if err != nil {
			return nil, err
		}
		p, err := s.newProducer()
		if err != nil {
			return nil, err
		}
		if err := errors.Join(w.db.execAll(ctx, "TRUNCATE received"), consume(ctx, s, topic, func() error { return dead(ending) })); err != nil {
			return nil, err
		}
		// Message 0 only shows that the consumer has joined its group.
		sent := make([]time.Time, 1+healthyMessages)
		err = s.timed(ctx, func() error {
			for id := range sent {
				sent[id] = time.Now()
				p.send(ctx, s.newEvent(topic, strconv.Itoa(id), newULID(), id))
				if err := errors.Join(p.flush(ctx), sleep(ctx, 50*time.Millisecond)); err != nil {
					return err
				}
				if id == 0 || id == healthyMessages {
					if err := await(ctx, "results", id+1, w.db.counter(ctx, "received")); err != nil {
						return err
					}
				}
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		committed, err := w.db.commitTimes(ctx, "received", len(sent))
		var slowest time.Duration
		for id := 1; id < len(committed); id++ {
			slowest = max(slowest, committed[id].Sub(sent[id]))
		}
		return []reading{{slowestOther, milliseconds(slowest)}}, err
	}
	return contestant{name: t.name, ours: true, prepare: prepare, run: run}
}
