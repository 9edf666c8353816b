package main

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// drainSize scales a backlog, but keeps it above one batch of any contestant.
func (l *lab) drainSize(full int) int { return max(l.size(full), 20_000) }

func drainMeasure() measure {
	const bareName = "bare select and produce"
	return measure{
		name: "drain", rounds: 11, budget: 200 * time.Second,
		title: "Relay: draining 300,000 events",
		method: "Events of 256 bytes on 1,000 keys wait in each contestant's own table, committed 1,000 at a time and vacuumed. " +
			"The clock runs from the broker's first append to its last, so nobody's start-up counts, and the broker and Debezium's JVM have each handled backlogs before. " +
			"The Forwarder gets 3 seconds a round. The bare loop sends pgonce's records through franz-go and keeps no cursor.",
		targets: []report.Target{
			{Name: "Against the Forwarder", Of: eventRate.Of(ours), Over: eventRate.Of(forwarderName), AtLeast: 25},
			{Name: "Against Debezium", Of: eventRate.Of(ours), Over: eventRate.Of(debeziumName), AtLeast: 3},
			{Name: "Against the bare loop", Of: eventRate.Of(ours), Over: eventRate.Of(bareName), AtLeast: 0.9},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			sh := shape{events: s.drainSize(300_000)}
			plain, err := s.newBacklog(ctx, newRelay, sh)
			if err != nil {
				return nil, err
			}
			bare := plain
			bare.carrier = bareLoop{plain.carrier.(*relayCarrier)}
			return []contestant{
				{name: bareName, warmUps: 1, run: bare.drain},
				{name: ours, ours: true, warmUps: 2, run: plain.drain},
				drainer(contestant{name: debeziumName, warmUps: 2}, newDebezium, sh, nil),
				drainer(contestant{name: forwarderName, rounds: report.MinRounds}, newForwarder, sh, func(_ context.Context, s *scope, b *backlog) error {
					b.timeBox = s.window(3 * time.Second)
					return nil
				}),
			}, nil
		},
	}
}

func obstaclesMeasure() measure {
	const plainName, hotName, oldName = "plain", "one hot key", "old transaction, 5% rollbacks"
	const waitingName = "1,000,000 scheduled events waiting"
	return measure{
		name: "obstacles", rounds: 5, budget: 58 * time.Second,
		title: "Relay: a drain made harder",
		method: "Each backlog has 100,000 events. In one, every event has the same key. In another, a transaction that took the first position stays open throughout, " +
			"and every twentieth event is rolled back, which leaves about 5,300 gaps that cannot be closed. The last shares its outbox with events that are not yet due.",
		targets: []report.Target{
			{Name: "One hot key against plain", Of: eventRate.Of(hotName), Over: eventRate.Of(plainName), AtLeast: 0.5},
			{Name: "Old transaction and rollbacks against plain", Of: eventRate.Of(oldName), Over: eventRate.Of(plainName), AtLeast: 0.8},
			{Name: "Scheduled events against plain", Of: eventRate.Of(waitingName), Over: eventRate.Of(plainName), AtLeast: 0.9},
		},
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			events := s.drainSize(100_000)
			// An open transaction affects the whole server, so each round has its own.
			obstructed := func(ctx context.Context, s *scope) ([]reading, error) {
				b, err := s.newBacklog(ctx, newRelay, shape{events: events, obstructed: true})
				if err != nil {
					return nil, err
				}
				return b.drain(ctx, s)
			}
			return []contestant{
				drainer(contestant{name: hotName, ours: true}, newRelay, shape{events: events, keys: 1}, nil),
				drainer(contestant{name: waitingName, ours: true}, newRelay, shape{events: events}, scheduleMillion),
				drainer(contestant{name: plainName, ours: true, warmUps: 1}, newRelay, shape{events: events}, nil),
				{name: oldName, ours: true, run: obstructed},
			}, nil
		},
	}
}

func scheduleMillion(ctx context.Context, s *scope, b *backlog) error {
	err := b.db.execAll(ctx, fmt.Sprintf(`
		INSERT INTO pgonce.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, payload)
		SELECT now() + interval '1 day' + n * interval '1 ms', n, 's', 't', 't', n, n, 'o', '' FROM generate_series(1, %d) AS n`, s.size(1_000_000)))
	if err != nil {
		return err
	}
	return s.settle(ctx, b.db)
}

func backlogMeasure() measure {
	const plainName, longName, largeName = "60,000 events", "600,000 events", "1,000 events of 500 kB"
	const largeBytes = 500_000
	return measure{
		name: "backlog", rounds: 5, budget: 55 * time.Second,
		title:  "Relay: a tenfold backlog, and large events",
		method: "Memory is the relay process's peak resident set.",
		targets: []report.Target{
			{Name: "Tenfold backlog against plain", Of: eventRate.Of(longName), Over: eventRate.Of(plainName), AtLeast: 0.8},
			{Name: "Memory with the tenfold backlog", Of: peakMemory.Of(longName), Below: 150, InTen: report.EveryRound},
			{Name: "Memory with 500 kB events", Of: peakMemory.Of(largeName), Below: 150, InTen: report.EveryRound},
		},
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			large := drainer(contestant{name: largeName, ours: true, rounds: 2}, newRelay, shape{events: s.size(1000), bytes: largeBytes}, nil)
			drainLarge := large.run
			large.run = func(ctx context.Context, s *scope) ([]reading, error) {
				readings, err := drainLarge(ctx, s)
				for i, r := range readings {
					if r.metric == eventRate {
						readings[i] = reading{report.Metric{Name: "payload rate", Unit: "MB/s"}, r.value * largeBytes / 1e6}
					}
				}
				return readings, err
			}
			return []contestant{
				drainer(contestant{name: plainName, ours: true, warmUps: 1}, newRelay, shape{events: s.drainSize(60_000)}, nil),
				drainer(contestant{name: longName, ours: true}, newRelay, shape{events: s.drainSize(600_000)}, nil),
				large,
			}, nil
		},
	}
}
