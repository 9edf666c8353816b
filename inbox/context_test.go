package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/baggage"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
)

func (w *world) outbox() *outbox.Outbox {
	box, err := outbox.New(outbox.Config{Source: "stock", Schema: string(w.schema)})
	require.NoError(w.t, err)
	return box
}

func (w *world) headersOf(bizID string) []map[string]string {
	return column[map[string]string](w, `SELECT coalesce(headers, '{}') || jsonb_build_object('source', source) FROM {schema}.outbox WHERE biz_id = $1`, bizID)
}

func TestContextTravelsToFollowUpEvents(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		box, c := w.outbox(), w.build(inbox.Config{})
		followUp := func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ int) error {
			name := handling.From(ctx).Next
			bizID := fmt.Sprint(m.BizID, "/", name("a"), name("a"), name("b"))
			if _, err := box.Enqueue(ctx, tx, outbox.Event{Topic: "stock", Type: "reserved", BizID: bizID, Headers: m.OwnHeaders()}); err != nil || m.Attempt > 1 {
				return err
			}
			return errors.New("each fails once")
		}
		if w.mode != batch {
			inbox.Handle(c.Inbox, changed, inbox.JSON[int], followUp)
		} else {
			inbox.HandleBatch(c.Inbox, changed, inbox.JSON[int], func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, _ []int) (err error) {
				for _, m := range ms {
					require.Same(t, handling.From(inbox.CausedBy(ctx, m)), handling.From(inbox.CausedBy(ctx, m)))
					err = errors.Join(err, followUp(inbox.CausedBy(ctx, m), tx, m, 0))
				}
				_, failed := box.Enqueue(ctx, tx, outbox.Event{Topic: "stock", Type: "summed", BizID: "sum " + ms[0].Tenant})
				return errors.Join(err, failed)
			})
		}
		later := ofTenant("acme", record("later", 0))
		for name, value := range map[string]string{
			wire.Correlation: "first", wire.Cause: "second", wire.Baggage: "plan=gold", wire.ContentType: "text/plain", "ce_dataversion": "2",
			"user": "7", "baggage": "kg=20", "correlation_id": "the application's", "binary": "\xff",
		} {
			later.Headers[name] = value
		}
		noise := "\x00" + strings.Repeat("x", 10_000)
		c.run(c.feed).send(record("first", 0), later, with(with(record("odd", 0), wire.ID, noise), wire.Baggage, "a="+noise[1:])).await()
		w.awaitCount(`{schema}.outbox WHERE type = 'reserved'`, 3)

		require.Equal(t, []map[string]string{{"source": "stock", wire.Correlation: "event-first-0", wire.Cause: "event-first-0"}}, w.headersOf("first-0/0 1 0"))
		require.Equal(t, []map[string]string{{
			"source": identity.Fold("acme", "stock"), wire.Correlation: "first", wire.Cause: "event-later-0", wire.Baggage: "plan=gold",
			"user": "7", "baggage": "kg=20", "correlation_id": "the application's",
		}}, w.headersOf("later-0/0 1 0"))
		require.Equal(t, []map[string]string{{"source": "stock", wire.Correlation: identity.Stored(noise), wire.Cause: identity.Stored(noise)}}, w.headersOf("odd-0/0 1 0"))
		if w.mode == batch {
			require.Equal(t, []map[string]string{{"source": identity.Fold("acme", "stock")}}, w.headersOf("sum acme"), "without a cause, only the tenant travels")
		}
	})
}

func TestOneMessagesBaggageNeverReachesTheNext(t *testing.T) {
	t.Parallel()
	ctx := inbox.CausedBy(t.Context(), inbox.Message{Identity: inbox.Identity{BizID: "1"}, Headers: map[string]string{wire.Baggage: "plan=gold"}})
	require.Equal(t, 1, baggage.FromContext(ctx).Len())
	require.Zero(t, baggage.FromContext(inbox.CausedBy(ctx, inbox.Message{Identity: inbox.Identity{BizID: "2"}})).Len())
}

func TestOnceHandsItsTenantOn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	require.NoError(t, pgx.BeginFunc(t.Context(), w.db, func(tx pgx.Tx) error {
		id := inbox.Identity{Source: "psp", Type: "paid", BizID: "1001"}.ForTenant("acme")
		_, err := w.build(inbox.Config{}).Once(t.Context(), tx, id, func(ctx context.Context, tx pgx.Tx) error {
			_, err := w.outbox().Enqueue(ctx, tx, outbox.Event{Topic: "stock", Type: "paid", BizID: "1001"})
			return err
		})
		return err
	}))
	require.Equal(t, []map[string]string{{"source": identity.Fold("acme", "stock")}}, w.headersOf("1001"))
}
