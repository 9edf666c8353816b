package pgoncetest_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

// payments makes inboxes that call a provider, and then enqueue a receipt.
func (s *timed) payments(policy inbox.Policy, provider func(inbox.Message) error) func() *inbox.Inbox {
	return func() *inbox.Inbox {
		in := s.bareInbox("payments")
		inbox.HandleEffect(in, "charge", inbox.Raw, func(_ context.Context, m inbox.Message, _ []byte) (bool, error) {
			s.note(m.BizID)
			return true, provider(m)
		}, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte, _ bool) error {
			return s.send(ctx, tx, outbox.Event{Topic: "receipts", Type: "receipt", BizID: m.BizID})
		})
		in.SetPolicy("charge", policy)
		return in
	}
}

func charges(n int, key string) (events []outbox.Event) {
	for i := range n {
		events = append(events, outbox.Event{Topic: "charges", Type: "charge", BizID: strconv.Itoa(i), Key: key})
	}
	return events
}

func accept(inbox.Message) error { return nil }

func TestDeliverAndPumpWaitForEffects(t *testing.T) {
	s := newTimed(t)
	newInbox := s.payments(inbox.Policy{PerSecond: 0.01}, func(m inbox.Message) error {
		if m.BizID == "refused" || m.BizID == "flaky" && m.Try < 3 {
			return errors.New("no answer")
		}
		return nil
	})
	s.enqueue(charges(3, "one key")...)
	require.NoError(t, s.Pump(newInbox(), "charges"))
	require.Equal(t, []string{"0", "1", "2"}, s.took())
	s.Enqueued(outbox.Event{Type: "receipt", BizID: "2"})

	require.NoError(t, s.Deliver(newInbox, inbox.Message{Identity: inbox.Identity{Type: "charge", BizID: "flaky"}}))
	s.Enqueued(outbox.Event{Type: "receipt", BizID: "flaky"})
	require.ErrorContains(t, s.Deliver(newInbox, inbox.Message{Identity: inbox.Identity{Type: "charge", BizID: "refused"}}), "waiting for a retry: no answer")
	require.Equal(t, []string{"flaky", "flaky", "flaky", "refused", "refused", "refused"}, s.took())
}

func TestSettleRunsABacklogOfEffectsAndWhatFollows(t *testing.T) {
	s := newTimed(t)
	s.SetLimits(5, 5) // A backlog is no chain.
	s.consume("receipts", succeed)
	s.Start(s.payments(inbox.Policy{Concurrency: 1}, accept)(), "charges")
	s.enqueue(charges(10, "one key")...)
	require.NoError(t, s.Settle())
	require.Len(t, s.took(), 20)
}

func TestARateGoesByTheClockAcrossInstances(t *testing.T) {
	s := newTimed(t)
	newInbox := s.payments(inbox.Policy{PerSecond: 10}, accept)
	s.Start(newInbox(), "charges")
	s.Start(newInbox(), "charges")
	s.enqueue(charges(15, "")...)
	require.NoError(t, s.Settle(), "to wait for a turn is no failure")
	require.Len(t, s.took(), 1)
	require.NoError(t, s.Advance(time.Second))
	require.Len(t, s.took(), 10)
	require.NoError(t, s.Advance(time.Second))
	require.Len(t, s.took(), 4)
}

func TestSettleFindsAFailureBehindManyThatWaitForTheirTurn(t *testing.T) {
	s := newTimed(t)
	s.Start(s.payments(inbox.Policy{PerSecond: 1, GroupBy: inbox.ByTenant}, func(m inbox.Message) error {
		if m.Tenant == "broke" {
			return errors.New("declined")
		}
		return nil
	})(), "charges")
	last := charges(1, "")[0]
	last.Tenant = "broke"
	s.enqueue(append(charges(30, ""), last)...)
	require.ErrorContains(t, s.Settle(), "declined")
}

