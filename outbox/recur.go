package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/recurrence"
)

// Recurrence says when a recurring event ticks. Set either Cron or Every.
type Recurrence struct {
	// Cron is minute, hour, day, month and weekday, such as "30 2 * * MON-FRI", or
	// one of @hourly, @daily, @weekly, @monthly and @yearly.
	Cron string
	// TimeZone is Cron's, such as "Europe/Berlin". The default is UTC. A time of day
	// that daylight saving skips ticks when the clocks change, and one that it repeats
	// ticks the first time. An expression for every hour keeps its pace.
	TimeZone string
	// Every is an interval from a second to 366 days. It is counted from the start of
	// 1970 in UTC, so time.Hour ticks on the hour.
	Every time.Duration
	// SkipMissed enqueues only the latest of the ticks that were missed while no
	// relay ran. By default all are enqueued, in order.
	SkipMissed bool
}

// Recur has event enqueued at each tick from now on, once however many instances
// and relays run. Its Type, BizID and Tenant name it, and each tick is an occurrence
// of that identity: "at:" and the tick's time.
//
// Declaring the same again changes nothing, so call it at every start. Declaring
// anything else under the name replaces it. It stays until [Outbox.StopRecurring].
func (o *Outbox) Recur(ctx context.Context, tx pgx.Tx, event Event, when Recurrence) error {
	return o.recur(ctx, onPgx(tx), event, when)
}

// RecurSQL is Recur for database/sql.
func (o *Outbox) RecurSQL(ctx context.Context, tx SQLTx, event Event, when Recurrence) error {
	return o.recur(ctx, onSQL(tx), event, when)
}

// StopRecurring removes this source's recurring event that has event's Type, BizID
// and Tenant, and reports whether there was one. Ticks that are in the outbox
// already still go out.
func (o *Outbox) StopRecurring(ctx context.Context, tx pgx.Tx, event Event) (found bool, err error) {
	return o.stopRecurring(ctx, onPgx(tx), event)
}

// StopRecurringSQL is StopRecurring for database/sql.
func (o *Outbox) StopRecurringSQL(ctx context.Context, tx SQLTx, event Event) (found bool, err error) {
	return o.stopRecurring(ctx, onSQL(tx), event)
}

var errNoRecurringName = errors.New(`outbox: Event.BizID is empty: name the recurring event, such as "nightly-report"`)

func (o *Outbox) recur(ctx context.Context, exec outboxstore.Exec, e Event, when Recurrence) error {
	when.Cron = strings.TrimSpace(when.Cron)
	if _, err := recurrence.Parse(recurrence.Rule(when)); err != nil {
		return fmt.Errorf("outbox: Recurrence: %w", err)
	}
	if e.scheduled() || e.Occurrence != "" {
		return errors.New("outbox: a recurring event has Event.DeliverAt, Delay or Occurrence set: leave them out, since each tick has its own")
	}
	events, err := o.prepare(ctx, []Event{e})
	if err != nil {
		return err
	}
	if events[0].BizID == "" {
		return errNoRecurringName
	}
	// The ticks belong to no trace and have no cause, so they take nothing more from ctx.
	if err := o.store.Declare(ctx, exec, o.newRow(context.Background(), &events[0]), recurrence.Rule(when)); err != nil { //nolint:contextcheck // see above
		return fmt.Errorf("outbox: declare a recurring event: %w", err)
	}
	return nil
}

func (o *Outbox) stopRecurring(ctx context.Context, exec outboxstore.Exec, e Event) (bool, error) {
	if e.BizID == "" {
		return false, errNoRecurringName
	}
	source, err := o.sourceOf(ctx, e)
	if err != nil {
		return false, err
	}
	found, err := o.store.StopRecurring(ctx, exec, source, e.Type, e.BizID)
	if err != nil {
		return false, fmt.Errorf("outbox: stop a recurring event: %w", err)
	}
	return found, nil
}

// warnOfRepeat is for a handler that schedules the very message that it is handling.
// Its author wants it to recur, but it runs once and then stops without an error.
func (o *Outbox) warnOfRepeat(ctx context.Context, e *Event) {
	call := handling.From(ctx)
	if call == nil || e.Type != call.Identity.Type || e.BizID != call.Identity.BizID {
		return
	}
	occurrence := cmp.Or(e.Occurrence, identity.OccurrenceOf(e.DeliverAt, e.Delay))
	if occurrence == call.Identity.Occurrence && identity.Fold(e.Tenant, o.source) == call.Identity.Source {
		handling.Logger(ctx).WarnContext(ctx, "a handler has scheduled the message that it is handling again, and that will be skipped as a duplicate: "+
			"declare a recurring event with Outbox.Recur, or give each one an Event.Occurrence of its own",
			"type", e.Type, "biz_id", e.BizID, "occurrence", occurrence)
	}
}
