package compatibility

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/machine"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

// fill leaves an event or a message in each state, by the product's own means.
// Every dump is held to the same check, so add to this and change nothing.
func (s *site) fill() {
	t, ctx := s.t, s.t.Context()
	require.NoError(t, migrations.Apply(ctx, s.pool, migrations.Config{}))

	s.broker.refuse = func(bizID string) error {
		if bizID == "rejected" || bizID == "discarded-event" {
			return relay.ErrRejected
		}
		return nil
	}
	s.fail = func(m inbox.Message) error {
		switch m.BizID {
		case "poison", "discarded-message":
			return inbox.Permanent(errors.New("no such stock"))
		case "waiting":
			return inbox.RetryAfter(forGood, errors.New("not yet"))
		}
		return nil
	}
	stop := s.start()

	late, err := s.pool.Begin(ctx)
	require.NoError(t, err)
	defer late.Rollback(ctx)
	s.enqueue(late, event("late", "late"))
	s.commit(
		event("applied", "a"), event("rejected", "r"), event("behind-rejected", "r"), event("discarded-event", "d"),
		event("poison", "p"), event("behind-poison", "p"), event("waiting", "w"), event("discarded-message", "e"),
	)
	s.awaitStatus("every event to come to rest", "pending 0, scheduled 0, parked 2, held 1, gaps 1; parked 2, retrying 1, held 1")
	for _, chosen := range []admin.Selector{{BizID: "discarded-event"}, {Consumer: "stock", BizID: "discarded-message"}} {
		_, err := s.admin.Discard(ctx, chosen, admin.DiscardOptions{By: "on-call", Reason: "sent by hand"})
		require.NoError(t, err)
	}
	stop()

	require.NoError(t, late.Commit(ctx))
	due, distant := event("due", "s"), event("distant", "s")
	due.Delay, distant.Delay = time.Millisecond, forGood
	s.commit(event("pending", "a"), due, distant)
	_, err = s.admin.Park(ctx, admin.Selector{Consumer: "stock", Source: "shop", Type: "order.placed", BizID: "intercepted"}, "it crashes")
	require.NoError(t, err)

	require.Equal(t, "201 first", s.post("first"))
	token, err := s.guard.IssueToken(&http.Request{})
	require.NoError(t, err)
	s.exec(fmt.Sprintf(`CREATE TABLE orders AS SELECT 1 AS id, 'pending' AS status, '%s' AS token`, token))
	orders, err := machine.New(machine.Config{Table: "orders", History: true, Transitions: map[string][]string{"pending": {"paid"}}})
	require.NoError(t, err)
	require.NoError(t, pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		_, err := orders.Move(ctx, tx, 1, "paid")
		return err
	}))
}

func event(bizID, key string) outbox.Event {
	return outbox.Event{
		Topic: "orders", Type: "order.placed", BizID: bizID, Key: key,
		Payload: []byte("\x00\xff" + bizID), ContentType: "application/octet-stream", Headers: map[string]string{"tenant": "Zoë"},
	}
}
