// Package brokertest holds the test that the modules for other brokers share.
package brokertest

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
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

// Programs runs a module's relay and its example consumer, with one more variable in
// their environment. It checks what the relay serves and what doctor says. It kills the consumer with a message in
// flight, and expects its successor to complete each key, once and in order.
func Programs(t *testing.T, broker, variable string) {
	ctx, database := t.Context(), testenv.Database(t)
	pool := testenv.Connect(t, database)
	module, addr := "github.com/pgonce/pgonce/"+strings.ToLower(broker), stack.FreeAddr()
	env := []string{"DATABASE_URL=" + database, "ADMIN_ADDR=" + addr, variable}
	start := func(program string, args ...string) *stack.Process {
		return testenv.Start(t, stack.Command{Path: testenv.Build(t, module+"/"+program), Args: args, Env: env})
	}
	command := func(args ...string) string {
		cmd := exec.CommandContext(ctx, testenv.Build(t, module+"/cmd/relay"), args...) //nolint:gosec // The test's own program.
		cmd.Env = env
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return string(output)
	}
	numbers := func(query string, args ...any) []int {
		rows, _ := pool.Query(ctx, query, args...)
		found, err := pgx.CollectRows(rows, pgx.RowTo[int])
		require.NoError(t, err)
		return found
	}
	command("migrate")
	_, err := pool.Exec(ctx, enqueueSQL, 1, events)
	require.NoError(t, err)
	obstacle, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer obstacle.Rollback(context.Background())
	_, err = obstacle.Exec(ctx, obstructSQL, fatal)
	require.NoError(t, err)

	relay, doomed := start("cmd/relay", "run"), start("example/consumer")
	testenv.Eventually(t, "the consumer to reach the obstacle", func() bool {
		return numbers(obstructedSQL)[0] > 0 && numbers(`SELECT count(*) FROM pgonce.inbox`)[0] > 0
	})
	doomed.Kill()
	require.NoError(t, obstacle.Rollback(ctx))
	successor := start("example/consumer")
	testenv.Eventually(t, "every event", func() bool { return len(numbers(receivedSQL)) >= events })

	require.Contains(t, command("doctor"), broker+" answers")
	require.Contains(t, command("status"), "watch "+broker+"'s queues")
	for path, want := range map[string]string{"/healthz": "ok", "/readyz": "ready", "/metrics": "pgonce_", "/": "<html"} {
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+path, nil)
		request.Close = true
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		body, err := io.ReadAll(response.Body)
		require.NoError(t, errors.Join(err, response.Body.Close()))
		require.Equal(t, http.StatusOK, response.StatusCode, "%s: %s", path, body)
		require.Contains(t, string(body), want, path)
	}

	stopping, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	require.NoError(t, successor.Stop(stopping))
	require.NoError(t, relay.Stop(stopping))
	require.Equal(t, numbers(expectedSQL, events), numbers(receivedSQL))
}
