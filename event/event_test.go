package event_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

func TestATypedEventIsWhatAnUntypedProducerWouldSend(t *testing.T) {
	t.Parallel()
	value := note{"a", "hello"}
	want, err := outbox.JSON(outbox.Event{Topic: "elsewhere", Type: "note.opened", Key: "a", BizID: "a", Delay: time.Hour}, value)
	require.NoError(t, err)
	got, err := opened.WithTopic("elsewhere").Event(t.Context(), value, event.After(time.Hour))
	require.NoError(t, err)
	require.Equal(t, want, got)
	require.Equal(t, "notes", opened.Topic())
}

func TestOnlyOncePerMakesASecondEventADuplicate(t *testing.T) {
	w := newWorld(t)
	require.Equal(t, "a", send(w, opened, note{"a", "opened"}))
	send(w, opened, note{"a", "opened"})
	require.NotEqual(t, send(w, written, note{"a", "first"}), send(w, written, note{"a", "second"}))

	in := w.inbox("reader")
	opened.Handle(in, w.record)
	written.Handle(in, w.record)
	require.NoError(t, w.Pump(in, "notes"))
	require.Equal(t, []string{"opened", "first", "second"}, w.applied())
}

// checkedByPointer has Validate on its pointer.
type checkedByPointer struct{ N int }

func (c *checkedByPointer) Validate() error {
	if c.N < 0 {
		return errors.New("n is negative")
	}
	return nil
}

func errorOf[T any](kind event.Kind[T], value T) error {
	_, err := kind.Event(context.Background(), value)
	return err
}

func TestABadPayloadIsNotEnqueued(t *testing.T) {
	t.Parallel()
	byPointer := event.JSON("t", "t", event.Options[*checkedByPointer]{})
	noBizID := event.JSON("t", "t", event.Options[note]{Key: func(note) string { return "k" }, OncePer: about})
	assert.EqualError(t, errorOf(written, note{About: "a"}), `event "note.written": the payload is invalid: text is empty`)
	assert.ErrorContains(t, errorOf(written, note{Text: "x"}), "Options.Key returned nothing")
	assert.ErrorContains(t, errorOf(noBizID, note{Text: "x"}), "Options.OncePer returned nothing")
	assert.ErrorContains(t, errorOf(event.JSON("t", "t", event.Options[checkedByPointer]{}), checkedByPointer{-1}), "n is negative")
	assert.ErrorContains(t, errorOf(byPointer, &checkedByPointer{-1}), "n is negative")
	assert.ErrorContains(t, errorOf(byPointer, nil), "the payload is nil")
	assert.ErrorContains(t, errorOf(event.JSON("t", "t", event.Options[chan int]{}), nil), "encode the payload")

	_, err := byPointer.Decode(inbox.Message{Identity: inbox.Identity{Type: "t"}, Payload: []byte("null")})
	assert.ErrorContains(t, err, "the payload is nil")
	_, err = written.Decode(inbox.Message{Identity: inbox.Identity{Type: "t"}, Payload: []byte(`{"text":"x"}`)})
	assert.ErrorContains(t, err, `the message is of type "t"`)
}

func TestAPayloadThatCannotBeReadIsParkedAndANewerOneWaits(t *testing.T) {
	for name, handle := range handlerForms {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			const parked, waiting = "is parked: .*", "is waiting for a retry: .*"
			ofVersion := func(version string) outbox.Event {
				return outbox.Event{Payload: []byte(`{"text":"x"}`), Headers: map[string]string{"ce_dataversion": version}}
			}
			bad := map[string]outbox.Event{
				parked + "text is empty":               {Payload: []byte(`{"body":"renamed"}`)},
				parked + "invalid character":           {Payload: []byte(`no JSON`)},
				parked + "it is null":                  {Payload: []byte(` null`)},
				parked + "is a tombstone":              {Tombstone: true},
				parked + `ce_dataversion is "two"`:     ofVersion("two"),
				parked + `ce_dataversion is "0"`:       ofVersion("0"),
				waiting + "version 2, .* only up to 1": ofVersion("2"),
			}
			send(w, written, note{"before", "before"})
			bizIDs := map[string]string{}
			for want, e := range bad {
				bizIDs[want] = strconv.Itoa(len(bizIDs))
				e.Topic, e.Type, e.BizID = written.Topic(), written.Type(), bizIDs[want]
				w.sendRaw(e)
			}
			w.sendRaw(outbox.Event{Topic: written.Topic(), Type: written.Type(), Payload: []byte(`{"text":"untyped"}`)})

			in := w.inbox("reader")
			handle(w, in, written)
			err := w.Pump(in, "notes")
			require.Error(t, err)
			require.ElementsMatch(t, []string{"before", "untyped"}, w.applied())
			for want, bizID := range bizIDs {
				assert.Regexp(t, `"`+bizID+`" of type "note.written" `+want, err.Error())
			}
		})
	}
}

