package outbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/oklog/ulid/v2"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/telemetry"
	"github.com/pgonce/pgonce/internal/wire"
)

// maxCallBytes keeps one call well below PostgreSQL's limit on a JSON value.
const maxCallBytes = 128 << 20

func (o *Outbox) enqueue(ctx context.Context, exec outboxstore.Exec, events ...Event) ([]string, error) {
	events, err := o.prepare(ctx, events)
	if err != nil || len(events) == 0 {
		return nil, err
	}
	ctx, span := o.tracer.Start(ctx, "create "+events[0].Topic, trace.WithSpanKind(trace.SpanKindProducer))
	defer span.End()

	ids, rows := make([]string, len(events)), make([]outboxstore.NewEvent, len(events))
	for i := range events {
		rows[i] = o.newRow(ctx, &events[i])
		ids[i] = rows[i].ID
		if events[i].scheduled() {
			o.warnOfRepeat(ctx, &events[i])
		}
	}
	describe(span, rows)
	if err := o.store.Insert(ctx, exec, rows); err != nil {
		span.SetStatus(codes.Error, "insert failed")
		return nil, fmt.Errorf("outbox: enqueue: %w", err)
	}
	if o.enqueued.Enabled(ctx) {
		for i := range rows {
			o.enqueued.Add(ctx, 1, metric.WithAttributes(telemetry.Topic.String(rows[i].Topic)))
		}
	}
	return ids, nil
}

// prepare returns the events as they are to be stored, and checks them. The caller's stay as they are.
func (o *Outbox) prepare(ctx context.Context, events []Event) ([]Event, error) {
	tenant := handling.Tenant(ctx)
	if tenant != "" || len(o.hooks) > 0 {
		events = slices.Clone(events)
	}
	total := 0
	for i := range events {
		err := o.prepareOne(ctx, &events[i], tenant)
		if err != nil && len(events) > 1 {
			return nil, fmt.Errorf("outbox: events[%d]: %w", i, err)
		} else if err != nil {
			return nil, fmt.Errorf("outbox: %w", err)
		}
		total += len(events[i].Payload)
	}
	if len(events) > 1 && total > maxCallBytes {
		return nil, fmt.Errorf("outbox: the payloads add up to %d bytes, over the limit of %d for one call: enqueue them in several", total, maxCallBytes)
	}
	return events, nil
}

func (o *Outbox) prepareOne(ctx context.Context, e *Event, tenant string) error {
	if e.Tenant == "" && tenant != "" {
		e.Tenant = tenant
	}
	for _, hook := range o.hooks {
		// The hook gets a copy, so that only those who have one pay for its escape to the heap.
		hooked := *e
		hooked.Headers = make(map[string]string, len(e.Headers))
		maps.Copy(hooked.Headers, e.Headers)
		if err := hook(ctx, &hooked); err != nil {
			return fmt.Errorf("OnEnqueue: %w", err)
		}
		*e = hooked
	}
	if err := e.check(o.maxBytes); err != nil {
		return err
	}
	return e.checkTenant(o.source)
}

func (o *Outbox) newRow(ctx context.Context, e *Event) outboxstore.NewEvent {
	// ulid.Make's entropy is seeded from the clock, so two processes could agree.
	id := ulid.MustNew(ulid.Now(), rand.Reader).String()
	r := outboxstore.NewEvent{
		ID: id, Source: identity.Fold(e.Tenant, o.source), Key: identity.Fold(e.Tenant, cmp.Or(e.Key, e.BizID, id)),
		Topic: e.Topic, Type: e.Type, BizID: cmp.Or(e.BizID, id),
		ContentType: e.ContentType, Payload: e.Payload, Occurrence: e.Occurrence,
	}
	if r.Payload == nil {
		r.Payload = []byte{}
	}
	r.DeliverAt, r.Delay = e.schedule()

	if len(e.Headers) > 0 || e.Tombstone {
		r.Headers = make(map[string]string, len(e.Headers)+1)
	}
	// Of several spellings of content-type the last in byte order counts, as in SQL.
	var spelling string
	for name, value := range e.Headers {
		if !strings.EqualFold(name, wire.ContentType) {
			r.Headers[name] = value
		} else if value != "" && name > spelling {
			spelling, r.ContentType = name, cmp.Or(e.ContentType, value)
		}
	}
	if e.Tombstone {
		r.Headers[wire.Tombstone] = "true"
	}
	r.Headers = addContext(ctx, r.Headers)
	return r
}

// schedule returns the event's time and delay as SQL literals, or nil.
func (e *Event) schedule() (deliverAt, delay *string) {
	if !e.DeliverAt.IsZero() {
		deliverAt = new(e.DeliverAt.UTC().Truncate(time.Microsecond).Format(time.RFC3339Nano))
	}
	if e.Delay != 0 {
		// PostgreSQL 14 reads no more than 68 years as seconds alone.
		delay = new(fmt.Sprintf("%d hours %d.%06d seconds", e.Delay/time.Hour, e.Delay%time.Hour/time.Second, e.Delay%time.Second/time.Microsecond))
	}
	return deliverAt, delay
}

func describe(span trace.Span, rows []outboxstore.NewEvent) {
	if !span.IsRecording() {
		return
	}
	span.SetAttributes(telemetry.System.String("pgonce"), telemetry.OperationName.String("create"),
		telemetry.OperationType.String("create"), telemetry.Topic.String(rows[0].Topic))
	if len(rows) == 1 {
		span.SetAttributes(telemetry.MessageID.String(rows[0].ID))
	} else {
		span.SetAttributes(telemetry.BatchSize.Int(len(rows)))
	}
}
