package inbox_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

type next = func(context.Context) error

type depthKey struct{}

func TestMiddlewareWrapsEveryKindOfHandlerInsideItsTransaction(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		note := func(name string) inbox.Middleware {
			insert := w.schema.SQL(`INSERT INTO {schema}.effects (key, biz_id) VALUES ($1, $2)`)
			return func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, next next) error {
				if err := inbox.Queue(ctx, tx, insert, []byte(ms[0].Key), []byte("before "+name)); err != nil {
					return err
				}
				if err := next(context.WithValue(ctx, depthKey{}, name)); err != nil {
					return inbox.Permanent(err)
				}
				_, err := tx.Exec(ctx, insert, []byte(ms[0].Key), []byte("after "+name))
				return err
			}
		}
		c := w.build(inbox.Config{})
		c.Use(note("outer"))
		handle(c.Inbox, w.mode, w.schema, changed, func(ctx context.Context, _ handlerTx, m inbox.Message) error {
			if m.Key == "bad" || ctx.Value(depthKey{}) != "inner" {
				return errors.New("refused")
			}
			return nil
		})
		c.Use(note("inner"))
		c.run(c.feed)
		for _, key := range []string{"k", "k", "bad"} {
			c.send(record(key, 0)).await()
		}
		require.Equal(t, []string{"before outer", "before inner", "k-0", "after inner", "after outer"}, w.applied("k"), "and not for the duplicate")
		require.Empty(t, w.applied("bad"))
		require.Equal(t, 1, w.count(parkedRows+" AND attempts = 1"))
	}, single, shared, batch, singleSQL)
}

func TestOnceWhateverMiddlewareDoes(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.build(inbox.Config{MaxAttempts: 1})
		handle(c.Inbox, w.mode, w.schema, changed, func(_ context.Context, _ handlerTx, m inbox.Message) error {
			switch m.Key {
			case "swallow":
				return errors.New("the handler's own")
			case "recover":
				panic("in the handler")
			}
			return nil
		})
		c.Use(func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, next next) error {
			switch ms[0].Key {
			case "skip":
				return nil
			case "twice":
				_ = next(ctx)
			case "recover":
				defer func() { _ = recover() }()
			case "panic":
				panic("in the middleware")
			case "commit":
				defer func() { _ = tx.Commit(ctx) }()
			}
			_ = next(ctx)
			return nil
		})
		c.run(c.feed)
		for key, reason := range map[string]string{
			"skip": "did not run", "twice": "next twice", "swallow": "the handler's own", "recover": "did not run", "panic": "in the middleware", "commit": "only lent",
		} {
			c.send(record(key, 0)).await()
			require.Empty(t, w.applied(key), key)
			require.Contains(t, strings.Join(column[string](w, "SELECT reason FROM "+parkedRows+" AND key = $1", key), ""), reason, key)
		}
	}, single, batch)
}

func TestRunReportsANilMiddleware(t *testing.T) {
	t.Parallel()
	c := newWorld(t, single).build(inbox.Config{})
	c.Use(nil)
	require.ErrorContains(t, c.Run(t.Context(), c.feed), "a middleware is nil")
}

func TestOnParkedFollowsEachCommittedParking(t *testing.T) {
	t.Parallel()
	w, told := newWorld(t, single), make(chan string, 10)
	var broken atomic.Bool
	c := w.start(inbox.Config{MaxAttempts: 2, OnParked: func(_ context.Context, m inbox.Message, reason string) {
		if m.Attempt == 2 && w.count(parkedRows) == 1 {
			told <- strings.Join([]string{m.Tenant, m.Key, string(m.Payload), reason}, " ")
		}
		panic("in the callback")
	}}, failing("k-0", &broken, errors.New("no stock")))
	c.send(ofTenant("acme", record("k", 0)), ofTenant("acme", record("k", 1)), record("other", 0)).await()
	require.Equal(t, "acme k 0 no stock", await(t, told))

	c.send(ofTenant("acme", record("k", 0))).await()
	w.retry(false)
	require.Equal(t, "acme k 0 no stock", await(t, told), "parked again, from its row")
	require.NoError(t, c.stop())
	require.Empty(t, told, "nor for the held message or the duplicate")
	require.Equal(t, 2, strings.Count(c.logs.String(), "Config.OnParked failed"))
}

func TestContainedWhenOnParkedHangs(t *testing.T) {
	t.Parallel()
	w, entered, release := newWorld(t, single), make(chan string, 10), make(chan struct{})
	c := w.start(inbox.Config{Concurrency: 1, Timeout: time.Hour, OnParked: func(_ context.Context, m inbox.Message, _ string) {
		entered <- m.Key
		<-release
	}}, nil)
	// Payloads that do not decode are parked. Only two of this size may wait.
	for _, key := range []string{"a", "b", "c"} {
		rec := record(key, 0)
		rec.Payload = make([]byte, 22<<20)
		c.send(rec).await()
	}
	c.send(record("k", 0)).await()
	require.Equal(t, ids("k", 1), w.applied("k"))
	testenv.Eventually(t, "the skipped call to be logged", func() bool { return strings.Contains(c.logs.String(), "too many are waiting for it") })

	close(release)
	require.NoError(t, c.stop())
	require.Equal(t, []string{"a", "b"}, []string{await(t, entered), await(t, entered)})
	require.Empty(t, entered)
}

func TestAnEffectHasItsTenantMiddlewareAndCallback(t *testing.T) {
	w, parked, wrapped := newParallelWorld(t), make(chan string, 10), make(chan string, 10)
	c := w.buildEffect(inbox.Config{OnParked: func(_ context.Context, m inbox.Message, _ string) { parked <- m.Tenant }},
		inbox.Policy{GroupBy: inbox.ByTenant}, func(_ context.Context, m inbox.Message) error {
			if m.Tenant == "acme" {
				return inbox.Permanent(errors.New("refused"))
			}
			return nil
		}, nil)
	c.Use(func(ctx context.Context, _ pgx.Tx, ms []inbox.Message, next next) error {
		wrapped <- handling.Tenant(ctx) + " " + ms[0].BizID
		return next(ctx)
	})
	c.run(c.feed)
	for _, tenant := range []string{"acme", "globex"} {
		c.send(ofTenant(tenant, record("k", 0)), ofTenant(tenant, record("k", 1))).await()
	}
	require.Equal(t, []string{"acme", "globex k-0", "globex k-1"}, []string{await(t, parked), await(t, wrapped), await(t, wrapped)})
	w.awaitCount(aside, 2)
	require.Equal(t, ids("k", 2), w.applied("k"))
}
