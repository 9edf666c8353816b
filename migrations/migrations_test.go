package migrations_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func count(t *testing.T, pool *pgxpool.Pool, from string) (n int) {
	t.Helper()
	require.NoError(t, pool.QueryRow(t.Context(), "SELECT count(*) FROM "+from).Scan(&n))
	return n
}

func TestPortableTenReplicasMigrateAtOnceBesideTheApplication(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"direct", "pgbouncer"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			direct := testenv.Database(t)
			url := direct
			if route == "pgbouncer" {
				url = testenv.PgBouncer(t, direct)
			}
			pool := testenv.Connect(t, direct)
			db := stdlib.OpenDBFromPool(pool)
			defer func() { require.NoError(t, db.Close()) }()
			own, err := goose.NewProvider(goose.DialectPostgres, db, fstest.MapFS{
				"00007_orders.sql": {Data: []byte("-- +goose Up\nCREATE TABLE orders (id int);")},
			})
			require.NoError(t, err)

			var all errgroup.Group
			all.Go(func() error { _, err := own.Up(t.Context()); return err })
			for range 10 {
				replica := testenv.Connect(t, url+"&pool_max_conns=1&default_query_exec_mode=exec")
				all.Go(func() error { return migrations.Apply(t.Context(), replica, migrations.Config{}) })
			}
			require.NoError(t, all.Wait())

			require.Equal(t, schema.Version, count(t, pool, "pgonce.schema_version WHERE version_id > 0"))
			require.Equal(t, 1, count(t, pool, "goose_db_version WHERE version_id > 0"))
			require.Equal(t, 1, count(t, pool, "goose_db_version WHERE version_id = 7"))
			require.Zero(t, count(t, pool, `pg_locks WHERE locktype = 'advisory'
				AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`))
		})
	}
}

func TestPrintedSQLMakesASchemaThatApplyAccepts(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.Database(t))
	cfg := migrations.Config{Schema: " Order "} // A reserved word, too.
	text, err := migrations.SQL(cfg, 0)
	require.NoError(t, err)
	require.NotContains(t, text, "+goose")
	_, err = pool.Exec(t.Context(), text)
	require.NoError(t, err)

	require.NoError(t, migrations.Apply(t.Context(), pool, cfg))
	require.Equal(t, schema.Version, count(t, pool, `"order".schema_version WHERE version_id > 0`))
	require.Equal(t, 1, count(t, pool, `"order".enqueue(source => 's', topic => 't', type => 'x', payload => '')`))

	rest, err := migrations.SQL(cfg, schema.Version)
	require.NoError(t, err)
	require.Empty(t, rest)
	require.NoError(t, migrations.Apply(t.Context(), pool, migrations.Config{Schema: "user"}))
}

func TestPortableWhateverTheSessionsSettings(t *testing.T) {
	t.Parallel()
	odd := testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings("exec")+"&idle_in_transaction_session_timeout=3s")
	pool, name := testenv.Pool(t), testenv.Schema(t)
	// A rival for the schema's name keeps the migrator waiting, with its lock, for longer than that timeout.
	rival, err := pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = rival.Rollback(t.Context()) }()
	_, err = rival.Exec(t.Context(), "CREATE SCHEMA "+name)
	require.NoError(t, err)

	var migrator errgroup.Group
	migrator.Go(func() error {
		return migrations.Apply(t.Context(), odd, migrations.Config{Schema: name, InboxShards: 2})
	})
	testenv.Eventually(t, "the lock to outlast the timeout", func() bool {
		return count(t, pool, `pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND state_change < now() - interval '4 seconds'
			AND (classid::bigint << 32 | objid::bigint) = hashtextextended('pgonce migrations `+name+`', 0)`) == 1
	})
	require.NoError(t, rival.Rollback(t.Context()))
	require.NoError(t, migrator.Wait())
	require.Equal(t, schema.Version, count(t, pool, name+".schema_version WHERE version_id > 0"))
}

func TestEveryTableCanBeInAPublication(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.Database(t))
	require.NoError(t, migrations.Apply(t.Context(), pool, migrations.Config{}))
	require.NoError(t, migrations.Apply(t.Context(), pool, migrations.Config{InboxShards: 2}))
	// These are the tables that FOR ALL TABLES takes, which only a superuser may ask for.
	rows, _ := pool.Query(t.Context(), `
		SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'pgonce'::regnamespace AND relkind = 'r' AND relpersistence = 'p'`)
	tables, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	require.Subset(t, tables, []string{"pgonce.inbox_1", "pgonce.inbox_archive", "pgonce.outbox_archive"})
	_, err = pool.Exec(t.Context(), "CREATE PUBLICATION everything FOR TABLE "+strings.Join(tables, ", "))
	require.NoError(t, err)
	for _, table := range tables {
		_, err := pool.Exec(t.Context(), "DELETE FROM "+table)
		require.NoError(t, err)
	}
}

func TestOldCodeAcceptsANewerSchema(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	name := testenv.Migrated(t, pool)
	_, err := pool.Exec(t.Context(), fmt.Sprintf("INSERT INTO %s.schema_version (version_id, is_applied) VALUES (%d, true)", name, schema.Version+1))
	require.NoError(t, err)
	require.NoError(t, migrations.Apply(t.Context(), pool, migrations.Config{Schema: name}))
}

func TestBadInputNamesTheFix(t *testing.T) {
	t.Parallel()
	for _, name := range []string{`a"; DROP TABLE x`, "1st", "pg_once", "with-hyphen"} {
		err := migrations.Apply(t.Context(), nil, migrations.Config{Schema: name})
		require.ErrorContains(t, err, "Config.Schema")
		require.ErrorContains(t, err, "letters, digits and underscores")
	}
	_, err := migrations.SQL(migrations.Config{}, schema.Version+1)
	require.ErrorContains(t, err, "there is no version")
}
