package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var takeover = report.Metric{Name: "takeover", Unit: "ms"}

func failoverMeasure() measure {
	const stopped, killed = "after SIGTERM", "after SIGKILL"
	return measure{
		name: "failover", rounds: 3, budget: 25 * time.Second,
		title: "Relay: failover",
		method: "Two idle relays run on one outbox. The clock runs from the signal to the active one until a Kafka consumer has " +
			"an event that was committed after that relay's exit.",
		targets: []report.Target{
			{Name: "After a clean stop", Of: takeover.Of(stopped), Below: 1000, InTen: report.EveryRound},
			{Name: "After a kill", Of: takeover.Of(killed), Below: 10_000, InTen: report.EveryRound},
		},
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return []contestant{{name: stopped, ours: true, run: failOver(syscall.SIGTERM)}, {name: killed, ours: true, run: failOver(syscall.SIGKILL)}}, nil
		},
	}
}

// doomedRelay is a relay whose end is no failure of the run.
type doomedRelay struct {
	*relayCarrier
	process *stack.Process
}

func (d *doomedRelay) start(_ context.Context, s *scope, _ goal) (stop func(), err error) {
	if d.process, err = d.startProcess(s); err != nil {
		return nil, err
	}
	s.onExit(func(context.Context) error { d.process.Kill(); return nil })
	return d.process.Kill, nil
}

// startStandby returns when a second relay waits for the lease.
func (s *scope) startStandby(ctx context.Context, at site) error {
	standby := doomedRelay{relayCarrier: &relayCarrier{site: at}}
	if _, err := standby.start(ctx, s, lowLatency); err != nil {
		return err
	}
	return await(ctx, "the standby", 1, func() (int, error) { return standby.process.Output().Count("standing by"), nil })
}

func failOver(signal syscall.Signal) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		var active doomedRelay
		l, err := s.newLive(ctx, func(_ context.Context, _ *scope, at site) (_ carrier, err error) {
			active.relayCarrier, err = relayAt(at)
			return &active, err
		}, atKafka, 2)
		if err != nil {
			return nil, err
		}
		// The pause keeps the signal out of step with the relays' timers.
		if err := errors.Join(s.startStandby(ctx, l.site), sleep(ctx, rand.N(time.Second))); err != nil {
			return nil, err
		}

		signalled := time.Now()
		if err := active.process.Signal(signal); err != nil {
			return nil, err
		}
		if err := active.process.Wait(ctx); err != nil && signal == syscall.SIGTERM {
			return nil, err
		}
		if err := errors.Join(l.send(ctx, 1), l.await(ctx, 2)); err != nil {
			return nil, err
		}
		arrived, err := l.arrivals(ctx)
		if err != nil {
			return nil, err
		}
		return []reading{{takeover, arrived[1].Sub(signalled).Seconds() * 1000}}, nil
	}
}
