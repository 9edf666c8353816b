package migrations_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

func shardsOf(schema string) string {
	return "pg_partition_tree('" + schema + ".inbox') WHERE level = 1"
}

func TestReplicasShardAnEmptyInboxAtOnceKeepingGrantsAndIndexes(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	name := testenv.Migrated(t, pool)
	_, err := pool.Exec(t.Context(), "GRANT INSERT ON "+name+".inbox TO PUBLIC")
	require.NoError(t, err)
	var all errgroup.Group
	for range 5 {
		all.Go(func() error {
			return migrations.Apply(t.Context(), pool, migrations.Config{Schema: name, InboxShards: 4})
		})
	}
	require.NoError(t, all.Wait())
	require.NoError(t, migrations.Apply(t.Context(), pool, migrations.Config{Schema: name}))
	require.ErrorContains(t, migrations.Apply(t.Context(), pool, migrations.Config{Schema: name, InboxShards: 8}), "has 4 shards")
	require.ErrorContains(t, migrations.Apply(t.Context(), pool, migrations.Config{Schema: name, InboxShards: 1}), "use 2 to 64")

	require.Equal(t, 4, count(t, pool, shardsOf(name)))
	require.Equal(t, 2, count(t, pool, "pg_index WHERE indrelid = '"+name+".inbox_3'::regclass"))
	require.Equal(t, 1, count(t, pool, "has_table_privilege('public', '"+name+".inbox', 'INSERT') AS granted WHERE granted"))
}

func TestPrintedSQLShardsTheInbox(t *testing.T) {
	t.Parallel()
	pool, name := testenv.Pool(t), testenv.Schema(t)
	text, err := migrations.SQL(migrations.Config{Schema: name, InboxShards: 2}, 0)
	require.NoError(t, err)
	_, err = pool.Exec(t.Context(), "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE;"+text)
	require.NoError(t, err)
	require.Equal(t, 2, count(t, pool, shardsOf(name)))
}

func TestOnceShardingNeverDropsAClaim(t *testing.T) {
	t.Parallel()
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		pool := testenv.Pool(t)
		name := testenv.Migrated(t, pool)
		claiming, err := pool.Begin(t.Context())
		require.NoError(t, err)
		defer claiming.Rollback(t.Context())
		_, err = claiming.Exec(t.Context(), "SELECT "+name+".claim('stock', 'shop', 'placed', '1')")
		require.NoError(t, err)

		var sharding errgroup.Group
		sharding.Go(func() error {
			return pgx.BeginTxFunc(t.Context(), pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) error {
				_, err := tx.Exec(t.Context(), "SELECT "+name+".shard_inbox(16)")
				return err
			})
		})
		testenv.Eventually(t, "sharding to wait for the claim", func() bool {
			return count(t, pool, "pg_locks WHERE NOT granted AND relation = '"+name+".inbox'::regclass") > 0
		})
		require.NoError(t, claiming.Commit(t.Context()))
		require.ErrorContains(t, sharding.Wait(), "holds claims", level)
		require.Zero(t, count(t, pool, shardsOf(name)))

		page, err := os.ReadFile("../docs/retention.md")
		require.NoError(t, err)
		recipe := regexp.MustCompile("(?s)## Sharding.*?```sql\n(.*?)```").FindSubmatch(page)[1]
		_, err = pool.Exec(t.Context(), strings.ReplaceAll(string(recipe), "pgonce", name))
		require.NoError(t, err)
		require.Equal(t, 16, count(t, pool, shardsOf(name)))
		require.Equal(t, 1, count(t, pool, name+".inbox"))
	}
}
