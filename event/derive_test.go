package event_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
)

// copiers each send two equal copies of every note.
var copiers = map[string]func(*world, *inbox.Inbox){
	"pgx": func(w *world, in *inbox.Inbox) {
		written.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, n note) error {
			_, first := copied.Enqueue(ctx, tx, w.box, n)
			_, second := copied.Enqueue(ctx, tx, w.box, n)
			return errors.Join(first, second)
		})
	},
	"sql": func(w *world, in *inbox.Inbox) {
		written.HandleSQL(in, func(ctx context.Context, tx *sql.Tx, _ inbox.Message, n note) error {
			_, first := copied.EnqueueSQL(ctx, tx, w.box, n)
			_, second := copied.EnqueueSQL(ctx, tx, w.box, n)
			return errors.Join(first, second)
		})
	},
	"batch": func(w *world, in *inbox.Inbox) {
		written.HandleBatch(in, func(ctx context.Context, tx pgx.Tx, messages []inbox.Message, notes []note) error {
			var copies []outbox.Event
			for i, m := range messages {
				for range 2 {
					e, err := copied.Event(inbox.CausedBy(ctx, m), notes[i])
					if err != nil {
						return err
					}
					copies = append(copies, e)
				}
			}
			_, err := w.box.EnqueueMany(ctx, tx, copies)
			return err
		})
	},
}

// The copier's transactions are lost again and again, each time after their
// events were applied downstream. It even comes back as another kind of handler.
func TestHealingDoublesNothingDownstream(t *testing.T) {
	w := newWorld(t)
	causes := []string{send(w, written, note{"a", "first"}), send(w, written, note{"a", "second"})}
	for name, register := range copiers {
		copier, reader := w.inbox("copier"), w.inbox("reader")
		register(w, copier)
		copied.Handle(reader, w.record)
		require.NoError(t, w.Pump(copier, "notes"))
		require.NoError(t, w.Pump(reader, "copies"))

		require.Equal(t, []string{"first", "first", "second", "second"}, w.applied(), name)
		require.Equal(t, []string{"a " + causes[0], "a " + causes[0], "a " + causes[1], "a " + causes[1]},
			w.column(`SELECT key || ' ' || (headers->>'`+wire.Cause+`') FROM {schema}.outbox WHERE topic = 'copies' ORDER BY position`), name)

		w.exec(`DELETE FROM {schema}.inbox WHERE consumer = 'copier'`)
		w.exec(`DELETE FROM {schema}.outbox WHERE topic = 'copies'`)
	}
}

func TestABatchHandlerMustNameTheCause(t *testing.T) {
	w := newWorld(t)
	send(w, written, note{"a", "x"})
	var derived, scheduled, named error
	in := w.inbox("copier")
	written.HandleBatch(in, func(ctx context.Context, tx pgx.Tx, _ []inbox.Message, notes []note) error {
		_, derived = copied.Enqueue(ctx, tx, w.box, notes[0])
		_, scheduled = opened.Event(ctx, notes[0], event.After(time.Hour))
		_, named = opened.Event(ctx, notes[0])
		return nil
	})
	require.NoError(t, w.Pump(in, "notes"))
	require.ErrorContains(t, derived, "pass inbox.CausedBy(ctx, m) as the context")
	require.ErrorContains(t, scheduled, "pass inbox.CausedBy(ctx, m) as the context")
	require.NoError(t, named, "an event with a biz ID of its own needs no cause")
	w.NotEnqueued(outbox.Event{Topic: "copies"})
}

