package pgoncetest_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

type report struct{ Of string }

var reportDue = event.JSON("reports", "report.due", event.Options[report]{})

func TestATypedEventRecursForEachTenantUntilItIsStopped(t *testing.T) {
	s := newTimed(t)
	in := s.bareInbox("reports")
	reportDue.Handle(in, func(_ context.Context, _ pgx.Tx, m inbox.Message, r report) error {
		s.note(m.Tenant + " " + r.Of + " " + m.DueAt().Format(time.TimeOnly))
		return nil
	})
	s.Start(in, "reports")
	require.NoError(t, s.Advance(30*24*time.Hour))
	declare := func() {
		for _, tenant := range []string{"a", "b"} {
			s.inTx(func(ctx context.Context, tx pgx.Tx) error {
				return reportDue.Recur(outbox.WithTenant(ctx, tenant), tx, s.box, "daily", report{"Käse"}, outbox.Recurrence{Cron: "0 9 * * *", TimeZone: "Asia/Tokyo"})
			})
		}
	}
	for range 2 {
		declare()
		require.NoError(t, s.Advance(24*time.Hour))
		require.ElementsMatch(t, []string{"a Käse 00:00:00", "b Käse 00:00:00"}, s.took())
	}
	for _, want := range []bool{true, false} {
		s.inTx(func(ctx context.Context, tx pgx.Tx) error {
			found, err := reportDue.StopRecurring(outbox.WithTenant(ctx, "a"), tx, s.box, "daily")
			require.Equal(t, want, found)
			return err
		})
	}
	require.NoError(t, s.Advance(24*time.Hour))
	require.Equal(t, []string{"b Käse 00:00:00"}, s.took())
}

func TestLoudAHandlerThatSchedulesItselfAgainIsWarned(t *testing.T) {
	s := newTimed(t)
	logger, logs := testenv.Logger(t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "a", Schema: s.schema, Logger: logger})
	require.NoError(t, err)
	repeats := map[string]outbox.Event{
		"delay":    {Delay: time.Hour},
		"fraction": {Delay: time.Hour + 1500*time.Microsecond},
		"time":     {DeliverAt: time.Now().Add(time.Hour)},
		"named":    {Delay: time.Hour, Occurrence: "next"},
		"counted":  {Delay: time.Hour},
	}
	again := func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		e := repeats[m.BizID]
		if e.Topic, e.Type, e.BizID = "a", "poll", m.BizID; m.BizID == "counted" {
			e.Occurrence = m.Occurrence + "+"
		}
		return s.send(ctx, tx, e)
	}
	inbox.Handle(in, "poll", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, payload []byte) error {
		s.note(m.BizID)
		return again(ctx, tx, m, payload)
	})
	typed := event.JSON("a", "typed", event.Options[string]{Key: strings.ToLower, OncePer: strings.ToLower})
	typed.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, v string) error {
		s.note(v)
		_, err := typed.Enqueue(ctx, tx, s.box, v, event.After(time.Hour))
		return err
	})
	s.Start(in, "a")
	s.inTx(func(ctx context.Context, tx pgx.Tx) error {
		for name := range repeats {
			require.NoError(t, again(ctx, tx, inbox.Message{Identity: inbox.Identity{BizID: name}}, nil))
		}
		_, err := typed.Enqueue(ctx, tx, s.box, "typed", event.After(time.Hour))
		return err
	})
	require.NoError(t, s.Advance(150*time.Minute))
	require.ElementsMatch(t, strings.Fields("delay fraction time named counted counted typed typed"), s.took())
	require.Equal(t, 4, strings.Count(logs.String(), "declare a recurring event with Outbox.Recur, or give each one an Event.Occurrence"))
}
