package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	idleCPU    = report.Metric{Name: "CPU", Unit: "% of a core"}
	firstEvent = report.Metric{Name: "slowest first event", Unit: "ms"}
)

func idleMeasure() measure {
	return measure{
		name:  "idle",
		title: "Relay: idle",
		method: "CPU is the relay process's, over 5 seconds with nothing to send. Then five events come singly, each after a pause " +
			"in which the relay returns to its slowest polling. Each is timed from its commit to a Kafka consumer, and the target is judged by the slowest of all rounds.",
		targets: []report.Target{
			{Name: "CPU while idle", Of: idleCPU.Of(ours), Below: 1},
			{Name: "First event out", Of: firstEvent.Of(ours), Highest: true, Below: 100},
		},
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return []contestant{{name: ours, ours: true, run: idleRelay}}, nil
		},
	}
}

func idleRelay(ctx context.Context, s *scope) ([]reading, error) {
	const probes, backOffTime = 5, 500 * time.Millisecond
	l, err := s.newLive(ctx, newRelay, atKafka, 1+probes)
	if err != nil {
		return nil, err
	}
	pid := l.carrier.(*relayCarrier).pid
	var share float64
	err = s.timed(ctx, func() error {
		if err := sleep(ctx, backOffTime); err != nil {
			return err
		}
		before, err := cpuTime(pid)
		if err != nil {
			return err
		}
		began := time.Now()
		if err := sleep(ctx, s.window(5*time.Second)); err != nil {
			return err
		}
		after, err := cpuTime(pid)
		share = (after - before).Seconds() / time.Since(began).Seconds()
		return err
	})
	if err != nil {
		return nil, err
	}
	for id := 1; id <= probes; id++ {
		if err := l.send(ctx, id); err != nil {
			return nil, err
		}
		// The random part keeps the events out of step with the polls.
		if err := sleep(ctx, backOffTime+rand.N(100*time.Millisecond)); err != nil {
			return nil, err
		}
	}
	delays, err := l.delays(ctx)
	if err != nil {
		return nil, err
	}
	return []reading{{idleCPU, 100 * share}, {firstEvent, slices.Max(delays[1:])}}, nil
}
