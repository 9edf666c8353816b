package pgoncetest_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

// timed is a shop whose inboxes run one function, and note each call.
type timed struct {
	*shop
	*pgoncetest.Harness
	mu    sync.Mutex
	calls []string
}

type handler = func(context.Context, pgx.Tx, inbox.Message) error

func newTimed(t *testing.T) *timed {
	t.Parallel()
	s := newShop(t)
	return &timed{shop: s, Harness: pgoncetest.New(t, s.pool, s.schema)}
}

func (s *timed) bareInbox(name string) *inbox.Inbox {
	logger, _ := testenv.Logger(s.t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: name, Schema: s.schema, Logger: logger})
	require.NoError(s.t, err)
	return in
}

func (s *timed) note(call string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, call)
}

// consume starts a consumer of the topic with its own name.
func (s *timed) consume(name string, handle handler) {
	in := s.bareInbox(name)
	inbox.Handle(in, inbox.AnyType, inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		s.note(m.Type)
		return handle(ctx, tx, m)
	})
	s.Start(in, name)
}

// took returns the calls since the last time.
func (s *timed) took() (calls []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	calls, s.calls = s.calls, nil
	return calls
}

func (s *timed) inTx(do func(context.Context, pgx.Tx) error) {
	require.NoError(s.t, pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error { return do(s.t.Context(), tx) }))
}

func (s *timed) enqueue(events ...outbox.Event) {
	s.inTx(func(ctx context.Context, tx pgx.Tx) error { return s.send(ctx, tx, events...) })
}

func (s *timed) send(ctx context.Context, tx pgx.Tx, events ...outbox.Event) error {
	_, err := s.box.EnqueueMany(ctx, tx, events)
	return err
}

func (s *timed) cancel(e outbox.Event) (inTime bool) {
	s.inTx(func(ctx context.Context, tx pgx.Tx) (err error) {
		inTime, err = s.box.Cancel(ctx, tx, e)
		return err
	})
	return inTime
}

func succeed(context.Context, pgx.Tx, inbox.Message) error { return nil }

func TestAdvanceKeepsTheOrderOfDelaysRetriesAndTicks(t *testing.T) {
	s := newTimed(t)
	timeout := outbox.Event{Topic: "a", Type: "timeout", BizID: "1", Delay: 50 * time.Minute}
	s.consume("a", func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
		if m.Type != "reply" {
			return nil
		}
		_, err := s.box.Cancel(ctx, tx, timeout)
		return errors.Join(err, s.send(ctx, tx, outbox.Event{Topic: "a", Type: "follow-up", Delay: 25 * time.Minute}))
	})
	closed := true
	s.consume("b", func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error {
		if closed {
			closed = false
			return inbox.RetryAfter(40*time.Minute, errors.New("closed"))
		}
		return s.send(ctx, tx, outbox.Event{Topic: "a", Type: "reply"})
	})
	require.NoError(t, s.Advance(s.Now().Truncate(time.Hour).Add(time.Hour).Sub(s.Now())))
	s.inTx(func(ctx context.Context, tx pgx.Tx) error {
		return s.box.Recur(ctx, tx, outbox.Event{Topic: "a", Type: "tick", BizID: "hourly"}, outbox.Recurrence{Cron: "@hourly"})
	})
	s.enqueue(timeout, outbox.Event{Topic: "b", Type: "request"}, outbox.Event{Topic: "a", Type: "last", DeliverAt: time.Now().Add(2 * time.Hour)},
		outbox.Event{Topic: "a", Type: "first", Key: "k", Delay: time.Minute}, outbox.Event{Topic: "a", Type: "second", Key: "k", Delay: time.Minute})

	require.ErrorContains(t, s.Settle(), `inbox b: message`)
	require.Equal(t, []string{"request"}, s.took())
	require.NoError(t, s.Advance(119*time.Minute))
	require.Equal(t, []string{"first", "second", "request", "reply", "tick", "follow-up"}, s.took())
	require.NoError(t, s.Advance(time.Minute))
	require.ElementsMatch(t, []string{"last", "tick"}, s.took())
}

func TestTheShortestWaitsNeedTheClockToMove(t *testing.T) {
	s := newTimed(t)
	s.consume("a", func(_ context.Context, _ pgx.Tx, m inbox.Message) error {
		if m.Type == "soon" {
			return nil
		}
		return errors.New("down")
	})
	s.enqueue(outbox.Event{Topic: "a", Type: "failing"}, outbox.Event{Topic: "a", Type: "soon", Delay: 900 * time.Millisecond})
	// That takes longer than the first retry would wait.
	for began := time.Now(); time.Since(began) < 200*time.Millisecond; {
		require.ErrorContains(t, s.Settle(), "waiting for a retry: down")
	}
	require.Equal(t, []string{"failing"}, s.took())
	require.Error(t, s.Advance(100*time.Millisecond))
	require.Contains(t, s.took(), "failing")
	require.ErrorContains(t, s.Advance(time.Hour), "is parked: down")
	require.Contains(t, s.took(), "soon")
}

