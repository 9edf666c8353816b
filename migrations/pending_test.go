package migrations_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

// released is the schema's version in the last release.
const released = 3

const (
	setAside = `
		INSERT INTO pgonce.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, payload)
		SELECT 'stock', 'orders', n, 'shop', 'placed', n, '', n, repeat('x', 1000)::bytea FROM generate_series(1, %d) AS n`
	waiting = `pg_stat_activity WHERE datname = current_database() AND wait_event = `
)

// releasedDatabase has the schema as the last release made it, with that many messages aside.
func releasedDatabase(t *testing.T, aside int) *pgxpool.Pool {
	pool := testenv.Connect(t, testenv.Database(t))
	text, err := migrations.SQL(migrations.Config{}, 0)
	require.NoError(t, err)
	text, _, _ = strings.Cut(text, fmt.Sprintf("-- pgonce version %d\n", released+1))
	_, err = pool.Exec(t.Context(), text+fmt.Sprintf(setAside, aside))
	require.NoError(t, err)
	return pool
}

// hold leaves a transaction open after sql.
func hold(t *testing.T, pool *pgxpool.Pool, sql string) pgx.Tx {
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(t.Context(), sql)
	require.NoError(t, err)
	return tx
}

// startApply returns a function that waits for Apply's result.
func startApply(t *testing.T, pool *pgxpool.Pool) func() error {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	result := make(chan error, 1)
	go func() {
		defer cancel()
		result <- migrations.Apply(ctx, pool, migrations.Config{})
	}()
	return func() error { return <-result }
}

// indexes describes the schema's indexes that can be used.
func indexes(t *testing.T, pool *pgxpool.Pool) []string {
	rows, _ := pool.Query(t.Context(), `SELECT pg_get_indexdef(indexrelid) FROM pg_index JOIN pg_class ON oid = indexrelid
		WHERE relnamespace = 'pgonce'::regnamespace AND indisvalid ORDER BY 1`)
	all, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	return all
}

func TestMigrationBehindALongTransactionLetsOthersPass(t *testing.T) {
	t.Parallel()
	for _, table := range []string{"inbox_aside", "outbox_aside", "inbox_discarded", "outbox_cursor"} {
		t.Run(table, func(t *testing.T) {
			t.Parallel()
			pool := releasedDatabase(t, 0)
			write := "DELETE FROM pgonce." + table + " WHERE false"
			long := hold(t, pool, write)
			applied := startApply(t, pool)
			testenv.Eventually(t, "the migration to wait", func() bool { return count(t, pool, waiting+"'relation'") > 0 })
			require.NoError(t, hold(t, pool, "SET LOCAL lock_timeout = '20s'; "+write).Commit(t.Context()))
			require.NoError(t, long.Commit(t.Context()))
			require.NoError(t, applied())
			require.Equal(t, schema.Version, count(t, pool, "pgonce.schema_version WHERE version_id > 0"))
		})
	}
}

func TestMigrationIndexesALargeTableWhileItIsWrittenAndCarriesOnAfterAnInterruption(t *testing.T) {
	t.Parallel()
	pool := releasedDatabase(t, 2000)
	// A concurrent build waits for this snapshot, which keeps it under way for as long as the test needs.
	snapshot := hold(t, pool, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
	applied := startApply(t, pool)
	testenv.Eventually(t, "the build to wait", func() bool { return count(t, pool, waiting+"'virtualxid'") > 0 })
	require.NoError(t, hold(t, pool, "SET LOCAL lock_timeout = '20s'; "+fmt.Sprintf(setAside, 1)).Commit(t.Context()))

	require.Equal(t, 1, count(t, pool, "(SELECT pg_cancel_backend(pid) FROM "+waiting+"'virtualxid') AS cancelled"))
	require.ErrorContains(t, applied(), "build index")
	require.Equal(t, 1, count(t, pool, "pg_index WHERE NOT indisvalid"))
	require.NoError(t, snapshot.Commit(t.Context()))
	require.NoError(t, startApply(t, pool)())

	printed := releasedDatabase(t, 2000)
	text, err := migrations.SQL(migrations.Config{}, released)
	require.NoError(t, err)
	require.NoError(t, hold(t, printed, text).Commit(t.Context()))
	require.Equal(t, indexes(t, printed), indexes(t, pool))
}

func TestMigrationsIndexReleasedTablesOnlyConcurrently(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("sql/*.sql")
	require.NoError(t, err)
	texts := make([]string, len(files))
	for i, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		texts[i] = string(text)
	}
	old, recent := strings.Join(texts[:released], ""), strings.Join(texts[released:], "")
	for _, index := range regexp.MustCompile(`CREATE (?:UNIQUE )?INDEX \w+\s+ON (\S+)`).FindAllStringSubmatch(recent, -1) {
		require.False(t, strings.Contains(old, "TABLE "+index[1]+" "), "%s would block writers: add CONCURRENTLY", index[0])
	}
}