func TestAChainOfScheduledEventsGoesOnAndDoesNotFork(t *testing.T) {
	for name, kind := range map[string]event.Kind[note]{"with a biz ID": opened, "without": written} {
		for schedule, later := range map[string]func() event.SendOption{
			"after":    func() event.SendOption { return event.After(time.Hour) },
			"no delay": func() event.SendOption { return event.After(0) },
			"at":       func() event.SendOption { return event.At(time.Now().Add(time.Hour)) },
		} {
			t.Run(name+" "+schedule, func(t *testing.T) {
				w := newWorld(t)
				newInbox := func() *inbox.Inbox {
					in := w.inbox("reminder")
					kind.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, n note) error {
						_, err := kind.Enqueue(ctx, tx, w.box, n, later())
						return err
					})
					return in
				}
				takeScheduled := func() inbox.Message {
					m := w.Enqueued(outbox.Event{Type: kind.Type(), Key: "a"})
					w.exec(`DELETE FROM {schema}.outbox_scheduled`)
					m.ID = "" // Deliver makes up a new one each time, which must not matter.
					return m
				}

				send(w, kind, note{"a", "x"}, later())
				m := takeScheduled()
				var previous inbox.Message
				for range 3 {
					require.NoError(t, w.Deliver(newInbox, m))
					previous, m = m, takeScheduled()
				}

				w.exec(`DELETE FROM {schema}.inbox`)
				require.NoError(t, w.Deliver(newInbox, previous))
				require.Equal(t, m.Identity, takeScheduled().Identity, "the handler ran again, and scheduled the same event")
			})
		}
	}
}

// derivation is all that a derived biz ID depends on.
type derivation struct {
	consumer         string
	cause            identity.Parts
	tenant           string
	topic, kind, key string
}

func (d derivation) context() context.Context {
	return handling.Start(context.Background(), &handling.Call{Consumer: d.consumer, Message: handling.Message{Identity: d.cause, Tenant: d.tenant}})
}

func (d derivation) bizID(t *testing.T, ctx context.Context) string {
	e, err := event.JSON(d.topic, d.kind, event.Options[note]{Key: about}).Event(ctx, note{d.key, "x"})
	require.NoError(t, err)
	require.Equal(t, d.key, e.Key)
	require.Len(t, e.BizID, 32)
	return e.BizID
}

func TestADerivedBizIDDependsOnEachOfItsParts(t *testing.T) {
	t.Parallel()
	base := derivation{"ab", identity.Parts{Source: "ab", Type: "ab", BizID: "ab", Occurrence: "ab"}, "ab", "ab", "ab", "ab"}
	parts := func(d *derivation) []*string {
		return []*string{&d.consumer, &d.cause.Source, &d.cause.Type, &d.cause.BizID, &d.cause.Occurrence, &d.tenant, &d.topic, &d.kind, &d.key}
	}
	variants := []derivation{base}
	for i := range parts(&base) {
		long, shifted := base, base
		*parts(&long)[i] = strings.Repeat("long", 2500)
		// A letter moves to the next part, so the parts still spell the same text.
		*parts(&shifted)[i], *parts(&shifted)[(i+1)%len(parts(&base))] = "a", "bab"
		variants = append(variants, long, shifted)
	}
	seen := map[string]bool{}
	for _, d := range variants {
		ctx := d.context()
		seen[d.bizID(t, ctx)], seen[d.bizID(t, ctx)] = true, true
	}
	require.Len(t, seen, 2*len(variants))

	// The run after a failover may be by a later release, so this value never changes.
	const golden = "8fb6c7ffdccbdc0f2b4f5a2ff52032b3"
	require.Equal(t, golden, base.bizID(t, base.context()))

	ctx, other := base.context(), base
	other.key = "other"
	other.bizID(t, ctx)
	require.Equal(t, golden, base.bizID(t, ctx), "events of other keys may come first")
}

func TestNothingIsDerivedOutsideAHandler(t *testing.T) {
	t.Parallel()
	// Each call of CausedBy starts afresh here, so two events would get one biz ID.
	e, err := written.Event(inbox.CausedBy(t.Context(), inbox.Message{ID: "cause"}), note{"a", "x"}, event.After(time.Hour))
	require.NoError(t, err)
	require.Empty(t, e.BizID+e.Occurrence)
}
