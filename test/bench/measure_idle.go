package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	idleCPU      = report.Metric{Name: "CPU of both", Unit: "% of a core"}
	relayCPU     = report.Metric{Name: "CPU of the relay alone", Unit: "% of a core"}
	usualFirst   = report.Metric{Name: "median first event", Unit: "ms"}
	slowestFirst = report.Metric{Name: "slowest first event", Unit: "ms"}
)

func idleMeasure() measure {
	return measure{
		name: "idle", rounds: 5, budget: 40 * time.Second,
		title: "Relay: idle",
		method: "CPU is that of the relay and of all PostgreSQL's processes, over 3 seconds with nothing to send. Then five events come singly, " +
			"each after half a second or more of silence. Each is timed from its commit to a Kafka consumer, and the round counts its slowest.",
		targets: []report.Target{
			{Name: "CPU of the relay and PostgreSQL together", Of: idleCPU.Of(ours), Below: 2},
			{Name: "Slowest first event", Of: slowestFirst.Of(ours), Below: 25, InTen: report.EveryRound},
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
	var relay, postgres float64
	err = s.timed(ctx, func() (err error) {
		if err = sleep(ctx, backOffTime); err == nil {
			relay, postgres, err = s.watchCPU(ctx, pid, s.window(3*time.Second))
		}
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
	delays = delays[1:]
	return []reading{{idleCPU, relay + postgres}, {relayCPU, relay}, {usualFirst, report.Quantile(delays, 0.5)}, {slowestFirst, slices.Max(delays)}}, nil
}

// watchCPU waits for a window, and returns the percentages of a core that a process and PostgreSQL used in it.
func (l *lab) watchCPU(ctx context.Context, pid int, window time.Duration) (process, postgres float64, err error) {
	before, err := l.cpuTimes(ctx, pid)
	if err != nil {
		return 0, 0, err
	}
	began := time.Now()
	if err := sleep(ctx, window); err != nil {
		return 0, 0, err
	}
	after, err := l.cpuTimes(ctx, pid)
	percent := 100 / time.Since(began).Seconds()
	for other, used := range after {
		if other != pid {
			postgres += percent * (used - before[other]).Seconds()
		}
	}
	return percent * (after[pid] - before[pid]).Seconds(), postgres, err
}

// cpuTimes returns, by process ID, what pid and PostgreSQL's processes have used. It leaves
// out the sessions in which the benchmark itself asks.
func (l *lab) cpuTimes(ctx context.Context, pid int) (map[int]time.Duration, error) {
	rows, _ := l.admin.Query(ctx, `SELECT pid FROM pg_stat_activity WHERE datname IS DISTINCT FROM current_database()`)
	servers, err := pgx.CollectRows(rows, pgx.RowTo[int])
	if err != nil {
		return nil, err
	}
	times := map[int]time.Duration{}
	for _, server := range servers {
		// A session may have ended since it was listed.
		if used, err := cpuTime(server); err == nil {
			times[server] = used
		}
	}
	if len(times) == 0 {
		return nil, errors.New("the CPU time of PostgreSQL's processes cannot be read")
	}
	times[pid], err = cpuTime(pid)
	return times, err
}
