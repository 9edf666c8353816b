package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// Cancel withdraws this source's scheduled events that have event's Type, BizID
// and Tenant, whose default is the context's. If event has a DeliverAt, a Delay or
// an Occurrence, only that occurrence goes.
// Other fields are ignored. For an event without a biz ID of
// its own, pass its ULID as BizID.
//
// inTime is true if any was still waiting: it never goes out, provided that tx
// commits. It is false if all had been released or there was none.
func (o *Outbox) Cancel(ctx context.Context, tx pgx.Tx, event Event) (inTime bool, err error) {
	return o.cancel(ctx, onPgx(tx), &event)
}

// CancelSQL is Cancel for database/sql.
func (o *Outbox) CancelSQL(ctx context.Context, tx SQLTx, event Event) (inTime bool, err error) {
	return o.cancel(ctx, onSQL(tx), &event)
}

func (o *Outbox) cancel(ctx context.Context, exec outboxstore.Exec, e *Event) (bool, error) {
	if e.BizID == "" {
		return false, errors.New("outbox: Event.BizID is empty: give the scheduled event's biz ID, or its ULID if it had none")
	}
	source, err := o.sourceOf(ctx, *e)
	if err != nil {
		return false, err
	}
	deliverAt, delay := e.schedule()
	inTime, err := o.store.Cancel(ctx, exec, source, e.Type, e.BizID, e.Occurrence, deliverAt, delay)
	if err != nil {
		return false, fmt.Errorf("outbox: cancel: %w", err)
	}
	return inTime, nil
}

// sourceOf checks the fields that name a stored event, and returns the source that it is stored under.
func (o *Outbox) sourceOf(ctx context.Context, e Event) (string, error) {
	e.Tenant, e.Key = cmp.Or(e.Tenant, handling.Tenant(ctx)), ""
	if err := cmp.Or(e.checkIdentity(), e.checkTenant(o.source)); err != nil {
		return "", fmt.Errorf("outbox: %w", err)
	}
	return identity.Fold(e.Tenant, o.source), nil
}
