package pgoncetest_test

import (
	"context"
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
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

type Order struct {
	ID    string
	Cents int
}

var (
	byID        = func(o Order) string { return o.ID }
	OrderPlaced = event.JSON("orders", "order.placed", event.Options[Order]{Key: byID, OncePer: byID})
	InvoiceDue  = event.JSON("invoices", "invoice.due", event.Options[Order]{Key: byID})
)

func TestTheManualsExample(t *testing.T) {
	t.Setenv("TEST_DATABASE_URL", testenv.DatabaseURL(t))

	h, pool, schema := newHarness(t)
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: schema})
	require.NoError(t, err)
	in, err := inbox.New(pool, inbox.Config{Consumer: "billing", Schema: schema})
	require.NoError(t, err)
	OrderPlaced.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		_, err := InvoiceDue.Enqueue(ctx, tx, box, o)
		return err
	})
	h.Start(in, "orders")

	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
		_, err := OrderPlaced.Enqueue(t.Context(), tx, box, Order{ID: "order-1", Cents: 1200})
		return err
	}))
	require.NoError(t, h.Settle())

	invoiced, err := InvoiceDue.Decode(h.Enqueued(outbox.Event{Type: InvoiceDue.Type()}))
	require.NoError(t, err)
	require.Equal(t, 1200, invoiced.Cents)
}
