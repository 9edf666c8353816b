package event

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/outbox"
)

// SendOption changes one event before it is enqueued. [After] and [At] are two,
// and a function of your own can set any other field, such as Headers or Tenant.
type SendOption func(*outbox.Event)

// After schedules an event for a delay from now, by the database's clock.
func After(delay time.Duration) SendOption {
	// To the outbox, zero means "not scheduled". The event would then be no new
	// occurrence, and a chain whose delay came out as zero would end in a duplicate.
	return func(e *outbox.Event) { e.Delay = cmp.Or(delay, time.Microsecond) }
}

// At schedules an event for a time.
func At(t time.Time) SendOption { return func(e *outbox.Event) { e.DeliverAt = t } }

// Enqueue writes the event in tx, and returns its biz ID. An invalid payload is
// refused before anything is sent, and the transaction stays usable.
func (k Kind[T]) Enqueue(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, value T, options ...SendOption) (bizID string, err error) {
	return k.enqueue(ctx, value, options, func(e outbox.Event) (string, error) { return box.Enqueue(ctx, tx, e) })
}

// EnqueueSQL is Enqueue for database/sql.
func (k Kind[T]) EnqueueSQL(ctx context.Context, tx outbox.SQLTx, box *outbox.Outbox, value T, options ...SendOption) (bizID string, err error) {
	return k.enqueue(ctx, value, options, func(e outbox.Event) (string, error) { return box.EnqueueSQL(ctx, tx, e) })
}

func (k Kind[T]) enqueue(ctx context.Context, value T, options []SendOption, write func(outbox.Event) (string, error)) (string, error) {
	e, err := k.Event(ctx, value, options...)
	if err != nil {
		return "", err
	}
	id, err := write(e)
	if err != nil {
		return "", k.named(err)
	}
	return cmp.Or(e.BizID, id), nil
}

// Event validates and encodes a payload, for the outbox's other methods such as
// EnqueueMany, or to be stored and enqueued later. The event keeps the tenant,
// the cause and the correlation of ctx.
//
// With a handler's context, each call makes a new event, and a handler that runs
// again for the same message makes the same events again, which their consumers
// skip. To that end an event without Options.OncePer gets a derived biz ID, and
// one that is scheduled gets a derived occurrence. So pass the schedule as an
// option rather than setting it on the result. A batch handler must pass the
// context that [inbox.CausedBy] returns.
func (k Kind[T]) Event(ctx context.Context, value T, options ...SendOption) (outbox.Event, error) {
	e, err := k.encode(value, options)
	if err == nil {
		// The event may be enqueued under another context, as a batch handler's replies are.
		e.Tenant, e.Headers = cmp.Or(e.Tenant, handling.Tenant(ctx)), handling.AddHeaders(ctx, e.Headers)
		err = deriveIdentity(handling.From(ctx), &e)
	}
	if err != nil {
		return outbox.Event{}, k.named(err)
	}
	return e, nil
}

func (k Kind[T]) encode(value T, options []SendOption) (e outbox.Event, err error) {
	if err := k.checkDeclaration(); err != nil {
		return e, err
	}
	if err := validate(value); err != nil {
		return e, err
	}
	e = outbox.Event{Topic: k.topic, Type: k.typ, ContentType: k.codec.ContentType}
	if k.options.Key != nil {
		if e.Key = k.options.Key(value); e.Key == "" {
			return e, errors.New("Options.Key returned nothing, so the event would have no order: fill in the field that it reads")
		}
	}
	if k.options.OncePer != nil {
		if e.BizID, err = k.bizID(value); err != nil {
			return e, err
		}
	}
	if e.Payload, err = k.codec.Encode(value); err != nil {
		return e, fmt.Errorf("encode the payload: %w", err)
	}
	for _, option := range options {
		option(&e)
	}
	e.Headers = withVersion(e.Headers, k.options.Version)
	return e, nil
}

func (k Kind[T]) bizID(value T) (string, error) {
	id := k.options.OncePer(value)
	if id == "" {
		return "", errors.New("Options.OncePer returned nothing: fill in the field that it reads")
	}
	return id, nil
}

// withVersion returns a copy of headers that states the version. They may have
// been passed on from a message, whose version says nothing about this payload.
func withVersion(headers map[string]string, version int) map[string]string {
	if version == 1 {
		headers = maps.Clone(headers)
		delete(headers, versionHeader)
		return headers
	}
	stated := make(map[string]string, len(headers)+1)
	maps.Copy(stated, headers)
	stated[versionHeader] = strconv.Itoa(version)
	return stated
}

// Cancel withdraws every scheduled event that has value's biz ID, as
// [outbox.Outbox.Cancel] does. Of value, only what Options.OncePer reads matters.
//
// A payload does not name an event without Options.OncePer. To cancel such a
// one, keep the biz ID that Enqueue returned, and pass it to the outbox's Cancel.
func (k Kind[T]) Cancel(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, value T) (inTime bool, err error) {
	e, err := k.toCancel(value)
	if err != nil {
		return false, k.named(err)
	}
	return box.Cancel(ctx, tx, e)
}

// CancelSQL is Cancel for database/sql.
func (k Kind[T]) CancelSQL(ctx context.Context, tx outbox.SQLTx, box *outbox.Outbox, value T) (inTime bool, err error) {
	e, err := k.toCancel(value)
	if err != nil {
		return false, k.named(err)
	}
	return box.CancelSQL(ctx, tx, e)
}

func (k Kind[T]) toCancel(value T) (outbox.Event, error) {
	if err := k.checkDeclaration(); err != nil {
		return outbox.Event{}, err
	}
	if k.options.OncePer == nil {
		return outbox.Event{}, errors.New("a payload does not say which event to cancel: set Options.OncePer, or give Outbox.Cancel the biz ID that Enqueue returned")
	}
	if isNil(value) {
		return outbox.Event{}, errNilPayload
	}
	id, err := k.bizID(value)
	return outbox.Event{Type: k.typ, BizID: id}, err
}
