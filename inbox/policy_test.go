package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

// startWithPolicy runs a consumer whose type "changed" has a policy, and whose type "plain" has none.
func (w *world) startWithPolicy(p inbox.Policy, do call) *consumer {
	w.t.Helper()
	c := w.build(inbox.Config{})
	after := func(ctx context.Context, _ handlerTx, m inbox.Message) error { return do(ctx, m) }
	handle(c.Inbox, w.mode, w.schema, changed, after)
	handle(c.Inbox, w.mode, w.schema, "plain", after)
	c.SetPolicy(changed, p)
	return c.run(c.feed)
}

func plain(key string, n int) inbox.Record { return with(record(key, n), wire.Type, "plain") }

func TestAPolicyAppliesToItsTypeAlone(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.startWithPolicy(inbox.Policy{MaxAttempts: 4, RetryDelay: time.Hour, MaxRetryDelay: 2 * time.Hour, Timeout: time.Second},
			func(ctx context.Context, m inbox.Message) error {
				deadline, _ := ctx.Deadline()
				if short := time.Until(deadline) <= time.Second; short != (m.Type == changed) {
					t.Errorf("type %s has %s", m.Type, time.Until(deadline))
				}
				if m.Type == "plain" && m.Attempt == 6 {
					return nil
				}
				return errors.New("down")
			})
		c.send(record("k", 0), plain("other", 0)).await()
		for attempts, minutes := range []float64{60, 120, 120} {
			row := fmt.Sprintf("%s WHERE key = 'k' AND attempts = %d", aside, attempts+1)
			w.awaitCount(row, 1)
			require.InEpsilon(t, minutes, column[float64](w, `SELECT extract(epoch FROM retry_at - now())::float8 / 60 FROM `+row)[0], 0.12)
			w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now()`)
		}
		w.awaitCount(parkedRows+" AND attempts = 4", 1)
		w.awaitCount(effects, 1)
	})
}

func TestTryGrowsUnderRetryAfterAndOutlivesTheInstance(t *testing.T) {
	for name, p := range map[string]inbox.Policy{"direct": {}, "limited": {Concurrency: 1}} {
		t.Run(name, func(t *testing.T) {
			w := newParallelWorld(t)
			var seen []string
			do := func(_ context.Context, m inbox.Message) error {
				switch seen = append(seen, fmt.Sprint(m.Try, "/", m.Attempt)); m.Try {
				case 2:
					return errors.New("down")
				case 4:
					return inbox.RetryAfter(time.Hour, nil)
				case 5:
					return nil
				}
				return inbox.RetryAfter(0, nil)
			}
			c := w.startWithPolicy(p, do)
			c.send(record("k", 0)).await()
			w.awaitCount(aside+" WHERE tries = 4", 1)
			require.NoError(t, c.stop())
			w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now()`)
			c = w.startWithPolicy(p, do)
			w.awaitCount(effects, 1)
			require.NoError(t, c.stop())
			require.Equal(t, []string{"1/1", "2/1", "3/2", "4/2", "5/2"}, seen)
		})
	}
}

func TestAnExpiredMessageIsParkedAndUsesUpNoRate(t *testing.T) {
	for name, perSecond := range map[string]float64{"direct": 0, "limited": 0.001} {
		t.Run(name, func(t *testing.T) {
			w := newParallelWorld(t)
			c := w.startWithPolicy(inbox.Policy{ExpireAfter: time.Hour, PerSecond: perSecond}, func(context.Context, inbox.Message) error { return nil })
			old := append(spread("old", 3), plain("plain", 0))
			for i := range old {
				old[i].Time = time.Now().Add(-2 * time.Hour)
			}
			c.send(append(old, record("fresh", 0))...).await()
			w.awaitCount(parkedRows+" AND reason LIKE '%expired after 1h0m0s%'", 3)
			w.awaitCount(effects, 2)

			w.exec(`DELETE FROM {schema}.inbox_gate`)
			w.exec(`UPDATE {schema}.inbox_aside SET parked_at = NULL, restarted_at = now() WHERE key = 'old1'`) // as an operator's retry does
			w.awaitCount(effects, 3)
		})
	}
}

