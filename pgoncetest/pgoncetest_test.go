package pgoncetest_test

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

type spy struct {
	testing.TB
	failure string
}

func (s *spy) Fatalf(format string, args ...any) {
	s.failure = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

// failure returns the text with which a use of the harness ends its test.
func (s *shop) failure(use func(*pgoncetest.Harness)) string {
	t, done := &spy{TB: s.t}, make(chan struct{})
	go func() {
		defer close(done)
		use(pgoncetest.New(t, s.pool, s.schema))
	}()
	<-done
	return t.failure
}

func TestAssertionsCompareEveryFieldAndShowWhatIsThere(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	h := pgoncetest.New(t, s.pool, s.schema)
	require.NoError(t, s.placeOrder("order-1", `{"n":9007199254740993}`))
	reminder := h.Enqueued(outbox.Event{Occurrence: "after:1800s"})
	h.Enqueued(outbox.Event{DeliverAt: reminder.Time})
	h.Enqueued(outbox.Event{Topic: "orders", Key: "customer", Headers: map[string]string{"tenant": "a"}})
	for _, other := range []outbox.Event{
		{Topic: "x"}, {Type: "x"}, {Key: "x"}, {BizID: "x"}, {Occurrence: "x"}, {ContentType: "x"},
		{Headers: map[string]string{"tenant": "b"}}, {Headers: map[string]string{"absent": ""}},
		{Payload: []byte(`{"n":9007199254740992}`)}, {Payload: []byte("x")}, {Delay: time.Hour}, {DeliverAt: reminder.Time.Add(time.Minute)},
	} {
		h.NotEnqueued(other)
	}

	text := s.failure(func(h *pgoncetest.Harness) { h.Enqueued(outbox.Event{Type: "order.paid", Delay: time.Hour}) })
	require.Contains(t, text, `0 events match, want 1: {Type: "order.paid", Delay: "1h0m0s"}`)
	require.Contains(t, text, `Type: "order.placed"`)
	require.Contains(t, s.failure(func(h *pgoncetest.Harness) { h.Enqueued(outbox.Event{BizID: "order-1"}) }), "2 events match")
	require.Contains(t, s.failure(func(h *pgoncetest.Harness) { h.NotEnqueued(outbox.Event{Key: "customer"}) }), "found 1 events")
}

func TestATombstoneIsNotAnEmptyPayload(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	h := pgoncetest.New(t, s.pool, s.schema)
	_, err := s.pool.Exec(t.Context(), "SELECT "+s.schema+".enqueue('s', 't', 'x', '', 'empty'), "+s.schema+".enqueue_tombstone('s', 't', 'x', 'gone')")
	require.NoError(t, err)
	tombstone := h.Enqueued(outbox.Event{Tombstone: true})
	require.Equal(t, "gone", tombstone.Key)
	require.Nil(t, tombstone.Payload)
	require.Equal(t, []byte{}, h.Enqueued(outbox.Event{Key: "empty"}).Payload)
}

func TestDeliverRacesTwoInstances(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	h := pgoncetest.New(t, s.pool, s.schema)
	var calls atomic.Int64
	var raced atomic.Bool
	s.during = func(ctx context.Context) {
		calls.Add(1)
		for blocked := false; !blocked && pace.Sleep(ctx, 10*time.Millisecond); raced.Store(blocked) {
			_ = s.pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1) > 0)`, s.schema).Scan(&blocked)
		}
	}
	require.NoError(t, h.Deliver(s.newInbox, inbox.Message{Identity: inbox.Identity{Type: "order.placed"}}))
	require.True(t, raced.Load(), "the second instance waited for the first one's claim")
	require.EqualValues(t, 1, calls.Load())
}

func TestDeliverAndPumpSayWhyAMessageWasNotApplied(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	h := pgoncetest.New(t, s.pool, s.schema)
	message := func(typ, body string) inbox.Message {
		return inbox.Message{Identity: inbox.Identity{Type: typ, BizID: body}, Payload: []byte(body)}
	}
	for range 2 {
		require.ErrorContains(t, h.Deliver(s.newInbox, message("order.placed", "early")), "waiting for a retry: the warehouse is closed")
	}
	require.ErrorContains(t, h.Deliver(s.newInbox, message("order.lost", "")), "has no handler")
	lost := message("order.lost", "fine")
	lost.Key = "another"
	require.Error(t, h.Deliver(s.newInbox, lost))
	require.NoError(t, h.Deliver(s.newInbox, message("order.placed", "fine")), "the failure of another type with this biz ID is not its own")

	require.NoError(t, s.placeOrder("order-1", "nonsense"))
	require.NoError(t, s.placeOrder("order-2", "{}"))
	err := h.Pump(s.newInbox(), "orders")
	require.ErrorContains(t, err, `message "order-1" of type "order.placed" is parked: no such SKU`)
	require.ErrorContains(t, err, `message "order-2" of type "order.placed" is held`)
	h.NotEnqueued(outbox.Event{Type: "stock.shipped"})
}

func TestMistakesEndTheTestAndNameTheFix(t *testing.T) {
	t.Parallel()
	s, other := newShop(t), newShop(t)
	other.schema = testenv.Migrated(t, other.pool)
	in, m := s.newInbox(), inbox.Message{Identity: inbox.Identity{Type: "order.placed"}}
	bare, err := inbox.New(s.pool, inbox.Config{Consumer: "bare", Schema: s.schema})
	require.NoError(t, err)
	for want, use := range map[string]func(*pgoncetest.Harness){
		"Message.Type is empty": func(h *pgoncetest.Harness) { _ = h.Deliver(s.newInbox, inbox.Message{}) },
		"same inbox twice":      func(h *pgoncetest.Harness) { _ = h.Deliver(func() *inbox.Inbox { return in }, m) },
		"does not use schema":   func(h *pgoncetest.Harness) { _ = h.Deliver(other.newInbox, m) },
		"no topics":             func(h *pgoncetest.Harness) { _ = h.Pump(in) },
		"inbox is nil":          func(h *pgoncetest.Harness) { _ = h.Pump(nil, "orders") },
		"no handler":            func(h *pgoncetest.Harness) { _ = h.Pump(bare, "orders") },
	} {
		require.Contains(t, s.failure(use), want)
	}
}

func TestEnqueuedShowsTenantAndCauseAsAHandlerGetsThem(t *testing.T) {
	s := newTimed(t)
	s.enqueue(outbox.Event{Topic: "orders", Type: "order.placed", BizID: "1", Tenant: "a"}, outbox.Event{Topic: "orders", Type: "order.placed", BizID: "1", Tenant: "b"})
	placed := s.Enqueued(outbox.Event{Tenant: "b", Key: "1"})
	require.Equal(t, inbox.Identity{Source: "shop", Type: "order.placed", BizID: "1"}.ForTenant("b"), placed.Identity)
	require.NoError(t, s.Deliver(s.newInbox, placed))
	reserved := s.Enqueued(outbox.Event{Type: "stock.reserved", Tenant: "b"})
	require.Equal(t, []string{placed.ID, placed.ID}, []string{reserved.Cause, reserved.Correlation})
}
