package inbox_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// wiretap keeps what a consumer writes to PostgreSQL.
type wiretap struct {
	mu     sync.Mutex
	writes [][]byte
	// commit is the name under which pgx prepares that statement.
	commit string
}

type tappedConn struct {
	net.Conn
	tap *wiretap
}

func (c tappedConn) Write(data []byte) (int, error) {
	c.tap.mu.Lock()
	c.tap.writes = append(c.tap.writes, bytes.Clone(data))
	c.tap.mu.Unlock()
	return c.Conn.Write(data)
}

func (w *world) tapped(poolSize int32) *wiretap {
	tap := &wiretap{}
	require.NoError(w.t, w.db.AcquireFunc(w.t.Context(), func(conn *pgxpool.Conn) error {
		statement, err := conn.Conn().Prepare(w.t.Context(), "commit", "commit")
		if err == nil {
			tap.commit = statement.Name
		}
		return err
	}))
	w.tune = func(c *pgxpool.Config) {
		c.MaxConns, c.ConnConfig.TLSConfig = poolSize, nil
		dial := c.ConnConfig.DialFunc
		c.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return tappedConn{conn, tap}, err
		}
	}
	return tap
}

// count counts the writes that hold all of texts.
func (tap *wiretap) count(texts ...string) (n int) {
	tap.mu.Lock()
	defer tap.mu.Unlock()
next:
	for _, data := range tap.writes {
		for _, text := range texts {
			if !bytes.Contains(data, []byte(text)) {
				continue next
			}
		}
		n++
	}
	return n
}

// untilChained plays rounds until, in one, the second record's claim has gone
// with a commit. A worker that was slow gives its connection back instead.
func untilChained(t *testing.T, c *consumer, tap *wiretap, round func(first, second string)) {
	t.Helper()
	for n := range 100 {
		// A connection's first chance goes to preparing the statements.
		c.send(record(fmt.Sprint("warm", n), 0), record(fmt.Sprint("warmer", n), 0)).await()
		first, second := fmt.Sprintf("first%d", n), fmt.Sprintf("second%d", n)
		if round(first, second); tap.count(tap.commit, second+"-0") > 0 {
			return
		}
	}
	t.Fatal("no claim was ever sent with a commit")
}

func TestAcknowledgedLastButNotAfterTheNextClaim(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	tap := w.tapped(5)
	c := w.start(inbox.Config{Concurrency: 1}, nil)
	untilChained(t, c, tap, func(first, second string) {
		rival, err := w.db.Begin(t.Context())
		require.NoError(t, err)
		defer rival.Rollback(t.Context())
		_, err = rival.Exec(t.Context(), w.schema.SQL(`SELECT {schema}.claim('stock', 'shop', 'changed', $1)`), second+"-0")
		require.NoError(t, err)

		sent := c.send(record(first, 0), record(second, 0))
		testenv.Eventually(t, "the first acknowledgement", func() bool { return sent.acknowledged.Load() == 1 })
		require.Equal(t, ids(first, 1), w.applied(first))
		require.Empty(t, w.applied(second))
		require.NoError(t, rival.Rollback(t.Context()))
		sent.await()
		require.Equal(t, ids(second, 1), w.applied(second))
	})
	require.NotContains(t, c.logs.String(), "WARN")
}

