package main

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// plainBacklog is the drain that the harder ones are compared with.
func plainBacklog(ctx context.Context, s *scope) (backlog, error) {
	return s.newBacklog(ctx, newRelay, shape{events: s.drainSize(backlogEvents)})
}

// drainSize scales a backlog, but keeps it above one batch of any contestant.
func (l *lab) drainSize(full int) int { return max(l.size(full), 10_000) }

func drainMeasure() measure {
	const bareName = "bare select and produce"
	return measure{
		name:  "drain",
		title: "Relay: draining 300,000 events",
		method: "Events of 256 bytes on 1,000 keys wait in each contestant's own table, committed 1,000 at a time and vacuumed. " +
			"The clock runs from the broker's first append to its last, so nobody's start-up counts, and the broker and Debezium's JVM have each handled a backlog before. " +
			"The Forwarder gets 8 seconds. The bare loop sends pgonce's records through franz-go and keeps no cursor.",
		targets: []report.Target{
			{Name: "Against the Forwarder", Of: eventRate.Of(ours), Over: eventRate.Of(forwarderName), AtLeast: 25},
			{Name: "Against Debezium", Of: eventRate.Of(ours), Over: eventRate.Of(debeziumName), AtLeast: 3},
			{Name: "Against the bare loop", Of: eventRate.Of(ours), Over: eventRate.Of(bareName), AtLeast: 0.6},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			plain, err := plainBacklog(ctx, s)
			if err != nil {
				return nil, err
			}
			bare := plain
			bare.carrier = bareLoop{plain.carrier.(*relayCarrier)}
			forwarded, err := s.newBacklog(ctx, newForwarder, shape{events: plain.events})
			if err != nil {
				return nil, err
			}
			forwarded.timeBox = s.window(8 * time.Second)
			streamed, err := s.newBacklog(ctx, newDebezium, shape{events: plain.events})
			return []contestant{
				{name: ours, ours: true, warmUps: 3, run: plain.drain},
				{name: bareName, run: bare.drain},
				{name: debeziumName, run: streamed.drain},
				{name: forwarderName, run: forwarded.drain},
			}, err
		},
	}
}

func obstaclesMeasure() measure {
	const plainName, hotName, oldName = "plain", "one hot key", "old transaction, 5% rollbacks"
	const waitingName = "1,000,000 scheduled events waiting"
	return measure{
		name:  "obstacles",
		title: "Relay: the same drain, made harder",
		method: "In one backlog every event has the same key. In another, a transaction that took the first position stays open throughout, " +
			"and every twentieth event is rolled back, which leaves about 15,800 gaps that cannot be closed. The last shares its outbox with events that are not yet due.",
		targets: []report.Target{
			{Name: "One hot key against plain", Of: eventRate.Of(hotName), Over: eventRate.Of(plainName), AtLeast: 0.5},
			{Name: "Old transaction and rollbacks against plain", Of: eventRate.Of(oldName), Over: eventRate.Of(plainName), AtLeast: 0.8},
			{Name: "Scheduled events against plain", Of: eventRate.Of(waitingName), Over: eventRate.Of(plainName), AtLeast: 0.9},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			plain, err := plainBacklog(ctx, s)
			if err != nil {
				return nil, err
			}
			waiting, err := plainBacklog(ctx, s)
			if err == nil {
				err = waiting.db.execAll(ctx, fmt.Sprintf(`
					INSERT INTO pgonce.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, payload)
					SELECT now() + interval '1 day' + n * interval '1 ms', n, 's', 't', 't', n, n, 'o', '' FROM generate_series(1, %d) AS n`, s.size(1_000_000)))
			}
			if err == nil {
				err = s.settle(ctx, waiting.db)
			}
			if err != nil {
				return nil, err
			}
			hot, err := s.newBacklog(ctx, newRelay, shape{events: plain.events, keys: 1})
			// An open transaction affects the whole server, so each round has its own.
			obstructed := func(ctx context.Context, s *scope) ([]reading, error) {
				b, err := s.newBacklog(ctx, newRelay, shape{events: plain.events, obstructed: true})
				if err != nil {
					return nil, err
				}
				return b.drain(ctx, s)
			}
			return []contestant{
				{name: plainName, ours: true, warmUps: 1, run: plain.drain},
				{name: hotName, ours: true, run: hot.drain},
				{name: oldName, ours: true, run: obstructed},
				{name: waitingName, ours: true, run: waiting.drain},
			}, err
		},
	}
}

func backlogMeasure() measure {
	const plainName, longName, largeName = "300,000 events", "3,000,000 events", "1,000 events of 500 kB"
	const largeBytes = 500_000
	return measure{
		name:   "backlog",
		title:  "Relay: a tenfold backlog, and large events",
		method: "Memory is the relay process's peak resident set, and its target is judged by the highest round.",
		targets: []report.Target{
			{Name: "Tenfold backlog against plain", Of: eventRate.Of(longName), Over: eventRate.Of(plainName), AtLeast: 0.8},
			{Name: "Memory with the tenfold backlog", Of: peakMemory.Of(longName), Highest: true, Below: 150},
			{Name: "Memory with 500 kB events", Of: peakMemory.Of(largeName), Highest: true, Below: 150},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			plain, err := plainBacklog(ctx, s)
			if err != nil {
				return nil, err
			}
			long, err := s.newBacklog(ctx, newRelay, shape{events: s.drainSize(10 * backlogEvents)})
			if err != nil {
				return nil, err
			}
			large, err := s.newBacklog(ctx, newRelay, shape{events: s.size(1000), bytes: largeBytes})
			drainLarge := func(ctx context.Context, s *scope) ([]reading, error) {
				readings, err := large.drain(ctx, s)
				for i, r := range readings {
					if r.metric == eventRate {
						readings[i] = reading{report.Metric{Name: "payload rate", Unit: "MB/s"}, r.value * largeBytes / 1e6}
					}
				}
				return readings, err
			}
			return []contestant{
				{name: plainName, ours: true, warmUps: 1, run: plain.drain},
				{name: longName, ours: true, run: long.drain},
				{name: largeName, ours: true, run: drainLarge},
			}, err
		},
	}
}
