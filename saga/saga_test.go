package saga_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

func TestAFinishedSagaCompensatesNothingAndLeavesNoDeadline(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.apply(planned, "rome", "plan")
	a.apply(booked, "rome", "hotel")
	g := a.saga("rome")
	assert.Equal(t, []string{"running", "after booked", "payment"}, []string{g.Status, g.Step, g.Deadlines[0].Name})
	assert.WithinDuration(t, g.StartedAt.Add(time.Hour), g.Deadlines[0].DueAt, time.Minute)

	a.apply(paid, "rome", "")
	a.NotEnqueued(outbox.Event{Topic: "saga.trip"})
	assert.Equal(t, "completed", a.saga("rome").Status)
	assert.Equal(t, []string{"plan", "hotel"}, a.seen("rome"))
	assert.Equal(t, []string{"begin"}, a.commands())
}

func TestCompensationsGoOutNewestFirstAfterTheStepsOwnEvents(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.enqueue(planned, "rome", "")
	for _, thing := range []string{"flight", "hotel", "car"} {
		a.enqueue(booked, "rome", thing)
	}
	a.apply(abandoned, "rome", "")
	assert.Equal(t, []string{"begin", "apologize", "cancel car", "cancel hotel", "cancel flight"}, a.commands())
	assert.Len(t, a.texts(`SELECT DISTINCT biz_id FROM {schema}.outbox WHERE topic = 'commands'`), 5, "no consumer may take one for another's duplicate")
	assert.Equal(t, "failed: abandoned", a.saga("rome").History[4].Detail)
}

func TestASuccessAfterTheDeadlineIsCompensated(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.enqueue(planned, "rome", "")
	a.enqueue(booked, "rome", "hotel")
	require.NoError(t, a.Advance(59*time.Minute))
	assert.Equal(t, "running", a.saga("rome").Status)
	require.NoError(t, a.Advance(2*time.Minute))
	a.apply(paid, "rome", "")
	a.apply(booked, "rome", "car") // It has no function from OnLate.

	assert.Equal(t, "failed", a.saga("rome").Status)
	assert.Equal(t, []string{"begin", "cancel hotel", "refund"}, a.commands())
	assert.Equal(t, []string{"start", "step", "deadline", "late", "unhandled"}, a.history("rome"))
	assert.Contains(t, a.logs.String(), "came after the saga had failed")
}

func TestARepeatedReplyDoesNotUndoACompletedSaga(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.apply(planned, "rome", "")
	a.apply(paid, "rome", "")
	a.apply(paid, "rome", "")
	assert.Equal(t, []string{"begin"}, a.commands())
	assert.Equal(t, []string{"start", "step", "unhandled"}, a.history("rome"))
	assert.Contains(t, a.logs.String(), "came after the saga had completed")
}

func TestRunRefusesASourceWithoutTheRepliesTopic(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	err := a.with(defineTrip).Run(t.Context(), inbox.FromOutbox(a.pool, "trips", "saga.trip"))
	require.ErrorContains(t, err, `does not read topic "payments", which carries event "paid" of saga trip`)
}

func TestADeadlineThatHasGoneOutDoesNothingOnceClearedOrReplaced(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	define := func(g *saga.Saga[trip]) {
		saga.Start(g, planned, func(s *step, _ note) error { s.SetDeadline("d", time.Hour); return nil })
		saga.On(g, booked, func(s *step, n note) error {
			switch n.Text {
			case "clear":
				s.ClearDeadline("d")
			case "replace":
				s.SetDeadline("d", time.Hour)
			case "finish":
				return s.Finish()
			}
			return nil
		})
		saga.OnDeadline(g, "d", func(s *step) error { return s.Fail("") })
	}
	source := a.run(a.with(define))
	want := map[string]string{"clear": "running", "replace": "running", "finish": "completed"}
	for id := range want {
		require.NoError(t, <-source.give(planned, id, ""))
	}
	// A relay releases the deadlines, but the replies overtake them.
	a.exec(`WITH due AS (DELETE FROM {schema}.outbox_scheduled RETURNING *)
		INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, occurrence, payload)
		SELECT id, source, topic, type, key, biz_id, occurrence, payload FROM due`)
	for id := range want {
		require.NoError(t, <-source.give(booked, id, id))
	}
	a.Start(a.with(define), topics...)
	require.NoError(t, a.Settle())
	for id, status := range want {
		assert.Equal(t, status, a.saga(id).Status)
		assert.Equal(t, []string{"start", "step", "stale deadline"}, a.history(id))
	}
	require.NoError(t, a.Advance(2*time.Hour))
	assert.Equal(t, []string{"replace"}, a.texts(`SELECT id FROM {schema}.saga WHERE status = 'failed'`))
}