func TestCompleteWhenACommitFailsWithAClaimBehindIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`CREATE TABLE {schema}.seats (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	tap := w.tapped(5)
	c := w.start(inbox.Config{Concurrency: 1, MaxAttempts: 1}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
		if m.Key[0] == 'f' {
			return tx.exec(`INSERT INTO {schema}.seats VALUES (1), (1)`)
		}
		if m.Attempt > 1 {
			return errors.New("it was charged with its neighbour's failure")
		}
		return nil
	})
	untilChained(t, c, tap, func(first, second string) {
		c.send(record(first, 0), record(second, 0)).await()
		require.Empty(t, w.applied(first))
		require.Equal(t, 1, w.count(parkedRows+" AND reason LIKE 'commit:%23505%' AND key = '"+first+"'"))
		require.Equal(t, ids(second, 1), w.applied(second))
	})
}

func TestSettingsLeftByAFunctionDoNotReachTheChainedHandler(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{`'search_path', 'elsewhere'`, `'role', session_user::text`} {
		w := newWorld(t, single)
		w.exec(`CREATE FUNCTION {schema}.wander() RETURNS text LANGUAGE sql AS $$ SELECT set_config(` + setting + `, false) $$`)
		tap := w.tapped(5)
		c := w.start(inbox.Config{Concurrency: 1, MaxAttempts: 1}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
			if m.Key[0] == 'f' {
				return tx.exec(`SELECT {schema}.wander()`)
			}
			return tx.exec(`SELECT 1 / (current_setting('search_path') <> 'elsewhere' AND current_setting('role') = 'none')::int`)
		})
		untilChained(t, c, tap, func(first, second string) {
			c.send(record(first, 0), record(second, 0)).await()
			require.Equal(t, ids(first, 1), w.applied(first))
			require.Equal(t, ids(second, 1), w.applied(second), setting)
		})
		require.NotContains(t, c.logs.String(), "WARN")
	}
}

func TestAWorkerKeepsNoConnectionThatOthersMayWaitFor(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	tap := w.tapped(1)
	c := w.start(inbox.Config{}, nil)
	c.send(interleaved(100, 1)...).await()
	require.Equal(t, 100, w.count(effects))
	require.Zero(t, tap.count(tap.commit, "event-k"))
}

func TestShutdownStartsNoChainedHandler(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	var calls atomic.Int64
	halfway := make(chan struct{})
	c := w.start(inbox.Config{Concurrency: 2}, func(context.Context, handlerTx, inbox.Message) error {
		if calls.Add(1) == 100 {
			close(halfway)
		}
		return nil
	})
	sent := c.send(interleaved(5000, 1)...)
	await(t, halfway)
	require.NoError(t, c.stop())
	await(t, sent.all)
	require.Positive(t, sent.givenUp.Load())
	require.EqualValues(t, sent.acknowledged.Load(), w.count(effects))
	require.EqualValues(t, sent.acknowledged.Load(), w.count(claims))
	require.Zero(t, c.pool.Stat().AcquiredConns())
}

func TestAHandlersRoleDoesNotFailTheClaimBehindItsCommit(t *testing.T) {
	t.Parallel()
	w := newWorldAt(t, single, testenv.OwnPostgres(t).AdminURL("postgres"))
	w.exec(`CREATE ROLE tenant`)
	w.exec(`CREATE FUNCTION {schema}.become() RETURNS text LANGUAGE sql AS $$ SELECT set_config('role', 'tenant', true) $$`)
	tap := w.tapped(5)
	c := w.start(inbox.Config{Concurrency: 1, MaxAttempts: 1}, func(_ context.Context, tx handlerTx, _ inbox.Message) error {
		return tx.exec(`SELECT {schema}.become()`)
	})
	untilChained(t, c, tap, func(first, second string) {
		c.send(record(first, 0), record(second, 0)).await()
		require.Empty(t, column[string](w, `SELECT reason FROM `+aside))
	})
}

func TestAPoolsHookRunsBetweenAnyTwoHandlers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`CREATE FUNCTION {schema}.enter() RETURNS text LANGUAGE sql AS $$
		SELECT set_config('app.tenant', (1 / (coalesce(current_setting('app.tenant', true), '') = '')::int)::text, false) $$`)
	w.tune = func(c *pgxpool.Config) {
		c.AfterRelease = func(conn *pgx.Conn) bool {
			_, err := conn.Exec(context.Background(), `RESET app.tenant`)
			return err == nil
		}
	}
	c := w.start(inbox.Config{Concurrency: 1, MaxAttempts: 1}, func(_ context.Context, tx handlerTx, _ inbox.Message) error {
		return tx.exec(`SELECT {schema}.enter()`)
	})
	c.send(interleaved(100, 1)...).await()
	require.Equal(t, 100, w.count(effects))
}

func TestARevokedMessageIsNotHandledBehindACommit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	// The first message's commit waits for the test's row, by a deferred constraint.
	w.exec(`CREATE TABLE {schema}.seats (key text UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	tap := w.tapped(5)
	c := w.start(inbox.Config{Concurrency: 1}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
		return tx.exec(`INSERT INTO {schema}.seats VALUES ($1)`, m.Key)
	})
	untilChained(t, c, tap, func(first, second string) {
		rival, err := w.db.Begin(t.Context())
		require.NoError(t, err)
		defer rival.Rollback(t.Context())
		_, err = rival.Exec(t.Context(), w.schema.SQL(`INSERT INTO {schema}.seats VALUES ($1)`), first)
		require.NoError(t, err)

		delivery, revoke := context.WithCancel(t.Context())
		sent := c.sendUnder(delivery, record(first, 0), record(second, 0))
		w.awaitCount(fmt.Sprintf(`pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, rival.Conn().PgConn().PID()), 1)
		revoke()
		require.NoError(t, rival.Rollback(t.Context()))
		await(t, sent.all)
		require.Equal(t, ids(first, 1), w.applied(first))
		require.Empty(t, w.applied(second))
	})
}
