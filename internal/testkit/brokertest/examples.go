// Package brokertest holds the test that the modules for other brokers share.
package brokertest

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

const (
	events, fatal = 200, 100

	enqueueSQL = `SELECT pgonce.enqueue(source => 'shop', topic => 'orders', type => 'order.placed', payload => '{}',
		key => (n % 4)::text, biz_id => n::text) FROM generate_series($1::int, $2::int) AS n`
	receivedSQL = `SELECT biz_id::int FROM received ORDER BY key, seq`
	expectedSQL = `SELECT n FROM generate_series(1, $1::int) AS n ORDER BY n % 4, n`
	// An uncommitted claim stops the consumer at that event.
	obstructSQL   = `SELECT pgonce.claim('example', 'shop', 'order.placed', $1::int::text)`
	obstructedSQL = `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'`
)

// Examples runs the programs relay and consumer under an import path, with one
// more variable in their environment. It kills the consumer with a message in
// flight, and expects its successor to complete each key, once and in order.
func Examples(t *testing.T, importPath, variable string) {
	ctx, database := t.Context(), testenv.Database(t)
	pool := testenv.Connect(t, database)
	start := func(program string) *stack.Process {
		return testenv.Start(t, stack.Command{Path: testenv.Build(t, importPath+"/"+program), Env: []string{"DATABASE_URL=" + database, variable}})
	}
	numbers := func(query string, args ...any) []int {
		rows, _ := pool.Query(ctx, query, args...)
		found, err := pgx.CollectRows(rows, pgx.RowTo[int])
		require.NoError(t, err)
		return found
	}
	require.NoError(t, migrations.Apply(ctx, pool, migrations.Config{}))
	_, err := pool.Exec(ctx, enqueueSQL, 1, events)
	require.NoError(t, err)
	obstacle, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer obstacle.Rollback(context.Background())
	_, err = obstacle.Exec(ctx, obstructSQL, fatal)
	require.NoError(t, err)

	relay, doomed := start("relay"), start("consumer")
	testenv.Eventually(t, "the consumer to reach the obstacle", func() bool {
		return numbers(obstructedSQL)[0] > 0 && numbers(`SELECT count(*) FROM pgonce.inbox`)[0] > 0
	})
	doomed.Kill()
	require.NoError(t, obstacle.Rollback(ctx))
	successor := start("consumer")
	testenv.Eventually(t, "every event", func() bool { return len(numbers(receivedSQL)) >= events })

	stopping, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	require.NoError(t, successor.Stop(stopping))
	require.NoError(t, relay.Stop(stopping))
	require.Equal(t, numbers(expectedSQL, events), numbers(receivedSQL))
}