func TestAMessageExpiresWhileItIsRetried(t *testing.T) {
	w := newParallelWorld(t)
	c := w.startWithPolicy(inbox.Policy{ExpireAfter: time.Hour}, func(context.Context, inbox.Message) error { return inbox.RetryAfter(time.Hour, nil) })
	c.send(record("k", 0)).await()
	w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now(), stored_at = stored_at - interval '61 minutes'`)
	w.awaitCount(parkedRows+" AND reason LIKE '%expired%'", 1)
}

// peaks notes how many calls of each group have run at once.
type peaks struct {
	mu        sync.Mutex
	now, most map[string]int
}

func (p *peaks) add(group string, n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.now[group] += n
	p.most[group] = max(p.most[group], p.now[group])
}

func TestConcurrencyHoldsAcrossInstancesForEachGroup(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.tune = func(cfg *pgxpool.Config) { cfg.MaxConns = 10 }
		p := &peaks{now: map[string]int{}, most: map[string]int{}}
		var calls atomic.Int64
		release := make(chan struct{})
		do := func(ctx context.Context, m inbox.Message) error {
			if m.Type == "plain" {
				return nil
			}
			p.add(byPrefix(m), 1)
			defer p.add(byPrefix(m), -1)
			return hanging(&calls, release)(ctx, m)
		}
		policy := inbox.Policy{Concurrency: 2, GroupBy: byPrefix}
		a, b := w.startWithPolicy(policy, do), w.startWithPolicy(policy, do)
		records := append(spread("a", 20), spread("b", 20)...)
		for i, r := range records {
			[]*consumer{a, b}[i%2].send(r).await()
		}
		awaitAtLeast(t, "calls", &calls, 4)
		// The 36 that wait hold no connection, and no key but their own.
		a.send(plain("free", 0), plain("a19", 1)).await()
		require.Equal(t, 1, w.count(effects))
		close(release)
		w.awaitCount(aside, 0)
		require.Equal(t, ids("a19", 2), w.applied("a19"))
		require.NoError(t, errors.Join(a.stop(), b.stop()))
		require.Equal(t, map[string]int{"a": 2, "b": 2}, p.most)
	}, single, singleSQL, batch)
}

func TestAHandlerThatOutlastsItsLeaseStillCountsAsRunning(t *testing.T) {
	w := newParallelWorld(t)
	var calls atomic.Int64
	release := make(chan struct{})
	c := w.startWithPolicy(inbox.Policy{Concurrency: 1}, func(context.Context, inbox.Message) error { return inbox.RetryAfter(time.Hour, nil) })
	c.send(spread("k", 2)...).await()
	w.awaitCount(aside+" WHERE tries = 1", 2)
	require.NoError(t, c.stop())
	w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now(), lease = CASE key WHEN 'k0' THEN 7 END`)
	running, err := w.db.Begin(t.Context())
	require.NoError(t, err)
	defer running.Rollback(t.Context()) //nolint:errcheck // it has ended, unless the test fails
	_, err = running.Exec(t.Context(), w.schema.SQL(`DELETE FROM {schema}.inbox_aside WHERE key = 'k0'`))
	require.NoError(t, err)

	w.startWithPolicy(inbox.Policy{Concurrency: 1}, hanging(&calls, release)).awaitReady()
	require.Never(t, func() bool { return calls.Load() > 0 }, 500*time.Millisecond, 10*time.Millisecond)
	close(release)
	require.NoError(t, running.Commit(t.Context()))
	w.awaitCount(effects, 1)
}

func TestTheRateHoldsAcrossInstances(t *testing.T) {
	w := newParallelWorld(t)
	const perSecond, n = 20, 30
	var last atomic.Pointer[time.Time]
	do := func(_ context.Context, m inbox.Message) error {
		if last.Store(new(time.Now())); m.Try == 1 {
			return errors.New("a retry counts too")
		}
		return nil
	}
	a, b := w.startEffect(inbox.Policy{PerSecond: perSecond}, do), w.startEffect(inbox.Policy{PerSecond: perSecond}, do)
	a.awaitReady()
	b.awaitReady()
	began := time.Now()
	a.send(spread("a", n/4)...)
	b.send(spread("b", n/2-n/4)...)
	w.awaitCount(effects, n/2)
	// A slow machine only makes this longer. The first two may start together.
	require.GreaterOrEqual(t, last.Load().Sub(began), (n-2)*time.Second/perSecond)
}

// A slow machine could hide a fault from the test above, but not from this one.
func TestTheRateGivesOneStartForEachInterval(t *testing.T) {
	w := newParallelWorld(t)
	policy, succeed := inbox.Policy{PerSecond: 0.001}, func(context.Context, inbox.Message) error { return nil }
	a, b := w.startEffect(policy, succeed), w.startEffect(policy, succeed)
	a.send(spread("a", 5)...).await()
	b.send(spread("b", 5)...).await()
	for started := 1; started <= 3; started++ {
		testenv.Eventually(t, "a start", func() bool { return w.count(effects) >= started })
		require.Equal(t, 10-started, w.count(aside+" WHERE lease IS NULL"))
		w.exec(`UPDATE {schema}.inbox_gate SET next_at = now()`) // The interval is over.
	}
}