func TestABreakerProbesByTheClock(t *testing.T) {
	s := newTimed(t)
	var up atomic.Bool
	s.Start(s.payments(inbox.Policy{BreakAfter: 2, Concurrency: 1, MaxAttempts: 3}, func(inbox.Message) error {
		if up.Load() {
			return nil
		}
		return errors.New("down")
	})(), "charges")
	s.enqueue(charges(5, "")...)
	require.Error(t, s.Settle())
	require.Len(t, s.took(), 2)
	require.Error(t, s.Advance(21*time.Second))
	require.InDelta(t, 10, len(s.took()), 1, "one probe in two seconds")
	up.Store(true)
	require.NoError(t, s.Advance(4*time.Second))
	require.Len(t, s.took(), 5)
}

func TestMessagesExpireByTheClock(t *testing.T) {
	s := newTimed(t)
	s.enqueue(outbox.Event{Topic: "charges", Type: "charge", BizID: "stale"})
	require.NoError(t, s.Advance(2*time.Hour))
	s.Start(s.payments(inbox.Policy{ExpireAfter: time.Hour}, func(inbox.Message) error {
		return inbox.RetryAfter(25*time.Minute, errors.New("later"))
	})(), "charges")
	s.enqueue(outbox.Event{Topic: "charges", Type: "charge", BizID: "put off"})
	err := s.Advance(3 * time.Hour)
	require.ErrorContains(t, err, `"stale" of type "charge" is parked`)
	require.ErrorContains(t, err, `"put off" of type "charge" is parked`)
	require.Equal(t, slices.Repeat([]string{"put off"}, 3), s.took())
}

func TestADeadInstancesLeaseEndsByTheClock(t *testing.T) {
	s := newTimed(t)
	s.Start(s.payments(inbox.Policy{PerSecond: 1}, accept)(), "charges")
	s.enqueue(charges(2, "")...)
	require.NoError(t, s.Settle())
	_, err := s.pool.Exec(t.Context(), "UPDATE "+s.schema+".inbox_aside SET lease = 1, retry_at = now() + interval '10 minutes'")
	require.NoError(t, err)
	require.NoError(t, s.Advance(9*time.Minute))
	require.Equal(t, []string{"0"}, s.took())
	require.NoError(t, s.Advance(time.Minute))
	require.Equal(t, []string{"1"}, s.took())
}

func TestASagaGetsStuckTimesOutAndExpiresByTheClock(t *testing.T) {
	s := newTimed(t)
	begun := event.JSON("trips", "begun", event.Options[string]{Key: func(id string) string { return id }})
	in := s.bareInbox("trips")
	trip := saga.New(in, s.box, "trip", saga.Options[struct{}]{StuckAfter: time.Hour, Retention: 24 * time.Hour})
	saga.Start(trip, begun, func(step *saga.Step[struct{}], _ string) error {
		step.SetDeadline("payment", 3*time.Hour)
		return nil
	})
	saga.OnDeadline(trip, "payment", func(step *saga.Step[struct{}]) error { return step.Fail("unpaid") })
	s.Start(in, "trips", "saga.trip")
	s.inTx(func(ctx context.Context, tx pgx.Tx) error {
		_, err := begun.Enqueue(ctx, tx, s.box, "1")
		return err
	})
	statusAfter := func(d time.Duration) (status string) {
		require.NoError(t, s.Advance(d))
		require.NoError(t, s.pool.QueryRow(t.Context(), "SELECT status FROM "+s.schema+".saga").Scan(&status))
		return status
	}
	require.Equal(t, "running", statusAfter(2*time.Hour))
	operator, err := admin.New(s.pool, admin.Config{Schema: s.schema})
	require.NoError(t, err)
	status, err := operator.Status(t.Context())
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(status.Verdict.Problems, func(p admin.Problem) bool { return p.Kind == "saga_stuck" }), status.Verdict.Problems)
	require.Equal(t, "failed", statusAfter(time.Hour))
	require.Equal(t, "failed", statusAfter(23*time.Hour))
	require.Equal(t, "expired", statusAfter(2*time.Hour))
}
