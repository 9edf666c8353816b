package pgoncetest_test

import (
	"context"
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

// newHarness is the manual's set-up, which uses nothing that a user cannot import.
func newHarness(t *testing.T) (*pgoncetest.Harness, *pgxpool.Pool, string) {
	pool, err := pgxpool.New(t.Context(), os.Getenv("TEST_DATABASE_URL"))
	require.NoError(t, err)
	schema := "test_" + strings.ToLower(rand.Text())
	t.Cleanup(func() {
		defer pool.Close()
		_, err := pool.Exec(context.Background(), "DROP SCHEMA IF EXISTS "+schema+" CASCADE")
		require.NoError(t, err)
	})
	return pgoncetest.New(t, pool, schema), pool, schema
}

func TestTheManualsSetUp(t *testing.T) {
	t.Setenv("TEST_DATABASE_URL", testenv.DatabaseURL(t))
	h, pool, schema := newHarness(t)
	_, err := pool.Exec(t.Context(), "SELECT "+schema+".enqueue('shop', 'orders', 'order.placed', '{}')")
	require.NoError(t, err)
	h.Enqueued(outbox.Event{Type: "order.placed"})
}
