package inbox_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

const shipped = "shipped"

func (w *world) admin() *admin.Admin {
	w.t.Helper()
	a, err := admin.New(w.db, admin.Config{Schema: string(w.schema)})
	require.NoError(w.t, err)
	return a
}

func (w *world) status() admin.ConsumerStatus {
	w.t.Helper()
	s, err := w.admin().Status(w.t.Context())
	require.NoError(w.t, err)
	return s.Consumers[0]
}

// pause returns once the running instances have heard of it.
func (w *world) pause(typ string, running ...*consumer) {
	w.t.Helper()
	_, err := w.admin().Pause(w.t.Context(), "stock", admin.PauseOptions{Type: typ})
	require.NoError(w.t, err)
	for _, c := range running {
		testenv.Eventually(w.t, "the pause to arrive", func() bool { return c.logs.Count("paused by an operator") > 0 })
	}
}

func (w *world) resume() {
	w.t.Helper()
	_, err := w.admin().Resume(w.t.Context(), "stock", "")
	require.NoError(w.t, err)
}

// awaitPolls returns once a consumer has polled twice more, and so has had time to do what it should not.
func (w *world) awaitPolls() {
	w.t.Helper()
	w.exec(`INSERT INTO {schema}.inbox (consumer, source, type, biz_id) VALUES ('stock', 'x', 'x', 'polled') ON CONFLICT DO NOTHING`)
	for range 2 {
		// A poll deletes an intercept that has come too late.
		w.exec(`INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id) VALUES ('stock', 'x', 'x', 'polled')`)
		w.awaitCount("{schema}.inbox_intercept", 0)
	}
}

func (w *world) startWithTwoTypes(cfg inbox.Config, after hook) *consumer {
	c := w.build(cfg)
	handle(c.Inbox, w.mode, w.schema, changed, after)
	handle(c.Inbox, w.mode, w.schema, shipped, after)
	c.run(c.feed).awaitReady()
	return c
}

func TestPauseOfATypeHoldsItsKeysOutsideTheCaps(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		const keys, each = 5, 30
		cfg := inbox.Config{MaxFailingKeys: 1, MaxHeldPerKey: 2, MaxAttempts: 1}
		var laterAttempts atomic.Int64
		hook := func(_ context.Context, _ handlerTx, m inbox.Message) error {
			if laterAttempts.Add(int64(m.Attempt - 1)); m.Key == "bad" {
				return errBroken
			}
			return nil
		}
		first, second := w.startWithTwoTypes(cfg, hook).warm(), w.startWithTwoTypes(cfg, hook)
		w.pause(shipped, first, second)

		// Each key's second message is of the paused type.
		records := interleaved(keys, each)
		for _, r := range records[keys : 2*keys] {
			with(r, wire.Type, shipped)
		}
		first.send(records[:keys*10]...).await()
		second.send(records[keys*10 : keys*20]...).await()
		require.NoError(t, first.stop())
		require.NoError(t, second.stop())
		restarted := w.startWithTwoTypes(cfg, hook)
		restarted.send(append(records[keys*20:], with(record("late", 0), wire.Type, shipped), record("bad", 0), record("free", 0))...).await()
		w.awaitPolls()
		w.requireInterleaved(keys, 1)
		require.Empty(t, w.applied("late"))
		require.Equal(t, ids("free", 1), w.applied("free"))
		require.NoError(t, restarted.Ready())
		status := w.status()
		require.Equal(t, []int64{1, 0, keys*(each-1) + 1}, []int64{status.Parked, status.Retrying, status.Held})
		require.Zero(t, status.OldestRetryingSeconds)
		require.Empty(t, status.Limits)

		w.resume()
		w.awaitCount(aside, 1)
		w.requireInterleaved(keys, each)
		require.Equal(t, ids("late", 1), w.applied("late"))
		require.Zero(t, laterAttempts.Load())
	})
}

func TestPauseStopsRetriesFromPostgreSQL(t *testing.T) {
	t.Parallel()
	for _, typ := range []string{"", changed} {
		t.Run("type="+typ, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			var broken atomic.Bool
			c := w.start(inbox.Config{}, failing("k-0", &broken, inbox.Permanent(errBroken)))
			c.send(series("k", 3)...).await()
			w.pause(typ, c)
			broken.Store(false)
			w.retry(false)
			w.awaitPolls()
			require.Equal(t, 3, w.count(aside+" WHERE attempts = 0 AND parked_at IS NULL"))

			w.resume()
			w.awaitCount(aside, 0)
			require.Equal(t, ids("k", 3), w.applied("k"))
		})
	}
}

func TestPauseOfAConsumerOutlastsARestartAndKeepsItsGroup(t *testing.T) {
	t.Parallel()
	w, k := newWorld(t, single), newTopic(t)
	start := func() *consumer {
		c := w.build(inbox.Config{})
		handle(c.Inbox, w.mode, w.schema, changed, nil)
		c.run(k.source()).awaitReady()
		return c
	}
	c := start()
	k.publish(record("before", 0))
	k.awaitCommitted(1)
	w.pause("", c)
	k.publish(interleaved(3, 4)...)
	w.awaitPolls()
	require.NoError(t, c.Ready())
	require.NoError(t, c.stop())

	c = start()
	w.awaitPolls()
	require.NoError(t, c.Ready())
	require.Equal(t, []int{1, 0, 1}, []int{w.count(effects), w.count(aside), int(k.committed())})
	w.resume()
	k.awaitCommitted(13)
	w.requireInterleaved(3, 4)
}

func TestPauseOfATypeStopsWhatWaitsInMemory(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, single), newGate("k-0")
	c := w.start(inbox.Config{Timeout: time.Hour}, g.hook)
	sent := c.send(series("k", 5)...)
	await(t, g.entered)
	w.pause(changed, c)
	g.verdict <- nil
	sent.await()
	require.Equal(t, ids("k", 1), w.applied("k"))
}
