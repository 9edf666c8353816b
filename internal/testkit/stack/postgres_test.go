package stack_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// query returns one value, on a connection of its own.
func query(t *testing.T, url, sql string) (value string) {
	t.Helper()
	require.NoError(t, testenv.Connect(t, url).QueryRow(t.Context(), sql).Scan(&value))
	return value
}

func TestPostgresRecoversFromACrashAndNotFromAStop(t *testing.T) {
	t.Parallel()
	postgres := testenv.OwnPostgres(t, stack.PostgresOptions{Settings: map[string]string{"wal_level": "logical"}})
	url, err := postgres.CreateDatabase(t.Context(), "shop")
	require.NoError(t, err)
	require.Equal(t, "shop on logical off", query(t, url, `SELECT concat_ws(' ', current_database(),
		current_setting('fsync'), current_setting('wal_level'), current_setting('is_superuser'))`))
	_, err = testenv.Connect(t, url).Exec(t.Context(), "CREATE TABLE durable AS SELECT; CREATE UNLOGGED TABLE fragile AS SELECT")
	require.NoError(t, err)
	// Only crash recovery empties an unlogged table.
	const rows = "SELECT (SELECT count(*) FROM durable) || ' ' || (SELECT count(*) FROM fragile)"

	require.NoError(t, postgres.Stop())
	require.NoError(t, postgres.Start(t.Context()))
	require.Equal(t, "1 1", query(t, url, rows))

	require.NoError(t, postgres.Crash())
	require.NoError(t, postgres.Start(t.Context()))
	require.Equal(t, "1 0", query(t, url, rows))
}

func TestPostgresSaysWhyItDoesNotStart(t *testing.T) {
	t.Parallel()
	_, err := stack.StartPostgres(t.Context(), stack.PostgresOptions{Settings: map[string]string{"no_such_setting": "1"}})
	require.ErrorContains(t, err, "no_such_setting")
}

func TestPostgresIsFetchedWhereNoneIsInstalled(t *testing.T) {
	t.Parallel()
	postgres, err := stack.StartFetchedPostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, postgres.Close()) })
	require.Contains(t, query(t, postgres.URL(), "SELECT version()"), "PostgreSQL 17.")
}

func TestBadTestDatabaseURLIsNamedWithoutItsPassword(t *testing.T) {
	t.Setenv("TEST_DATABASE_URL", "postgres://app:hunter2@127.0.0.1:port/app")
	err := new(stack.Servers).OpenPostgres(t.Context(), stack.PostgresOptions{})
	require.ErrorContains(t, err, "TEST_DATABASE_URL")
	require.NotContains(t, err.Error(), "hunter2")
}