func TestACodecMayAskForARetry(t *testing.T) {
	w := newWorld(t)
	send(w, written, note{"a", "x"})
	in := w.inbox("reader")
	event.New("notes", written.Type(), event.Codec[note]{
		Encode: func(note) ([]byte, error) { return nil, nil },
		Decode: func([]byte) (note, error) {
			return note{}, inbox.RetryAfter(time.Hour, errors.New("the registry is down"))
		},
	}, event.Options[note]{}).Handle(in, w.record)
	require.ErrorContains(t, w.Pump(in, "notes"), "is waiting for a retry")
}

func TestAMistakenDeclarationFailsBothSides(t *testing.T) {
	w := newWorld(t)
	same := func(n note) (note, error) { return n, nil }
	declare := func(options event.Options[note]) event.Kind[note] {
		return event.JSON("notes", written.Type(), options)
	}
	for want, kind := range map[string]event.Kind[note]{
		"it has no codec":               {},
		"without Options.Key":           declare(event.Options[note]{OncePer: about}),
		"Options.Version is negative":   declare(event.Options[note]{Version: -1}),
		"set Options.Version to 2":      declare(event.Options[note]{Upgrade: event.From(written, same)}),
		"give all versions one type":    declare(event.Options[note]{Version: 2, Upgrade: event.From(opened, same)}),
		"the function is nil":           declare(event.Options[note]{Version: 2, Upgrade: event.From[note, note](written, nil)}),
		"Options.Upgrade: it has no co": declare(event.Options[note]{Version: 2, Upgrade: event.From(event.Kind[note]{}, same)}),
	} {
		assert.ErrorContains(t, errorOf(kind, note{"a", "x"}), want)
		for _, handle := range handlerForms {
			in := w.inbox("reader")
			handle(w, in, kind)
			assert.ErrorContains(t, in.Run(t.Context(), nil), want)
		}
	}
	in := w.inbox("reader")
	written.Handle(in, nil)
	assert.ErrorContains(t, in.Run(t.Context(), nil), "the handler is nil")
}

func TestRunRefusesASourceThatDoesNotReadTheEventsTopic(t *testing.T) {
	w := newWorld(t)
	for _, handle := range handlerForms {
		in := w.inbox("reader")
		handle(w, in, written)
		assert.ErrorContains(t, in.Run(t.Context(), inbox.FromOutbox(w.pool, "others")), `does not read topic "notes", which carries event "`+written.Type())
	}
}

func TestScheduledEventsCanBeCancelled(t *testing.T) {
	w := newWorld(t)
	waiting := func() []string { return w.column(`SELECT biz_id FROM {schema}.outbox_scheduled ORDER BY 1`) }
	send(w, opened, note{"a", "x"}, event.After(time.Hour))
	send(w, opened, note{"a", "x"}, event.At(time.Now().Add(time.Hour)))
	unnamed := send(w, written, note{"a", "x"}, event.After(time.Hour))

	db := stdlib.OpenDBFromPool(w.pool)
	defer db.Close()
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	for _, about := range []string{"b", "c"} {
		_, err = opened.EnqueueSQL(t.Context(), tx, w.box, note{about, "x"}, event.After(time.Hour))
		require.NoError(t, err)
	}
	inTime, err := opened.CancelSQL(t.Context(), tx, w.box, note{About: "b"})
	require.NoError(t, errors.Join(err, tx.Commit()))
	require.True(t, inTime)
	require.ElementsMatch(t, []string{unnamed, "a", "a", "c"}, waiting())

	w.transact(func(ctx context.Context, tx pgx.Tx) error {
		for _, want := range []bool{true, false} {
			inTime, err := opened.Cancel(ctx, tx, w.box, note{About: "a"})
			require.NoError(t, err)
			require.Equal(t, want, inTime)
		}
		_, err := written.Cancel(ctx, tx, w.box, note{About: "a"})
		require.ErrorContains(t, err, "give Outbox.Cancel the biz ID that Enqueue returned")
		_, err = w.box.Cancel(ctx, tx, outbox.Event{Type: written.Type(), BizID: unnamed})
		return err
	})
	require.Equal(t, []string{"c"}, waiting())
}
