package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

type call = func(context.Context, inbox.Message) error

// buildEffect makes a consumer whose type "changed" is an effect. Its commit writes to
// the table effects, and then runs after, which may be nil.
func (w *world) buildEffect(cfg inbox.Config, p inbox.Policy, do, after call) *consumer {
	w.t.Helper()
	c := w.build(cfg)
	w.addEffect(c, changed, p, do, after)
	return c
}

func (w *world) addEffect(c *consumer, typ string, p inbox.Policy, do, after call) {
	inbox.HandleEffect(c.Inbox, typ, inbox.JSON[int],
		func(ctx context.Context, m inbox.Message, _ int) (string, error) { return m.BizID, do(ctx, m) },
		func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ int, result string) error {
			_, err := tx.Exec(ctx, w.schema.SQL(`INSERT INTO {schema}.effects (key, biz_id) VALUES ($1, $2)`), []byte(m.Key), []byte(result))
			if err != nil || after == nil {
				return err
			}
			return after(ctx, m)
		})
	c.SetPolicy(typ, p)
}

func (w *world) startEffect(p inbox.Policy, do call) *consumer {
	w.t.Helper()
	c := w.buildEffect(inbox.Config{}, p, do, nil)
	return c.run(c.feed)
}

func newParallelWorld(t *testing.T) *world {
	t.Parallel()
	return newWorld(t, single)
}

func awaitAtLeast(t *testing.T, what string, n *atomic.Int64, want int64) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(want, " ", what), func() bool { return n.Load() >= want })
}

