package session_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestACancelledWaitForTheStandbyIsNoCommit(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true, Settings: map[string]string{
		"client_min_messages": "error", "synchronous_commit": "off",
	}})
	pool, superuser := testenv.Connect(t, server.URL()), testenv.Connect(t, server.AdminURL("postgres"))
	name := schema.Name(testenv.Migrated(t, pool))
	awaitStandby := func(ctx context.Context) error {
		return session.Transact(ctx, pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, name.SQL(`SELECT {schema}.await_standby()`))
			return err
		})
	}
	require.NoError(t, awaitStandby(t.Context()), "there is no standby to wait for")

	for _, statement := range []string{`ALTER SYSTEM SET synchronous_standby_names = 'absent'`, `SELECT pg_reload_conf()`} {
		_, err := superuser.Exec(t.Context(), statement)
		require.NoError(t, err)
	}
	cancelled := func(commit func() error) error {
		result := make(chan error, 1)
		go func() { result <- commit() }()
		testenv.Eventually(t, "the commit to end", func() bool {
			_, err := superuser.Exec(t.Context(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
			require.NoError(t, err)
			return len(result) > 0
		})
		return <-result
	}
	testenv.Eventually(t, "the setting to take effect", func() bool {
		return cancelled(func() error { return awaitStandby(t.Context()) }) != nil
	})
	require.ErrorIs(t, cancelled(func() error { return awaitStandby(t.Context()) }), session.ErrNotDurable)
	require.ErrorIs(t, cancelled(func() error {
		return session.Transact(t.Context(), pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(t.Context(), `CREATE TABLE written ()`)
			return err
		})
	}), session.ErrNotDurable)

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, awaitStandby(ctx), context.DeadlineExceeded)
}

func TestTheShorterIdleLimitWins(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	for preset, want := range map[string]string{"0": "35s", "24h": "35s", "2min": "35s", "35001": "35s", "34999": "34999ms", "20s": "20s"} {
		require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
			var trip pgx.Batch
			trip.Queue(`SELECT set_config('idle_in_transaction_session_timeout', $1, true)`, preset)
			trip.Queue(`SELECT `+session.LimitIdle, 35_000)
			trip.Queue(`SHOW idle_in_transaction_session_timeout`).QueryRow(func(row pgx.Row) error {
				var got string
				err := row.Scan(&got)
				require.Equal(t, want, got, "preset %s", preset)
				return err
			})
			return tx.SendBatch(t.Context(), &trip).Close()
		}))
	}
}

func TestHandlersLeaveOneConnectionOfAPool(t *testing.T) {
	t.Parallel()
	for size, lendable := range map[string]int{"1": 1, "2": 1, "6": 5} {
		pool := testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns="+size)
		var release func()
		for range lendable {
			var err error
			release, err = session.Reserve(t.Context(), pool)
			require.NoError(t, err)
		}
		ended, end := context.WithCancel(t.Context())
		end()
		_, err := session.Reserve(ended, pool)
		require.ErrorContains(t, err, "all that this pool can lend")
		release()
		_, err = session.Reserve(t.Context(), pool)
		require.NoError(t, err)
	}
}
