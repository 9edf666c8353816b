package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

func TestContainedHandlerMisbehaviourIsAFailedAttemptWithNoEffect(t *testing.T) {
	const lent = "only lent"
	ignoring := func(error) error { return nil }
	cases := map[string]struct {
		do     func(handlerTx) error
		reason string
	}{
		"swallowed": {func(tx handlerTx) error { return ignoring(tx.exec("SELECT 1/0")) }, "returned nil after a statement failed"},
		"deferred":  {func(tx handlerTx) error { return tx.exec("INSERT INTO {schema}.pair VALUES (1), (1)") }, "commit: ERROR: duplicate key"},
		"panic":     {func(handlerTx) error { panic("boom") }, "panic: boom"},
		"goexit":    {func(handlerTx) error { runtime.Goexit(); return nil }, "Goexit"},
		"commit":    {func(tx handlerTx) error { return ignoring(tx.commit()) }, lent},
		"rollback":  {func(tx handlerTx) error { return ignoring(tx.rollback()) }, lent},
		"text":      {func(tx handlerTx) error { return ignoring(tx.exec(" COMMIT; ")) }, lent},
		"hidden":    {func(tx handlerTx) error { return tx.exec("SELECT 1; ROLLBACK") }, lent},
		"hidden, then a write": {func(tx handlerTx) error {
			_ = tx.exec("SELECT 1; ROLLBACK")
			return tx.exec("INSERT INTO {schema}.effects (key) VALUES ('hidden, then a write')")
		}, lent},
		"nil error": {func(handlerTx) error { return (*nilError)(nil) }, "<nil>"},
	}
	inModes(t, func(t *testing.T, w *world) {
		w.exec(`CREATE TABLE {schema}.pair (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
		c := w.start(inbox.Config{MaxAttempts: 2}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
			if bad, ok := cases[m.Key]; ok {
				return bad.do(tx)
			}
			return nil
		}).warm()
		records := interleaved(3, 4)
		for key := range cases {
			records = append(records, record(key, 0), record("beside "+key, 0))
		}
		c.send(records...).await()
		w.requireInterleaved(3, 4)
		for key, bad := range cases {
			require.Empty(t, w.applied(key), key)
			require.Equal(t, ids("beside "+key, 1), w.applied("beside "+key))
			reasons := column[string](w, "SELECT reason FROM "+parkedRows+" AND attempts = 2 AND key = $1", key)
			require.Len(t, reasons, 1, key)
			require.Contains(t, reasons[0], bad.reason, key)
		}
	}, single, shared, batch, singleSQL, sharedSQL)
}

type nilError struct{ text string }

func (e *nilError) Error() string { return e.text }

func TestLentTransactionAllowsSavepointsAndNothingAfterTheHandler(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{MaxAttempts: 1})
	kept := make(chan pgx.Tx, 1)
	insert := w.schema.SQL(`INSERT INTO {schema}.effects (key, biz_id) VALUES ('k', $1)`)
	inbox.Handle(c.Inbox, changed, inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		if m.Key == "unclosed" {
			_, err := tx.Query(ctx, "SELECT 1") //nolint:sqlclosecheck // The mistake under test.
			return err
		}
		kept <- tx
		_ = pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, _ = tx.Exec(ctx, insert, []byte("undone"))
			_, err := tx.Exec(ctx, "SELECT 1/0")
			return err
		})
		return pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, insert, []byte("kept"))
			return err
		})
	})
	c.run(c.feed).send(record("k", 0), record("unclosed", 0)).await()
	require.Equal(t, []string{"kept"}, w.applied("k"))
	require.Equal(t, 1, w.count(parkedRows+" AND reason LIKE '%close its rows%'"))

	tx := <-kept
	require.ErrorIs(t, tx.QueryRow(t.Context(), "SELECT 1").Scan(new(int)), pgx.ErrTxClosed)
	require.ErrorIs(t, tx.SendBatch(t.Context(), &pgx.Batch{}).Close(), pgx.ErrTxClosed)
}

func TestContainedTimeoutsGetAFreshContextAndEndInParking(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		never := make(chan struct{})
		defer close(never)
		c := w.start(inbox.Config{Timeout: 700 * time.Millisecond, MaxAttempts: 2}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
			switch {
			case m.Key == "once" && m.Attempt == 1:
				<-ctx.Done()
				return ctx.Err()
			case m.Key == "always":
				return tx.exec("SELECT pg_sleep(60)")
			case m.Key == "deaf":
				<-never
			}
			return ctx.Err()
		})
		c.send(record("once", 0), record("always", 0), record("deaf", 0)).await()
		require.Equal(t, ids("once", 1), w.applied("once"))
		require.Equal(t, []string{"always", "deaf"}, column[string](w, "SELECT key FROM "+parkedRows+" AND reason LIKE '%Config.Timeout%' ORDER BY key"))
		require.Equal(t, 1, w.count(effects))
		testenv.Eventually(t, "the pool to get its connections back", func() bool { return c.pool.Stat().AcquiredConns() == 0 })
	}, single, batch, sharedSQL)
}

func TestContainedMessageThatAlwaysBreaksItsConnectionIsParked(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.start(inbox.Config{MaxAttempts: 1}, func(_ context.Context, tx handlerTx, _ inbox.Message) error {
		return tx.exec("SELECT pg_terminate_backend(pg_backend_pid())")
	})
	c.send(record("k", 0)).await()
	require.Equal(t, 1, w.count(parkedRows))
}

func TestContainedPermanentErrorsAndBadPayloadsParkAtOnce(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var broken atomic.Bool
		c := w.start(inbox.Config{}, failing("k0-1", &broken, fmt.Errorf("wrapped: %w", inbox.Permanent(errBroken)))).warm()
		records := interleaved(3, 3)
		records[4].Payload = []byte("{")
		c.send(records...).await()
		require.Equal(t, []string{"k0-1", "k1-1"}, column[string](w, "SELECT biz_id FROM "+parkedRows+" AND attempts = 1 ORDER BY biz_id"))
		require.Equal(t, 4, w.count(aside))
		require.Equal(t, ids("k2", 3), w.applied("k2"))
	})
}

func TestRetryAfterCostsNoAttemptAndKeepsOrder(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var calls atomic.Int64
		c := w.start(inbox.Config{MaxAttempts: 1}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
			switch {
			case m.BizID == "later-0":
				return inbox.RetryAfter(time.Hour, nil)
			case m.BizID == "soon-0" && calls.Add(1) < 8:
				return inbox.RetryAfter(0, errBroken)
			}
			return nil
		})
		c.send(append(series("later", 2), series("soon", 3)...)...).await()
		w.awaitCount(effects, 3)
		require.Equal(t, ids("soon", 3), w.applied("soon"))
		require.Equal(t, 1, w.count(aside+" WHERE attempts = 0 AND parked_at IS NULL AND retry_at - now() BETWEEN '50 min' AND '1 hour'"))
	})
}

func TestDeadlocksCostNoAttempt(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.exec(`CREATE TABLE {schema}.stock AS SELECT unnest('{a,b}'::text[]) AS sku, 0 AS n`)
		gates := map[string]*gate{"a": newGate("a-0"), "b": newGate("b-0")}
		var deadlocks atomic.Int64
		c := w.start(inbox.Config{MaxAttempts: 1}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
			if m.Key == "warm" {
				return nil
			}
			_ = tx.exec(`UPDATE {schema}.stock SET n = n + 1 WHERE sku = $1`, m.Key)
			_ = gates[m.Key].hook(ctx, tx, m)
			err := tx.exec(`UPDATE {schema}.stock SET n = n + 1 WHERE sku <> $1`, m.Key)
			if err != nil {
				deadlocks.Add(1)
			}
			return err
		}).warm()
		a := c.send(series("a", 2)...)
		await(t, gates["a"].entered)
		b := c.send(series("b", 2)...)
		await(t, gates["b"].entered)
		gates["a"].verdict <- nil
		gates["b"].verdict <- nil
		a.await()
		b.await()
		require.Positive(t, deadlocks.Load())
		require.Zero(t, w.count(aside))
		require.Equal(t, []int{4, 4}, column[int](w, `SELECT n FROM {schema}.stock`))
	}, single, batch)
}

func TestContainedBadDeployPausesAtTheCapAndResumesAlone(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var mended atomic.Bool
		c := w.start(inbox.Config{MaxFailingKeys: 3, MaxAttempts: 1, Concurrency: 1}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
			if mended.Load() || m.Key == "good" {
				return nil
			}
			return errBroken
		})
		sent := c.send(interleaved(10, 1)...)
		testenv.Eventually(t, "the pause to show", func() bool { return strings.Contains(fmt.Sprint(c.Ready()), "MaxFailingKeys") })
		c.send(series("good", 12)...).await()
		require.Equal(t, 3, w.count(aside))
		require.EqualValues(t, 3, sent.acknowledged.Load())

		mended.Store(true)
		sent.await()
		require.Equal(t, 3, w.count(parkedRows), "the others got through with the cap still reached")
		w.retry(false)
		w.awaitCount(aside, 0)
		w.requireInterleaved(10, 1)
	}, single, batch)
}

func TestContainedHotKeyPausesAtItsCapAndResumesInOrder(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var broken atomic.Bool
		c := w.start(inbox.Config{MaxHeldPerKey: 10}, failing("hot-0", &broken, inbox.Permanent(errBroken))).warm()
		sent := c.send(series("hot", 20)...)
		testenv.Eventually(t, "the pause to show", func() bool { return strings.Contains(fmt.Sprint(c.Ready()), "MaxHeldPerKey") })
		testenv.Eventually(t, "the cap to fill", func() bool { return sent.acknowledged.Load() == 11 })
		c.send(series("cold", 20)...).await()
		require.Equal(t, 11, w.count(aside))

		broken.Store(false)
		w.retry(false)
		sent.await()
		w.awaitCount(aside, 0)
		require.Equal(t, ids("hot", 20), w.applied("hot"))
	})
}

func TestUnknownTypeWaitsForTheReplicaThatKnowsIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.schema_version (version_id, is_applied) VALUES (99, true)`)
	old := w.build(inbox.Config{RetryDelay: 1500 * time.Millisecond})
	handle(old.Inbox, single, w.schema, changed, nil)
	old.Ignore("noise")
	old.run(old.feed).send(with(record("k", 0), wire.Type, "new"), record("k", 1), with(record("k", 2), wire.Type, "noise")).await()
	require.Equal(t, 1, w.count(aside+` WHERE reason LIKE 'type "new" has no handler%'`))
	require.Equal(t, 2, w.count(claims), "an ignored message leaves no claim")
	require.Equal(t, 1, w.count(`{schema}.inbox_consumer WHERE (topics, handled, ignored) = ('{orders}', '{changed}', '{noise}')`))
	require.NoError(t, old.stop())

	updated := w.build(inbox.Config{})
	handle(updated.Inbox, single, w.schema, inbox.AnyType, nil)
	updated.run(updated.feed)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("k", 2), w.applied("k"))
}

func TestBatchHandlerGetsOnlyNewMessagesWithinItsSize(t *testing.T) {
	t.Parallel()
	w := newWorld(t, batch)
	c := w.build(inbox.Config{BatchSize: 16})
	var mu sync.Mutex
	var got []int
	var largest int
	inbox.HandleBatch(c.Inbox, changed, inbox.JSON[int], func(_ context.Context, _ pgx.Tx, ms []inbox.Message, values []int) error {
		mu.Lock()
		defer mu.Unlock()
		if len(got) == 0 && len(ms) != 1 {
			return inbox.Permanent(errors.New("the first call after a start has more than one message"))
		}
		got, largest = append(got, values...), max(largest, len(ms))
		return nil
	})
	var want []int
	var twice []inbox.Record
	for i := range 100 {
		if want = append(want, i); i < 50 {
			twice = append(twice, record("k", i), record("k", i))
		}
	}
	c.run(c.feed).send(twice...).await()
	c.send(series("k", 100)...).await()
	require.Equal(t, want, got)
	require.Equal(t, 16, largest)
	require.Zero(t, w.count(aside))
}
