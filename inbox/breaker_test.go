package inbox_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const openBreakers = "{schema}.inbox_gate WHERE open_since IS NOT NULL"

func TestABreakerSpendsNoAttemptsOnAnOutage(t *testing.T) {
	for name, start := range map[string]func(*world, inbox.Policy, call) *consumer{"effect": (*world).startEffect, "handler": (*world).startWithPolicy} {
		t.Run(name, func(t *testing.T) {
			w := newParallelWorld(t)
			var up atomic.Bool
			var failed atomic.Int64
			do := func(_ context.Context, m inbox.Message) error {
				if m.Key[0] == 'd' && !up.Load() {
					failed.Add(1)
					return errors.New("503")
				}
				return nil
			}
			// No message may have its second attempt before the breaker opens.
			policy := inbox.Policy{BreakAfter: 5, GroupBy: byPrefix, RetryDelay: time.Hour, MaxAttempts: 100}
			a, b := start(w, policy, do), start(w, policy, do)
			began := time.Now()
			a.send(spread("d", 20)...)
			b.send(spread("dd", 20)...)
			w.awaitCount(aside, 40)
			w.awaitCount(openBreakers, 1)
			a.send(series("healthy", 3)...)
			w.awaitCount(effects, 3)

			// Only probes go out, each two seconds after the last or after the opening. A stall only makes them fewer.
			w.awaitCount(aside+" WHERE lease IS NOT NULL", 0)
			before := failed.Load()
			awaitAtLeast(t, "failures", &failed, before+2)
			probes := failed.Load() - before
			require.LessOrEqual(t, probes, int64(time.Since(began)/(2*time.Second)))
			require.Equal(t, []int{5}, column[int](w, `SELECT sum(attempts) FROM `+aside))

			up.Store(true)
			w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() WHERE attempts > 0`)
			w.awaitCount(aside, 0)
			w.awaitCount(openBreakers, 0)
			testenv.Eventually(t, "both lines", func() bool {
				logs := a.logs.String() + b.logs.String()
				return strings.Count(logs, "breaker opened") == 1 && strings.Count(logs, "breaker closed") == 1
			})
		})
	}
}

func TestPoisonDoesNotOpenABreaker(t *testing.T) {
	w := newParallelWorld(t)
	c := w.startEffect(inbox.Policy{BreakAfter: 3, MaxAttempts: 4}, func(_ context.Context, m inbox.Message) error {
		switch m.Key[0] {
		case 'p':
			return errors.New("poison")
		case 'x':
			return inbox.Permanent(errors.New("refused"))
		case 'l':
			if m.Try < 3 {
				return inbox.RetryAfter(0, nil)
			}
		}
		return nil
	})
	// One key counts once, and errors that say what they mean do not count.
	c.send(append(append(spread("x", 5), series("p", 2)...), record("pp", 0))...)
	w.awaitCount(parkedRows, 7)
	w.discard("p-0")
	w.awaitCount(parkedRows, 7)
	c.send(spread("l", 5)...)
	w.awaitCount(effects, 5)

	// Four have failed in all, but with a success between them, and then they are only retried.
	w.exec(`UPDATE {schema}.inbox_aside SET parked_at = NULL, attempts = 1, retry_at = now() WHERE key LIKE 'p%'`)
	c.send(spread("pq", 2)...)
	w.awaitCount(parkedRows, 9)
	require.NotContains(t, c.logs.String(), "breaker opened")
}

func TestABreakerProbesWithTheMessageThatHasFailedLeast(t *testing.T) {
	w := newParallelWorld(t)
	var poisoned atomic.Int64
	// All are called before the first fails. Behind an open breaker, they would be called one at each probe.
	release := make(chan struct{})
	c := w.startEffect(inbox.Policy{BreakAfter: 2, MaxAttempts: 3}, func(ctx context.Context, m inbox.Message) error {
		if m.Key[0] == 'p' {
			return errors.Join(hanging(&poisoned, release)(ctx, m), errors.New("poison"))
		}
		return nil
	})
	c.send(spread("p", 60)...)
	awaitAtLeast(t, "calls", &poisoned, 60)
	close(release)
	w.awaitCount(openBreakers, 1)
	testenv.Eventually(t, "all but a probe to be due", func() bool { return w.count(aside+" WHERE retry_at <= now()") >= 59 })
	// Behind sixty probes, it would wait for two minutes.
	c.send(record("good", 0))
	w.awaitCount(effects, 1)
}

func TestNewGroupsEmptyTheGateOfAnOpenBreaker(t *testing.T) {
	w := newParallelWorld(t)
	c := w.startEffect(inbox.Policy{BreakAfter: 2}, func(context.Context, inbox.Message) error { return errors.New("503") })
	c.send(spread("k", 60)...).await()
	w.awaitCount(openBreakers, 1)
	require.NoError(t, c.stop())
	w.startEffect(inbox.Policy{BreakAfter: 2, GroupBy: byPrefix}, func(context.Context, inbox.Message) error { return nil })
	w.awaitCount(effects, 60) // One at each probe would take two minutes.
}
