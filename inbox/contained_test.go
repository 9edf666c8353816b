package inbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestContainedMessageWhoseErrorLooksLikeAnOutage(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var mended atomic.Bool
		c := w.start(inbox.Config{MaxAttempts: 1, Concurrency: 1}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
			if m.BizID == "k1-0" && !mended.Load() {
				return tx.exec(`DO $$ BEGIN RAISE disk_full; END $$`)
			}
			return nil
		}).warm()
		c.send(interleaved(3, 2)...).await()
		require.Equal(t, ids("k2", 2), w.applied("k2"))
		require.Equal(t, 2, w.count(aside+" WHERE attempts = 0 AND parked_at IS NULL"))

		mended.Store(true)
		w.awaitCount(aside, 0)
		w.requireInterleaved(3, 2)
	}, single, batch)
}

func TestContainedClaimThatAnOpenTransactionHolds(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.start(inbox.Config{Concurrency: 1}, nil).warm()
		open, err := w.db.Begin(t.Context())
		require.NoError(t, err)
		defer open.Rollback(t.Context())
		_, err = open.Exec(t.Context(), w.schema.SQL(`SELECT {schema}.claim('stock', 'shop', 'changed', 'k0-0')`))
		require.NoError(t, err)

		sent := c.send(interleaved(2, 1)...)
		w.awaitCount(effects+" WHERE key = 'k1'", 1)
		require.NoError(t, open.Rollback(t.Context()))
		sent.await()
		w.requireInterleaved(2, 1)
	}, single, batch)
}

func TestNewVersionStartsBesideHandlersAboveReadCommitted(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		w.isolate("repeatable read")
		g := newGate("k-0")
		running := w.start(inbox.Config{Timeout: time.Hour}, g.hook).warm().send(series("k", 2)...)
		await(t, g.entered)

		updated := w.build(inbox.Config{})
		handle(updated.Inbox, w.mode, w.schema, inbox.AnyType, nil)
		updated.run(updated.feed).awaitReady()
		g.verdict <- nil
		running.await()
	}, single, batch)
}

func TestHotKeyCatchesUpInsteadOfStayingAside(t *testing.T) {
	t.Parallel()
	w := newWorld(t, batch)
	const limit = 20
	var mended atomic.Bool
	var calls atomic.Int64
	c := w.start(inbox.Config{MaxHeldPerKey: limit}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
		switch {
		case m.Key != "hot":
			return nil
		case !mended.Load():
			return inbox.Permanent(errBroken)
		case calls.Add(1) <= limit:
			return tx.exec("SELECT pg_sleep(0.15)")
		}
		return nil
	}).warm()
	sent := c.send(series("hot", 3*limit)...)
	testenv.Eventually(t, "the cap to fill", func() bool {
		return sent.acknowledged.Load() == limit+1 && strings.Contains(fmt.Sprint(c.Ready()), "MaxHeldPerKey")
	})
	mended.Store(true)
	w.retry(false)
	sent.await()
	w.awaitCount(aside, 0)
	require.Equal(t, ids("hot", 3*limit), w.applied("hot"))
	require.Equal(t, limit, c.logs.Count("result=held"), "new messages refilled the key as it drained")
}

func TestOnceWhenAHandlerCopiesAfterLosingItsTransaction(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{MaxAttempts: 2})
	inbox.Handle(c.Inbox, changed, inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		ending := "SELECT 1; ROLLBACK"
		if m.Key == "prepared" {
			ending = "finish"
			if _, err := tx.Prepare(ctx, ending, "COMMIT"); err != nil {
				return err
			}
		}
		_, _ = tx.Exec(ctx, ending)
		_, err := tx.CopyFrom(ctx, pgx.Identifier{string(w.schema), "effects"}, []string{"key"}, pgx.CopyFromRows([][]any{{[]byte(m.Key)}}))
		return err
	})
	c.run(c.feed).send(record("hidden", 0), record("prepared", 0)).await()
	require.Zero(t, w.count(effects))
	require.Equal(t, 2, w.count(parkedRows))
}