// hanging counts its calls, and returns once release is closed.
func hanging(calls *atomic.Int64, release <-chan struct{}) call {
	return func(ctx context.Context, _ inbox.Message) error {
		calls.Add(1)
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// byPrefix groups messages by their key's first letter.
func byPrefix(m inbox.Message) string { return m.Key[:1] }

// spread is one record for each of n keys that begin with prefix.
func spread(prefix string, n int) (records []inbox.Record) {
	for i := range n {
		records = append(records, record(prefix+strconv.Itoa(i), 0))
	}
	return records
}

// large is spread, with messages that take 32 slots each.
func large(prefix string, n int) []inbox.Record {
	records, payload := spread(prefix, n), []byte("0"+strings.Repeat(" ", 1_020_000))
	for i := range records {
		records[i].Payload = payload
	}
	return records
}

func TestEffectsHoldNoConnection(t *testing.T) {
	w := newParallelWorld(t)
	w.tune = func(cfg *pgxpool.Config) { cfg.MaxConns = 2 }
	var calls atomic.Int64
	release := make(chan struct{})
	c := w.buildEffect(inbox.Config{}, inbox.Policy{}, hanging(&calls, release), nil)
	handle(c.Inbox, single, w.schema, "plain", nil)
	c.run(c.feed).send(spread("k", 100)...).await()
	awaitAtLeast(t, "calls at once", &calls, 100)

	c.send(with(record("other", 0), wire.Type, "plain"), with(record("k0", 1), wire.Type, "plain")).await()
	require.Equal(t, 1, w.count(effects), "only the other key's plain message may have run")
	close(release)
	w.awaitCount(aside, 0)
	require.Equal(t, 102, w.count(effects))
	require.Equal(t, ids("k0", 2), w.applied("k0"))
	require.EqualValues(t, 100, calls.Load())
}

func TestOrderedAndOnceForEffectsOnTwoInstances(t *testing.T) {
	w := newParallelWorld(t)
	var mu sync.Mutex
	running, called, keys := map[string]bool{}, map[string][]string{}, map[string]string{}
	do := func(_ context.Context, m inbox.Message) error {
		mu.Lock()
		if running[m.Key] {
			t.Errorf("two calls of key %s overlap", m.Key)
		}
		if key := m.IdempotencyKey("call"); m.Try > 1 && keys[m.BizID] != key {
			t.Errorf("the idempotency key of %s has changed", m.BizID)
		}
		running[m.Key], keys[m.BizID] = true, m.IdempotencyKey("call")
		mu.Unlock()
		// Its predecessor's result has committed, and its own has not.
		var done int
		err := w.db.QueryRow(t.Context(), w.schema.SQL(`SELECT count(*) FROM {schema}.effects WHERE key = $1`), []byte(m.Key)).Scan(&done)
		if err != nil || strconv.Itoa(done) != string(m.Payload) {
			t.Errorf("%s is called after %d results: %v", m.BizID, done, err)
		}
		mu.Lock()
		defer mu.Unlock()
		if running[m.Key] = false; done%4 == 1 && m.Try == 1 {
			return errors.New("try again")
		}
		called[m.Key] = append(called[m.Key], m.BizID)
		return nil
	}
	a, b := w.startEffect(inbox.Policy{}, do), w.startEffect(inbox.Policy{}, do)
	// One at a time, so that many are stored just as the row before them goes.
	for _, r := range interleaved(4, 15) {
		first, second := a.send(r), b.send(r)
		first.await()
		second.await()
	}
	w.awaitCount(aside, 0)
	w.requireInterleaved(4, 15)
	require.NoError(t, errors.Join(a.stop(), b.stop()))
	for key, got := range called {
		require.Equal(t, ids(key, 15), got)
	}
}

func TestOnceForAnEffectThatOutlivesItsLease(t *testing.T) {
	w := newParallelWorld(t)
	var slowCalls, otherCalls atomic.Int64
	releaseSlow, releaseOther := make(chan struct{}), make(chan struct{})
	slow := w.startEffect(inbox.Policy{}, hanging(&slowCalls, releaseSlow))
	slow.send(record("k", 0)).await()
	awaitAtLeast(t, "calls", &slowCalls, 1)
	w.exec(`UPDATE {schema}.inbox_aside SET lease = lease + 1`) // as if another instance had taken it over
	close(releaseSlow)
	testenv.Eventually(t, "the warning", func() bool { return strings.Contains(slow.logs.String(), "the result is not committed") })
	require.Zero(t, w.count(effects))
	require.NoError(t, slow.stop())

	// That instance has died, too. Its lease ends, and the call is made again.
	w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now()`)
	close(releaseOther)
	w.startEffect(inbox.Policy{Concurrency: 1}, func(ctx context.Context, m inbox.Message) error {
		if m.Try != 2 || m.Attempt != 1 {
			t.Errorf("try %d and attempt %d after a lease has ended", m.Try, m.Attempt)
		}
		return hanging(&otherCalls, releaseOther)(ctx, m)
	})
	w.awaitCount(aside, 0)
	require.Equal(t, ids("k", 1), w.applied("k"))
}

func TestAResultThatWaitsKeepsItsLease(t *testing.T) {
	w := newParallelWorld(t)
	var calls atomic.Int64
	var blocked atomic.Bool
	blocked.Store(true)
	c := w.buildEffect(inbox.Config{}, inbox.Policy{Timeout: time.Second},
		func(_ context.Context, m inbox.Message) error {
			// A commit that stalls past the timeout costs an attempt, which rightly makes the call again.
			if m.Attempt == 1 {
				calls.Add(1)
			}
			return nil
		},
		func(context.Context, inbox.Message) error {
			if blocked.Load() {
				return &pgconn.PgError{Code: "40001"}
			}
			return nil
		})
	c.run(c.feed).send(record("k", 0)).await()
	w.awaitCount(aside+" WHERE lease IS NOT NULL", 1)
	first := column[time.Time](w, `SELECT retry_at FROM `+aside)[0]
	testenv.Eventually(t, "a renewal", func() bool { return column[time.Time](w, `SELECT retry_at FROM `+aside)[0].After(first) })
	blocked.Store(false)
	w.awaitCount(effects, 1)
	require.EqualValues(t, 1, calls.Load(), "a conflict must not repeat the call")
}

func TestAnEffectFailsAsAHandlerDoes(t *testing.T) {
	w := newParallelWorld(t)
	var broken atomic.Bool
	broken.Store(true)
	stuck := make(chan struct{})
	defer close(stuck)
	do := func(ctx context.Context, m inbox.Message) error {
		switch {
		case !broken.Load():
		case m.Key == "permanent":
			return inbox.Permanent(errors.New("refused"))
		case m.Key == "panic":
			panic("boom")
		case m.Key == "slow":
			<-ctx.Done()
			return ctx.Err()
		case m.Key == "deaf":
			<-stuck
		}
		return nil
	}
	after := func(context.Context, inbox.Message) error {
		if broken.Load() {
			return errors.New("cannot commit")
		}
		return nil
	}
	c := w.buildEffect(inbox.Config{}, inbox.Policy{MaxAttempts: 2}, do, after)
	// Only those that are to time out have a short timeout, or a stall would change the others' reasons.
	w.addEffect(c, "hurried", inbox.Policy{MaxAttempts: 2, Timeout: time.Second}, do, after)
	slow, deaf := with(record("slow", 0), wire.Type, "hurried"), with(record("deaf", 0), wire.Type, "hurried")
	garbled := record("garbled", 0)
	garbled.Payload = []byte("{")
	c.run(c.feed).send(garbled, record("permanent", 0), record("permanent", 1), record("panic", 0), slow, deaf, record("commit", 0)).await()
	w.awaitCount(parkedRows, 6)
	for key, want := range map[string]string{
		"garbled": "1 decode the payload", "permanent": "1 refused", "panic": "2 panic: boom", "commit": "2 cannot commit",
		"slow": "2 the handler ran past Policy.Timeout (1s): context deadline", "deaf": "2 the handler ran past Policy.Timeout (1s): it ignored",
	} {
		require.Contains(t, column[string](w, `SELECT attempts || ' ' || reason FROM `+parkedRows+` AND key = $1`, key)[0], want)
	}
	require.Zero(t, w.count(effects))

	broken.Store(false)
	w.discard("garbled-0")
	w.retry(false)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("permanent", 2), w.applied("permanent"))
	require.Equal(t, 6, w.count(effects))
}

func TestContainedAHangingGroupLeavesRoomForOthers(t *testing.T) {
	w := newParallelWorld(t)
	var hung atomic.Int64
	hang := hanging(&hung, nil)
	ctx, giveUp := context.WithCancel(t.Context())
	c := w.startEffect(inbox.Policy{GroupBy: byPrefix, Timeout: time.Hour}, func(_ context.Context, m inbox.Message) error {
		if m.Key[0] == 'd' {
			return inbox.Permanent(hang(ctx, m))
		}
		return nil
	})
	defer giveUp()
	c.send(large("d", 70)...).await() // more than an instance has slots for
	awaitAtLeast(t, "hanging calls", &hung, 24)
	c.send(series("healthy", 3)...).await()
	w.awaitCount(effects, 3)
	require.EqualValues(t, 24, hung.Load(), "768 slots")
}

func TestAShutdownHandsEffectsOver(t *testing.T) {
	w := newParallelWorld(t)
	var calls atomic.Int64
	release := make(chan struct{})
	quick, endless := hanging(&calls, release), hanging(&calls, nil)
	c := w.startEffect(inbox.Policy{Timeout: time.Hour}, func(ctx context.Context, m inbox.Message) error {
		if m.Key == "quick" {
			return quick(ctx, m)
		}
		return endless(ctx, m)
	})
	c.send(record("quick", 0), record("quick", 1), record("endless", 0)).await()
	awaitAtLeast(t, "calls", &calls, 2)
	context.AfterFunc(c.ctx, func() { close(release) })
	require.NoError(t, c.stop())
	require.Equal(t, ids("quick", 1), w.applied("quick"), "a call that ends during the drain commits")
	require.Equal(t, 2, w.count(aside+" WHERE attempts = 0 AND retry_at <= now()"))

	w.startEffect(inbox.Policy{}, func(context.Context, inbox.Message) error { return nil })
	w.awaitCount(effects, 3)
}

func TestAPauseStopsEffectsThatAreAtTheirGate(t *testing.T) {
	for name, typ := range map[string]string{"consumer": "", "type": changed} {
		t.Run(name, func(t *testing.T) {
			w := newParallelWorld(t)
			var calls atomic.Int64
			release := make(chan struct{})
			c := w.startEffect(inbox.Policy{Concurrency: 1}, hanging(&calls, release))
			c.send(spread("k", 5)...).await()
			awaitAtLeast(t, "calls", &calls, 1)
			w.exec(`INSERT INTO {schema}.inbox_pause (consumer, type) VALUES ('stock', $1)`, typ)
			testenv.Eventually(t, "the pause", func() bool { return strings.Contains(c.logs.String(), "paused by an operator") })
			close(release)
			w.awaitCount(effects, 1)
			if typ != "" {
				w.awaitCount(aside+" WHERE waits_for LIKE 'pause:%'", 4)
			}
			require.Never(t, func() bool { return calls.Load() > 1 }, 300*time.Millisecond, 10*time.Millisecond)
			w.exec(`DELETE FROM {schema}.inbox_pause`)
			w.awaitCount(effects, 5)
		})
	}
}

func TestAnEffectThatGetsItsIdentityLateIsNotCalledAsADuplicate(t *testing.T) {
	w := newParallelWorld(t)
	var calls atomic.Int64
	count := func(context.Context, inbox.Message) error { calls.Add(1); return nil }
	bare := func(key, origin string) inbox.Record {
		return inbox.Record{Topic: "orders", Key: key, Payload: []byte("0"), Origin: origin}
	}
	c := w.startEffect(inbox.Policy{}, count)
	c.send(record("seen", 0)).await()
	w.awaitCount(effects, 1)
	c.send(bare("seen", "1"), bare("new", "2")).await()
	require.NoError(t, c.stop())

	require.Equal(t, 2, w.retry(false))
	c = w.buildEffect(inbox.Config{Identify: func(r inbox.Record) (inbox.Identity, error) {
		return inbox.Identity{Source: "shop", Type: changed, BizID: r.Key + "-0"}, nil
	}}, inbox.Policy{}, count, nil)
	c.run(c.feed)
	w.awaitCount(aside, 0)
	require.Equal(t, []string{"seen-0", "new-0"}, column[string](w, `SELECT encode(biz_id, 'escape') FROM `+effects+` ORDER BY n`))
	require.EqualValues(t, 2, calls.Load())
}

func TestOrderedWhenOlderRowsAppearAheadOfOneAtItsGate(t *testing.T) {
	w := newParallelWorld(t)
	c := w.startEffect(inbox.Policy{}, func(context.Context, inbox.Message) error { return inbox.Permanent(errors.New("down")) })
	c.send(series("k", 2)...).await()
	w.awaitCount(parkedRows, 1)
	require.NoError(t, c.stop())
	w.exec(`UPDATE {schema}.inbox_aside SET waits_for = own_gate`)

	w.startEffect(inbox.Policy{}, func(context.Context, inbox.Message) error { return nil })
	w.awaitCount(aside+" WHERE waits_for = 'key'", 1)
	w.retry(false)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("k", 2), w.applied("k"))
}

// lockGates keeps all instances from leasing rows, until unlock is called.
func (w *world) lockGates() (unlock func()) {
	w.t.Helper()
	ctx := context.Background()
	tx, err := w.db.Begin(ctx)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = tx.Rollback(ctx) })
	_, err = tx.Exec(ctx, w.schema.SQL(`SELECT pg_advisory_xact_lock(hashtextextended('pgonce gates {schema} stock', 0))`))
	require.NoError(w.t, err)
	return func() { require.NoError(w.t, tx.Rollback(ctx)) }
}

func TestALeaseThatComesLateCostsNoAttempt(t *testing.T) {
	w := newParallelWorld(t)
	unlock := w.lockGates()
	c := w.startEffect(inbox.Policy{Timeout: 2 * time.Second, MaxAttempts: 1}, func(ctx context.Context, _ inbox.Message) error { return ctx.Err() })
	c.send(record("k", 0)).await()
	w.awaitCount(`pg_stat_activity WHERE wait_event = 'advisory' AND xact_start < now() - interval '4.1 s' AND query LIKE '%' || '{schema}' || '%'`, 1)
	unlock()
	w.awaitCount(effects, 1)
}

func TestCallsThatIgnoreTheirContextDoNotPileUp(t *testing.T) {
	w := newParallelWorld(t)
	var calls atomic.Int64
	release := make(chan struct{})
	// All are stored before the first call, or its retry could take the slots of one that is stored late.
	unlock := w.lockGates()
	c := w.startEffect(inbox.Policy{Timeout: time.Second, MaxAttempts: 100}, func(_ context.Context, m inbox.Message) error {
		return hanging(&calls, release)(t.Context(), m)
	})
	c.send(large("k", 24)...).await()
	unlock()
	w.awaitCount(aside+" WHERE attempts = 1 AND retry_at <= now()", 24)
	require.Never(t, func() bool { return calls.Load() > 24 }, 300*time.Millisecond, 10*time.Millisecond)
	close(release)
	w.awaitCount(effects, 24)
}
