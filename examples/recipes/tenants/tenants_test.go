package tenants_test

import (
	_ "embed"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/examples/recipes/tenants"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

//go:embed schema.sql
var tables string

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEachHandlerSeesOnlyItsTenantsRows(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), testenv.Connect(t, testenv.Database(t))
	var exempt bool
	require.NoError(t, pool.QueryRow(ctx, `SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user`).Scan(&exempt))
	if exempt { // No policy applies to the role that the tests were given.
		pool = testenv.Connect(t, testenv.OwnPostgres(t).URL())
	}
	h := pgoncetest.New(t, pool, "")
	_, err := pool.Exec(ctx, tables)
	require.NoError(t, err)
	box, err := outbox.New(outbox.Config{Source: "billing"})
	require.NoError(t, err)
	logger, _ := testenv.Logger(t)
	in, err := inbox.New(pool, inbox.Config{Consumer: "ledger", SharedTransaction: 10, Logger: logger})
	require.NoError(t, err)
	tenants.Register(in)

	var events []outbox.Event
	add := func(tenant, typ string, n int) {
		e, err := outbox.JSON(outbox.Event{Topic: "invoices", Type: typ, BizID: strconv.Itoa(n), Tenant: tenant}, tenants.Invoice{Number: strconv.Itoa(n)})
		require.NoError(t, err)
		events = append(events, e)
	}
	// Both tenants have the same numbers. Each pays every other one, and never the same as the other.
	want := map[string][]string{}
	for n := 1001; n <= 1040; n++ {
		payer := []string{"acme", "globex"}[n%2]
		add("acme", "invoice.issued", n)
		add("globex", "invoice.issued", n)
		add(payer, "invoice.paid", n)
		want[payer] = append(want[payer], strconv.Itoa(n))
	}
	add("", "invoice.issued", 1001)
	require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := box.EnqueueMany(ctx, tx, events)
		return err
	}))
	require.EqualError(t, h.Pump(in, "invoices"), `message "1001" of type "invoice.issued" is parked: the event has no tenant`)

	for tenant, issued := range map[string]int{"acme": 40, "globex": 40, "": 0} {
		var count int
		var paid []string
		require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `SELECT set_config('app.tenant', $1, true)`, tenant); err != nil {
				return err
			}
			return tx.QueryRow(ctx, `SELECT count(*), array_agg(number ORDER BY number) FILTER (WHERE paid) FROM invoices`).Scan(&count, &paid)
		}))
		require.Equal(t, issued, count, tenant)
		require.Equal(t, want[tenant], paid, tenant)
	}
}
