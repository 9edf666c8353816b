package pgoncetest_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// shop is an application under test. A placed order is reserved, and a reserved one shipped.
type shop struct {
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
	box    *outbox.Outbox
	// during runs in each handler.
	during func(context.Context)
}

func newShop(t *testing.T) *shop {
	s := &shop{t: t, pool: testenv.Pool(t), schema: testenv.Schema(t), during: func(context.Context) {}}
	var err error
	s.box, err = outbox.New(outbox.Config{Source: "shop", Schema: s.schema})
	require.NoError(t, err)
	return s
}

func (s *shop) placeOrder(id, body string) error {
	return pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error {
		_, err := s.box.EnqueueMany(s.t.Context(), tx, []outbox.Event{
			{Topic: "orders", Type: "order.placed", BizID: id, Key: "customer", Payload: []byte(body), Headers: map[string]string{"tenant": "a"}},
			{Topic: "orders", Type: "order.unpaid", BizID: id, Delay: 30 * time.Minute},
		})
		if err == nil && body == "" {
			return errors.New("the order is empty")
		}
		return err
	})
}

func (s *shop) newInbox() *inbox.Inbox {
	logger, _ := testenv.Logger(s.t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "stock", Schema: s.schema, Logger: logger})
	require.NoError(s.t, err)
	reply := func(typ string) func(context.Context, pgx.Tx, inbox.Message, []byte) error {
		return func(ctx context.Context, tx pgx.Tx, m inbox.Message, body []byte) error {
			s.during(ctx)
			switch string(body) {
			case "nonsense":
				return inbox.Permanent(errors.New("no such SKU"))
			case "early":
				return inbox.RetryAfter(time.Hour, errors.New("the warehouse is closed"))
			}
			_, err := s.box.Enqueue(ctx, tx, outbox.Event{Topic: "stock", Type: typ, BizID: m.BizID})
			return err
		}
	}
	inbox.Handle(in, "order.placed", inbox.Raw, reply("stock.reserved"))
	inbox.Handle(in, "order.unpaid", inbox.Raw, reply("stock.released"))
	inbox.Handle(in, "stock.reserved", inbox.Raw, reply("stock.shipped"))
	in.Ignore("stock.shipped")
	in.Ignore("stock.released")
	return in
}

func TestAnOrderFromEndToEnd(t *testing.T) {
	t.Parallel()
	shop := newShop(t)
	h := pgoncetest.New(t, shop.pool, shop.schema)

	require.NoError(t, shop.placeOrder("order-1", `{"sku": "A", "quantity": 2}`))
	placed := h.Enqueued(outbox.Event{Type: "order.placed", BizID: "order-1", Payload: []byte(`{"quantity":2,"sku":"A"}`)})

	require.Error(t, shop.placeOrder("order-2", ""))
	h.NotEnqueued(outbox.Event{BizID: "order-2"})

	require.NoError(t, h.Deliver(shop.newInbox, placed))
	h.Enqueued(outbox.Event{Type: "stock.reserved"})

	require.NoError(t, shop.placeOrder("order-3", `{}`))

	require.NoError(t, h.Pump(shop.newInbox(), "orders", "stock"))
	h.Enqueued(outbox.Event{Type: "stock.shipped", BizID: "order-3"})

	h.Enqueued(outbox.Event{Type: "stock.reserved", BizID: "order-1"})
	h.NotEnqueued(outbox.Event{Type: "stock.released"})

	reminder := h.Enqueued(outbox.Event{Type: "order.unpaid", BizID: "order-1", Delay: 30 * time.Minute})
	require.NoError(t, h.Deliver(shop.newInbox, reminder))

	h.Enqueued(outbox.Event{Type: "stock.released"})
}

func TestAnUnpaidOrderIsReleased(t *testing.T) {
	t.Parallel()
	shop := newShop(t)
	h := pgoncetest.New(t, shop.pool, shop.schema)

	h.Start(shop.newInbox(), "orders", "stock")
	require.NoError(t, shop.placeOrder("order-1", `{}`))
	require.NoError(t, h.Settle())
	h.Enqueued(outbox.Event{Type: "stock.shipped"})

	require.NoError(t, h.Advance(29*time.Minute))
	h.NotEnqueued(outbox.Event{Type: "stock.released"})
	require.NoError(t, h.Advance(time.Minute))
	h.Enqueued(outbox.Event{Type: "stock.released"})
}
