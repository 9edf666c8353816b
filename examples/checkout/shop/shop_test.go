package shop_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/examples/checkout/shop"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// services is the shop on one database. Only orders runs at first.
type services struct {
	*pgoncetest.Harness
	t    *testing.T
	pool *pgxpool.Pool
	box  *outbox.Outbox
	bank shop.Bank
}

func newServices(t *testing.T) *services {
	s := &services{t: t, pool: testenv.Connect(t, testenv.Database(t))}
	s.Harness = pgoncetest.New(t, s.pool, "")
	_, err := s.pool.Exec(t.Context(), shop.Tables)
	require.NoError(t, err)
	s.box, err = outbox.New(outbox.Config{Source: "shop"})
	require.NoError(t, err)
	in := s.inbox("orders")
	shop.Checkout(in, s.box, 15*time.Minute)
	s.Start(in, shop.OrdersTopic, shop.RepliesTopic, shop.DeadlinesTopic)
	return s
}

func (s *services) inbox(name string) *inbox.Inbox {
	log, _ := testenv.Logger(s.t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: name, Logger: log})
	require.NoError(s.t, err)
	return in
}

func (s *services) warehouse() *inbox.Inbox {
	in := s.inbox("warehouse")
	shop.Warehouse(in, s.box)
	return in
}

func (s *services) payments() *inbox.Inbox {
	in := s.inbox("payments")
	shop.Payments(in, s.box, s.bank.Transfer)
	return in
}

func (s *services) place(o shop.Order) {
	o.SKU, o.Cents = "sku-0", 1200
	require.NoError(s.t, pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error { return shop.Place(s.t.Context(), tx, s.box, o) }))
}

func (s *services) requireBalanced(want map[string]int) {
	s.t.Helper()
	byStatus, err := shop.Audit(s.t.Context(), s.pool, s.pool, &s.bank, "")
	require.NoError(s.t, err)
	require.Equal(s.t, want, byStatus)
}

func TestEachOrderIsShippedOrUndone(t *testing.T) {
	t.Parallel()
	s := newServices(t)
	s.Start(s.warehouse(), shop.WarehouseTopic)
	s.Start(s.payments(), shop.PaymentsTopic)
	s.place(shop.Order{ID: "1", Quantity: 2, Address: "here"})
	s.place(shop.Order{ID: "2", Quantity: 1_000_000, Address: "here"})
	s.place(shop.Order{ID: "3", Quantity: 2, Address: "here", Card: shop.DeclinedCard})
	s.place(shop.Order{ID: "4", Quantity: 2})
	require.NoError(t, s.Advance(time.Hour))
	s.requireBalanced(map[string]int{"shipped": 1, "cancelled: out of stock": 1, "cancelled: card declined": 1, "cancelled: no address": 1})

	_, _ = s.bank.Transfer(t.Context(), "a second charge", shop.Order{ID: "1"}, 1200)
	_, err := shop.Audit(t.Context(), s.pool, s.pool, &s.bank, "")
	require.ErrorContains(t, err, "order 1 is shipped, with {Reserved:2 Parcels:1 Cents:2400}")
}

func TestAChargeThatLandsAfterTheTimeoutIsRefunded(t *testing.T) {
	t.Parallel()
	s := newServices(t)
	s.Start(s.warehouse(), shop.WarehouseTopic)
	s.place(shop.Order{ID: "1", Quantity: 2, Address: "here"})
	require.NoError(t, s.Advance(16*time.Minute)) // while payments is down
	s.Enqueued(outbox.Event{Type: "stock.release"})

	s.Start(s.payments(), shop.PaymentsTopic)
	require.NoError(t, s.Settle())
	s.Enqueued(outbox.Event{Type: "card.refund"})
	s.requireBalanced(map[string]int{"cancelled: timed out": 1})
}

func TestAReservationAndAParcelAfterTheTimeoutAreUndone(t *testing.T) {
	t.Parallel()
	s := newServices(t)
	s.Start(s.payments(), shop.PaymentsTopic)
	s.place(shop.Order{ID: "late parcel", Quantity: 2, Address: "here"})
	require.NoError(t, s.Settle())
	require.NoError(t, s.Pump(s.warehouse(), shop.WarehouseTopic)) // It reserves, and then goes down.
	s.place(shop.Order{ID: "late reservation", Quantity: 3, Address: "here"})
	require.NoError(t, s.Advance(16*time.Minute))

	s.Start(s.warehouse(), shop.WarehouseTopic)
	require.NoError(t, s.Settle())
	s.Enqueued(outbox.Event{Type: "parcel.recall"})
	s.Enqueued(outbox.Event{Type: "stock.release", Key: "late reservation"})
	s.requireBalanced(map[string]int{"cancelled: timed out": 2})
}

func TestARefusedRefundIsParked(t *testing.T) {
	t.Parallel()
	s := newServices(t)
	payments := s.inbox("payments")
	shop.Payments(payments, s.box, func(_ context.Context, _ string, _ shop.Order, cents int) (bool, error) { return cents > 0, nil })
	s.Start(payments, shop.PaymentsTopic)
	s.Start(s.warehouse(), shop.WarehouseTopic)
	s.place(shop.Order{ID: "no address", Quantity: 2})
	require.ErrorContains(t, s.Settle(), "is parked: the provider has refused the refund")
}

func TestAnOrderNeedsAQuantityAndAPrice(t *testing.T) {
	t.Parallel()
	s := newServices(t)
	for _, o := range []shop.Order{{ID: "1", Quantity: -1, Cents: 100}, {ID: "2", Quantity: 1, Cents: -100}, {ID: "3"}} {
		err := pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error { return shop.Place(t.Context(), tx, s.box, o) })
		require.ErrorContains(t, err, "must be at least 1")
	}
}