func TestAChainRunsAsOftenAsTheTimeAllows(t *testing.T) {
	s := newTimed(t)
	next := outbox.Event{Topic: "a", Type: "poll", Delay: time.Hour}
	s.consume("a", func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error { return s.send(ctx, tx, next) })
	s.enqueue(next)
	require.NoError(t, s.Advance(5*time.Hour))
	require.Len(t, s.took(), 5)

	s.SetLimits(10, 3)
	require.ErrorContains(t, s.Advance(5*time.Hour), `next comes a scheduled event of type "poll"`)
}

func TestAnEndlessChainIsNamed(t *testing.T) {
	s := newTimed(t)
	s.SetLimits(10, 10)
	for from, to := range map[string]string{"ping": "pong", "pong": "ping"} {
		s.consume(from, func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error {
			return s.send(ctx, tx, outbox.Event{Topic: to, Type: to})
		})
	}
	s.enqueue(outbox.Event{Topic: "ping", Type: "serve"})
	require.ErrorContains(t, s.Settle(), `lately those of the types ["ping" "pong"]`)
}

func TestCancelAgreesWithProduction(t *testing.T) {
	s := newTimed(t)
	reminder := func(id string) outbox.Event {
		return outbox.Event{Topic: "orders", Type: "order.unpaid", BizID: id, Delay: time.Hour}
	}
	s.enqueue(reminder("delivered"), reminder("by hand"), reminder("cancelled"), reminder("advanced"))

	m := s.Enqueued(reminder("delivered"))
	for range 2 {
		require.NoError(t, s.Deliver(s.newInbox, m))
	}
	require.False(t, s.cancel(reminder("delivered")))
	s.NotEnqueued(reminder("delivered"))
	s.Enqueued(outbox.Event{Type: "order.unpaid", BizID: "delivered"})

	require.NoError(t, s.Deliver(s.newInbox, inbox.Message{Identity: inbox.Identity{Source: "shop", Type: "order.unpaid", BizID: "by hand", Occurrence: "after:3600s"}}))
	require.False(t, s.cancel(reminder("by hand")))

	m = s.Enqueued(reminder("cancelled"))
	require.True(t, s.cancel(reminder("cancelled")))
	require.NoError(t, s.Deliver(s.newInbox, m), "a test may deliver any message, as if the cancellation had been too late")

	past := outbox.Event{Topic: "orders", Type: "order.unpaid", BizID: "past", DeliverAt: time.Now().Add(-time.Hour)}
	s.enqueue(past)
	require.NoError(t, s.Pump(s.newInbox(), "orders"))
	s.NotEnqueued(outbox.Event{Type: "stock.released", BizID: "past"})
	require.NoError(t, s.Settle())
	require.False(t, s.cancel(past))

	require.NoError(t, s.Advance(time.Hour))
	require.False(t, s.cancel(reminder("advanced")), "it is released though no inbox reads it")
}

func TestSettleReportsAPauseAndAnInvalidRecurringEvent(t *testing.T) {
	s := newTimed(t)
	s.consume("a", succeed)
	operator, err := admin.New(s.pool, admin.Config{Schema: s.schema})
	require.NoError(t, err)
	_, err = s.pool.Exec(t.Context(), fmt.Sprintf(`INSERT INTO %s.inbox_pause (consumer, type, paused_by, reason) VALUES ('a', '', 'me', '')`, s.schema))
	require.NoError(t, err)
	s.enqueue(outbox.Event{Topic: "a", Type: "x"})
	require.ErrorContains(t, s.Advance(time.Hour), "it is paused")
	_, err = operator.Resume(t.Context(), "a", "")
	require.NoError(t, err)
	require.NoError(t, s.Settle())
	require.Equal(t, []string{"x"}, s.took())

	_, err = s.pool.Exec(t.Context(), fmt.Sprintf(`SELECT %s.recur('s', 'a', 'x', 'odd', cron => '61 * * * *')`, s.schema))
	require.NoError(t, err)
	require.ErrorContains(t, s.Advance(time.Hour), `recurring event "odd" of type "x" never ticks`)
}

func TestSettleWaitsForOnParked(t *testing.T) {
	s := newTimed(t)
	logger, _ := testenv.Logger(t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "a", Schema: s.schema, Logger: logger, OnParked: func(ctx context.Context, m inbox.Message, _ string) {
		_, _ = s.pool.Exec(ctx, "SELECT pg_sleep(0.2)") // a slow pager
		s.note(m.Type)
	}})
	require.NoError(t, err)
	inbox.Handle(in, "x", inbox.Raw, func(context.Context, pgx.Tx, inbox.Message, []byte) error { return inbox.Permanent(errors.New("no")) })
	s.Start(in, "a")
	s.enqueue(outbox.Event{Topic: "a", Type: "x"})
	require.ErrorContains(t, s.Settle(), "is parked")
	require.Equal(t, []string{"x"}, s.took())
}
