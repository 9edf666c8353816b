package event_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

// run consumes a topic until the test ends.
func (w *world) run(in *inbox.Inbox, topic string) {
	done := make(chan error, 1)
	go func() { done <- in.Run(w.t.Context(), inbox.FromOutbox(w.pool, topic)) }()
	w.t.Cleanup(func() { assert.NoError(w.t, <-done) })
}

func TestAnEffectIsCalledOnlyWithPayloadsThatItCanRead(t *testing.T) {
	w := newWorld(t)
	send(w, filedV1, "upgraded one")
	send(w, filedV1, "invalid")
	send(w, event.JSON("notes", filedV3.Type(), event.Options[note]{Key: about, Version: 4}), note{"newer", "x"})

	calls := make(chan note, 10)
	in := w.inbox("caller")
	event.HandleEffect(in, filedV3, func(_ context.Context, _ inbox.Message, n note) (struct{}, error) {
		calls <- n
		return struct{}{}, nil
	}, nil)
	w.run(in, "notes")

	testenv.Eventually(t, "one to be applied, one parked and one waiting", func() bool {
		return slices.Equal([]string{"invalid parked", "newer waiting"}, w.column(`
			SELECT key || CASE WHEN parked_at IS NOT NULL THEN ' parked' WHEN reason LIKE '%version 4%' THEN ' waiting' ELSE '' END
			FROM {schema}.inbox_aside ORDER BY 1`))
	})
	require.Equal(t, note{"upgraded", "one"}, <-calls)
	require.Empty(t, calls)
}

func TestAnEffectsCallAndCommitMakeDistinctEventsAndTheSameOnesAgain(t *testing.T) {
	w := newWorld(t)
	send(w, written, note{"a", "x"})
	tries := make(chan []string, 10)
	in := w.inbox("caller")
	event.HandleEffect(in, written,
		func(ctx context.Context, _ inbox.Message, n note) (outbox.Event, error) { return copied.Event(ctx, n) },
		func(ctx context.Context, tx pgx.Tx, m inbox.Message, n note, fromCall outbox.Event) error {
			_, first := w.box.Enqueue(ctx, tx, fromCall)
			fromCommit, second := copied.Enqueue(ctx, tx, w.box, n)
			if tries <- []string{fromCall.BizID, fromCommit}; m.Attempt == 1 {
				return errors.New("broken on purpose")
			}
			return errors.Join(first, second)
		})
	w.run(in, "notes")

	var bizIDs []string
	testenv.Eventually(t, "the result to commit", func() bool {
		bizIDs = w.column(`SELECT biz_id FROM {schema}.outbox WHERE topic = 'copies' ORDER BY position`)
		return len(bizIDs) > 0
	})
	require.Equal(t, <-tries, bizIDs)
	require.NotEqual(t, bizIDs[0], bizIDs[1])
}