func TestAnEventBeforeTheStartWaitsWithoutHoldingItsKey(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.apply(booked, "rome", "hotel")
	a.apply(booked, "rome", "car")
	g := a.saga("rome")
	assert.Equal(t, "unstarted", g.Status)
	assert.Equal(t, []string{"booked", "booked"}, g.Early)

	a.apply(planned, "rome", "plan") // on the same topic and key
	assert.Equal(t, []string{"plan", "hotel", "car"}, a.seen("rome"))
	assert.Equal(t, []string{"early", "early", "start", "step", "step"}, a.history("rome"))

	// An early event may end the saga, and make the next one late.
	a.apply(abandoned, "oslo", "")
	a.apply(paid, "oslo", "")
	a.apply(planned, "oslo", "")
	assert.Equal(t, []string{"begin", "begin", "apologize", "refund"}, a.commands())
	a.NotEnqueued(outbox.Event{Topic: "saga.trip", Key: "oslo"})
}

func TestAStepSendsTheSameEventsWhetherOrNotItsEventWasEarly(t *testing.T) {
	t.Parallel()
	var sent [2][]string
	for early := range sent {
		a := newAgency(t)
		source := a.run(a.with(defineTrip))
		kinds := []event.Kind[note]{planned, booked}
		for _, kind := range []event.Kind[note]{kinds[early], kinds[1-early], abandoned} {
			require.NoError(t, <-source.give(kind, "rome", kind.Type()))
		}
		sent[early] = a.texts(`SELECT biz_id FROM {schema}.outbox WHERE topic = 'commands' ORDER BY position`)
	}
	assert.Len(t, sent[0], 3)
	assert.Equal(t, sent[0], sent[1])
}

func TestASecondStartResetsNothing(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.apply(planned, "rome", "first")
	a.apply(planned, "rome", "second")
	a.apply(paid, "rome", "")
	a.apply(planned, "rome", "third")
	assert.Equal(t, []string{"first"}, a.seen("rome"))
	assert.Equal(t, []string{"start", "unhandled", "step", "unhandled"}, a.history("rome"))
	assert.Contains(t, a.logs.String(), "second start")
}

