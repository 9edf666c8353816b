package inbox_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

func (w *world) proxy() *stack.Proxy {
	url, proxy := testenv.ProxiedDatabase(w.t, w.url)
	w.url = url
	return proxy
}

func (c *consumer) awaitUnready(reason string) {
	c.t.Helper()
	testenv.Eventually(c.t, "Ready to say "+reason, func() bool {
		err := c.Ready()
		return err != nil && strings.Contains(err.Error(), reason)
	})
}

func TestAcknowledgedLastThroughAnOutageThatParksNothing(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		proxy := w.proxy()
		var refusals atomic.Int64
		w.tune = func(c *pgxpool.Config) {
			c.BeforeConnect = func(context.Context, *pgx.ConnConfig) error { refusals.Add(1); return nil }
		}
		proxy.Down()
		g := newGate("k0-0")
		c := w.start(inbox.Config{MaxAttempts: 1}, g.hook)
		c.awaitUnready("PostgreSQL: ")
		proxy.Restore()

		first := c.send(record("k0", 0))
		await(t, g.entered)
		proxy.Down()
		g.verdict <- nil
		refusals.Store(0)
		rest := c.send(interleaved(5, 5)[1:]...)
		testenv.Eventually(t, "more tries than a message has attempts", func() bool { return refusals.Load() > 10 })
		require.Error(t, c.Ready())
		require.Zero(t, first.acknowledged.Load()+rest.acknowledged.Load())

		proxy.Restore()
		first.await()
		rest.await()
		w.requireInterleaved(5, 5)
		require.Zero(t, w.count(aside))
		require.LessOrEqual(t, c.logs.Count("level=WARN"), 3)
		c.awaitReady()
	}, single, shared, batch, singleSQL)
}

func TestOnceWhenTheReplyToCommitIsLost(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		proxy := w.proxy()
		var broken atomic.Bool
		c := w.start(inbox.Config{MaxAttempts: 1}, failing("bad-0", &broken, errBroken)).warm()
		losing := func(step func()) {
			dropped := proxy.DropReplyTo([]byte("commit\x00"))
			step()
			await(t, dropped)
		}
		losing(c.sendLater(series("k", 5)...))
		require.Equal(t, ids("k", 5), w.applied("k"))

		losing(c.sendLater(record("bad", 0)))
		losing(c.sendLater(record("bad", 1)))
		require.Equal(t, 2, w.count(aside))
		broken.Store(false)
		losing(func() { w.retry(false) })
		w.awaitCount(aside, 0)
		require.Equal(t, ids("bad", 2), w.applied("bad"))
	})
}

func (c *consumer) sendLater(records ...inbox.Record) func() {
	return func() { c.send(records...).await() }
}

// The server never learns that the first connection is gone, and would keep its claim.
func TestSilentConnectionShowsAndIsGivenUpOnBothSides(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	proxy := w.proxy()
	g := newGate("k-0")
	c := w.start(inbox.Config{MaxAttempts: 1, Timeout: 4 * time.Second}, g.hook)
	sent := c.send(series("k", 3)...)
	await(t, g.entered)
	proxy.Strand()
	g.verdict <- nil
	c.awaitUnready("PostgreSQL")
	require.Zero(t, sent.acknowledged.Load())
	sent.await()
	require.Equal(t, ids("k", 3), w.applied("k"))
	require.Zero(t, w.count(aside))
	proxy.Cut()
	c.awaitReady()
}

func TestAcknowledgedLastOnShutdown(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		never, stuck := make(chan struct{}), make(chan struct{})
		defer close(never)
		g := newGate("k-0")
		c := w.start(inbox.Config{MaxAttempts: 1}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
			if m.Key == "stuck" {
				close(stuck)
				<-never
			}
			return g.hook(ctx, tx, m)
		})
		abandoned := c.send(record("stuck", 0))
		await(t, stuck)
		draining := c.send(record("k", 0))
		await(t, g.entered)
		queued := c.send(record("k", 1))

		stopped := make(chan error, 1)
		go func() {
			err := c.stop()
			c.pool.Close()
			stopped <- err
		}()
		await(t, queued.all)
		require.ErrorContains(t, c.Ready(), "stopping")
		g.verdict <- nil
		draining.await()
		require.NoError(t, await(t, stopped))
		require.EqualValues(t, 2, queued.givenUp.Load()+abandoned.givenUp.Load())
		require.Equal(t, 1, w.count(effects))
		require.Zero(t, w.count(aside), "no attempt is spent")

		w.start(inbox.Config{}, nil).send(record("stuck", 0)).await()
		require.Equal(t, ids("stuck", 1), w.applied("stuck"))
	}, batch, singleSQL)
}

func TestPortableBehindPgBouncerInEachQueryMode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, shared)
	w.url = testenv.PgBouncer(t, w.url)
	for _, queryMode := range []pgx.QueryExecMode{pgx.QueryExecModeExec, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeSimpleProtocol} {
		w.tune = func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = queryMode }
		for _, m := range []mode{batch, sharedSQL} {
			w.mode = m
			odd := with(record("it's \\ {\"a\",\x00\xff", 0), "x-\x00", "\xff'\\")
			odd.Headers["empty"], odd.Headers[wire.Occurrence] = "", `NULL`
			odd.Time = time.Date(2030, 1, 2, 3, 4, 5, 6000, time.FixedZone("", 5*3600))
			var seen atomic.Pointer[inbox.Message]
			c := w.start(inbox.Config{}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
				if m.Key == odd.Key && m.Attempt < 5 {
					return errBroken
				} else if m.Key == odd.Key {
					seen.Store(&m)
				}
				return nil
			})
			records := append(interleaved(3, 8), odd, record(`{'quoted",\}`, 0))
			c.send(append(records, records...)...).await()
			w.awaitCount(effects, len(records))
			w.requireInterleaved(3, 8)
			require.Equal(t, odd.Headers, seen.Load().Headers, queryMode)
			require.True(t, odd.Time.Equal(seen.Load().Time), queryMode)
			require.Equal(t, 1, w.count(claims+` WHERE biz_id = '{''quoted",\}-0'`))

			require.NoError(t, pgx.BeginFunc(t.Context(), c.pool, func(tx pgx.Tx) error {
				ran, err := c.Once(t.Context(), tx, inbox.Identity{Source: "shop", Type: changed, BizID: "k0-0"}, nothing)
				require.False(t, ran)
				return err
			}))
			require.NoError(t, c.stop())
			var idleLimit string
			require.NoError(t, c.pool.QueryRow(t.Context(), "SHOW idle_in_transaction_session_timeout").Scan(&idleLimit))
			require.Equal(t, "0", idleLimit, "a setting leaked into a shared session")
			w.exec(`TRUNCATE {schema}.effects, {schema}.inbox`)
		}
	}
}
