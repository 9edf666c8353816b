package event

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/outbox"
)

// Recur has the event enqueued with this payload at each tick, as
// [outbox.Outbox.Recur] does. name is its biz ID, whatever Options.OncePer says.
func (k Kind[T]) Recur(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, name string, value T, when outbox.Recurrence, options ...SendOption) error {
	e, err := k.encode(value, options)
	if err == nil {
		e.BizID = name
		err = box.Recur(ctx, tx, e, when)
	}
	if err != nil {
		return k.named(err)
	}
	return nil
}

// StopRecurring undoes Recur, for the context's tenant, and reports whether there was such an event.
func (k Kind[T]) StopRecurring(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, name string) (found bool, err error) {
	return box.StopRecurring(ctx, tx, outbox.Event{Type: k.typ, BizID: name})
}