func TestStepsNeverOverlapEvenBeforeTheRowExists(t *testing.T) {
	t.Parallel()
	for _, isolation := range []string{"read%20committed", "repeatable%20read"} {
		t.Run(isolation, func(t *testing.T) {
			t.Parallel()
			a := newAgencyOn(t, testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns=8&default_transaction_isolation="+isolation))
			var inside atomic.Int32
			add := func(s *step, n note) error {
				assert.EqualValues(t, 1, inside.Add(1))
				defer inside.Add(-1)
				s.State.Seen = append(s.State.Seen, n.Text)
				_, err := s.Tx().Exec(s.Context(), `SELECT pg_sleep(0.002)`)
				return err
			}
			define := func(g *saga.Saga[trip]) {
				for _, kind := range []event.Kind[note]{planned, paid} {
					saga.Start(g, kind, add)
					saga.On(g, kind, add)
				}
			}
			first, second := a.run(a.with(define)), a.run(a.with(define))
			for i := range 5 {
				id := fmt.Sprint("trip-", i)
				for _, done := range []<-chan error{
					first.give(planned, id, "a"), second.give(paid, id, "b"), first.give(paid, id, "c"), second.give(planned, id, "d"),
				} {
					require.NoError(t, <-done)
				}
				testenv.Eventually(t, "every retry to end", func() bool { return len(a.texts(`SELECT key FROM {schema}.inbox_aside`)) == 0 })
				assert.ElementsMatch(t, []string{"a", "b", "c", "d"}, a.seen(id))
			}
		})
	}
}

func TestAFailedStepLeavesNothing(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	a.exec(`CREATE TABLE {schema}.visit (trip text)`)
	var mended atomic.Bool
	a.Start(a.with(func(g *saga.Saga[trip]) {
		saga.Start(g, planned, func(s *step, _ note) error {
			_, err := s.Tx().Exec(s.Context(), `INSERT INTO `+a.schema+`.visit VALUES ($1)`, s.ID)
			s.SetDeadline("d", time.Hour)
			if err = errors.Join(err, saga.Send(s, command, note{s.ID, "begin"})); !mended.Load() {
				return errors.New("not yet")
			}
			return err
		})
		saga.OnDeadline(g, "d", (*step).Finish)
	}), topics...)
	a.enqueue(planned, "rome", "")
	require.ErrorContains(t, a.Settle(), `saga trip "rome": not yet`)
	const everything = `SELECT trip FROM {schema}.visit UNION ALL SELECT id FROM {schema}.saga UNION ALL SELECT key FROM {schema}.outbox_scheduled
		UNION ALL SELECT key FROM {schema}.outbox WHERE topic = 'commands'`
	assert.Empty(t, a.texts(everything))
	mended.Store(true)
	require.NoError(t, a.Advance(time.Minute))
	assert.Len(t, a.texts(everything), 4)
}

func TestMisuseFailsTheStepEvenIfItsErrorIsDropped(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	misuses := map[string]func(*step){
		"has no function: register one with OnDeadline": func(s *step) { s.SetDeadline("typo", time.Hour) },
		"call Finish or Fail once":                      func(s *step) { _, _ = s.Finish(), s.Fail("") },
		"Options.Key returned nothing":                  func(s *step) { _ = saga.Send(s, command, note{}) },
		"Event.Topic":                                   func(s *step) { saga.Compensate(s, command.WithTopic("no spaces"), note{Trip: s.ID}) },
		"keep the bulk in a table":                      func(s *step) { s.State.Seen = []string{strings.Repeat("x", 2<<20)} },
		"split the process": func(s *step) {
			for range 1001 {
				saga.Compensate(s, command, note{Trip: s.ID})
			}
		},
	}
	in := a.inbox(inbox.Config{MaxAttempts: 1})
	saga.Start(saga.New[trip](in, a.box, "trip"), planned, func(s *step, n note) error { misuses[n.Text](s); return nil })
	a.Start(in, topics...)
	for want := range misuses {
		a.enqueue(planned, fmt.Sprint(len(want), want[:3]), want)
	}
	a.enqueue(planned, strings.Repeat("x", 300), "")
	err := a.Settle()
	for want := range misuses {
		require.ErrorContains(t, err, want)
	}
	require.ErrorContains(t, err, "have FindBy return 1 to 255 bytes")
	assert.Empty(t, a.texts(`SELECT id FROM {schema}.saga`))
}

func TestRunReportsMistakes(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	nothing := func(*step, note) error { return nil }
	for want, define := range map[string]func(*inbox.Inbox){
		`does not read topic "saga.trip", which carries the deadlines of saga trip`: func(in *inbox.Inbox) { defineTrip(saga.New[trip](in, a.box, "trip")) },

		"the name is invalid":             func(in *inbox.Inbox) { saga.New[trip](in, a.box, "a trip") },
		"the outbox is nil":               func(in *inbox.Inbox) { saga.New[trip](in, nil, "trip") },
		"set Options.Upgrade":             func(in *inbox.Inbox) { saga.New(in, a.box, "trip", saga.Options[trip]{Version: 2}) },
		"field cents":                     func(in *inbox.Inbox) { saga.New[struct{ cents int }](in, a.box, "trip") },
		"cannot be stored as JSON":        func(in *inbox.Inbox) { saga.New[struct{ Done chan int }](in, a.box, "trip") },
		`trip.deadline" is registered tw`: func(in *inbox.Inbox) { saga.New[trip](in, a.box, "trip"); saga.New[int](in, a.box, "trip") },
		`On for type "booked"`: func(in *inbox.Inbox) {
			g := saga.New[trip](in, a.box, "trip")
			saga.On(g, booked, nothing)
			saga.On(g, booked, nothing)
		},
		"use a second consumer": func(in *inbox.Inbox) {
			saga.On(saga.New[trip](in, a.box, "trip"), booked, nothing)
			booked.HandleBatch(in, func(context.Context, pgx.Tx, []inbox.Message, []note) error { return nil })
		},
	} {
		in := a.inbox(inbox.Config{})
		define(in)
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		assert.ErrorContains(t, in.Run(ctx, direct{topics: []string{"trips", "payments"}}), want)
		cancel()
	}
}

func TestSagasAndAHandlerShareAnEvent(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	in := a.inbox(inbox.Config{})
	begin := func(s *step, n note) error { return saga.Send(s, command, n) }
	saga.Start(saga.New[trip](in, a.box, "trip"), planned, begin)
	planned.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, n note) error {
		_, err := command.Enqueue(ctx, tx, a.box, n)
		return err
	})
	insurance := saga.New[trip](in, a.box, "insurance")
	saga.Start(insurance, planned, begin)
	saga.FindBy(insurance, planned, func(n note) (string, bool) { return n.Text, n.Text != "uninsured" })
	a.Start(in, "trips")

	a.apply(planned, "rome", "policy-1")
	a.apply(planned, "oslo", "uninsured")
	assert.Equal(t, []string{"insurance policy-1", "trip oslo", "trip rome"}, a.texts(`SELECT name || ' ' || id FROM {schema}.saga ORDER BY 1`))
	assert.Len(t, a.texts(`SELECT DISTINCT biz_id FROM {schema}.outbox WHERE topic = 'commands'`), 5)
}