func TestRowsLeaveTheirGateWhenThePolicyChanges(t *testing.T) {
	for name, next := range map[string]inbox.Policy{"gone": {}, "regrouped": {GroupBy: byPrefix, PerSecond: 1000}} {
		t.Run(name, func(t *testing.T) {
			w := newParallelWorld(t)
			succeed := func(context.Context, inbox.Message) error { return nil }
			c := w.startWithPolicy(inbox.Policy{PerSecond: 0.001}, succeed)
			c.send(interleaved(3, 3)...).await()
			w.awaitCount(effects, 1)
			require.NoError(t, c.stop())
			w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() - interval '1 minute'`)
			w.startWithPolicy(next, succeed)
			w.awaitCount(aside, 0)
			w.requireInterleaved(3, 3)
		})
	}
}

func TestAnyTypesPolicyIsSharedUnlessATypeHasItsOwn(t *testing.T) {
	w := newParallelWorld(t)
	const odd = `a"b\ é`
	c := w.build(inbox.Config{})
	handle(c.Inbox, single, w.schema, inbox.AnyType, nil)
	c.SetPolicy(inbox.AnyType, inbox.Policy{PerSecond: 0.001})
	c.SetPolicy(odd, inbox.Policy{Concurrency: 1, GroupBy: func(m inbox.Message) string {
		if m.Key == "panic" {
			panic("boom")
		}
		return "\x00\xff'" + strings.Repeat(m.Key, 10_000)
	}})
	c.run(c.feed).send(record("a", 0), plain("b", 0), with(record("c", 0), wire.Type, odd), with(record("panic", 0), wire.Type, odd)).await()
	w.awaitCount(effects, 2)
	w.awaitCount(parkedRows+" AND reason LIKE 'Policy.GroupBy: panic: boom%'", 1)
	require.Equal(t, ids("c", 1), w.applied("c"))
	require.Equal(t, 1, w.count(aside+` WHERE waits_for = 'turn:"*"'`))
}

func TestAWrongPolicyIsNamed(t *testing.T) {
	w := newParallelWorld(t)
	for want, set := range map[string]func(*inbox.Inbox){
		`type "typo" has a policy but no handler: a policy belongs to one of ["changed"]`: func(in *inbox.Inbox) { in.SetPolicy("typo", inbox.Policy{}) },
		"is set twice":               func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{}); in.SetPolicy(changed, inbox.Policy{}) },
		"is negative":                func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{Concurrency: -1}) },
		"Policy.Timeout is 5ns":      func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{Timeout: 5}) },
		"Policy.ExpireAfter is 60ns": func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{ExpireAfter: 60}) },
		"Policy.PerSecond is NaN":    func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{PerSecond: math.NaN()}) },
		"Policy.BreakAfter is 1":     func(in *inbox.Inbox) { in.SetPolicy(changed, inbox.Policy{BreakAfter: 1}) },
		"Policy.MaxRetryDelay is 1s,": func(in *inbox.Inbox) {
			in.SetPolicy(changed, inbox.Policy{RetryDelay: time.Hour, MaxRetryDelay: time.Second})
		},
		`handler of type "call" is nil`: func(in *inbox.Inbox) {
			inbox.HandleEffect[int, int](in, "call", inbox.JSON[int], nil, func(context.Context, pgx.Tx, inbox.Message, int, int) error { return nil })
		},
	} {
		c := w.build(inbox.Config{})
		handle(c.Inbox, single, w.schema, changed, nil)
		set(c.Inbox)
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		require.ErrorContains(t, c.Run(ctx, c.feed), want)
		cancel()
	}
}

func TestAnInstanceWithoutThePolicyLeavesFreshRowsAtTheirGate(t *testing.T) {
	w := newParallelWorld(t)
	c := w.startEffect(inbox.Policy{PerSecond: 0.001}, func(context.Context, inbox.Message) error { return nil })
	c.send(spread("k", 3)...).await()
	w.awaitCount(effects, 1)
	old := w.build(inbox.Config{})
	old.Ignore(inbox.AnyType)
	old.run(old.feed).awaitReady() // It has polled.
	require.Equal(t, 2, w.count(aside+" WHERE waits_for LIKE 'turn:%'"))
}

func TestContainedSlowLimitedHandlersKeepNoResultWaiting(t *testing.T) {
	w := newParallelWorld(t)
	w.tune = func(cfg *pgxpool.Config) { cfg.MaxConns = 4 }
	var calls atomic.Int64
	release := make(chan struct{})
	defer close(release)
	c := w.buildEffect(inbox.Config{Timeout: time.Hour}, inbox.Policy{}, func(context.Context, inbox.Message) error { return nil }, nil)
	handle(c.Inbox, single, w.schema, "plain", func(ctx context.Context, _ handlerTx, m inbox.Message) error { return hanging(&calls, release)(ctx, m) })
	c.SetPolicy("plain", inbox.Policy{Concurrency: 100})
	c.run(c.feed).send(plain("a", 0), plain("b", 0), plain("c", 0)).await()
	awaitAtLeast(t, "handlers", &calls, 2)
	c.send(series("k", 3)...).await()
	w.awaitCount(effects, 3)
}