func ofTenant(name string) event.SendOption { return func(e *outbox.Event) { e.Tenant = name } }

func TestTenantsHaveSagasOfTheirOwn(t *testing.T) {
	t.Parallel()
	a := running(t)
	a.apply(booked, "rome", "hotel", ofTenant("zenith"))
	for _, tenant := range []string{"", "acme", "zenith"} {
		a.apply(planned, "rome", "", ofTenant(tenant))
	}
	a.apply(paid, "rome", "", ofTenant("acme"))
	a.apply(paid, "rome", "")
	assert.Len(t, a.texts(`SELECT id FROM {schema}.outbox_scheduled`), 1)
	require.NoError(t, a.Advance(2*time.Hour))
	assert.Equal(t, []string{" completed", "acme completed", "zenith failed"}, a.texts(`SELECT tenant || ' ' || status FROM {schema}.saga ORDER BY 1`))
	a.Enqueued(outbox.Event{Tenant: "zenith", Payload: []byte(`{"Trip": "rome", "Text": "cancel hotel"}`)})
}

func TestAnyTextSurvivesAnySession(t *testing.T) {
	t.Parallel()
	for _, mode := range testenv.QueryModes() {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			a := newAgency(t)
			plain := a.pool
			a.pool = testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode))
			source := a.run(a.with(defineTrip))
			a.pool = plain
			const id, text = `Zürich '東京' \`, "a\x00b \\u0000 é"
			for _, kind := range []event.Kind[note]{booked, planned, abandoned} {
				require.NoError(t, <-source.give(kind, id, text+kind.Type()))
			}
			assert.Equal(t, []string{text + "planned", text + "booked"}, a.seen(id))
			assert.Equal(t, []string{"command", "command"}, a.saga(id).History[3].Sent)
		})
	}
}

func TestASagaTakesNoTombstoneFromAHandler(t *testing.T) {
	t.Parallel()
	for _, others := range []string{"ignored", "handled"} {
		a := newAgency(t)
		in := a.inbox(inbox.Config{})
		var got []string
		inbox.Handle(in, planned.Type(), inbox.JSON[*note], func(_ context.Context, _ pgx.Tx, _ inbox.Message, n *note) error {
			got = append(got, fmt.Sprint(n))
			return nil
		})
		for _, name := range []string{"trip", "insurance"} {
			saga.Start(saga.New[trip](in, a.box, name), planned, func(*step, note) error { return nil })
		}
		want := []string{"<nil>"}
		if others == "ignored" {
			in.Ignore(inbox.Tombstone)
		} else {
			want = append(want, others)
			inbox.Handle(in, inbox.Tombstone, inbox.Raw, func(context.Context, pgx.Tx, inbox.Message, []byte) error {
				got = append(got, others)
				return nil
			})
		}
		a.Start(in, "trips")
		a.apply(planned, "rome", "", func(e *outbox.Event) { e.Tombstone, e.Payload = true, nil })
		assert.Equal(t, want, got)
	}
}
