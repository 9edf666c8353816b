package relay

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/telemetry"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// The first maxTopicLabels topics have series of their own. The rest share those of otherTopics.
	maxTopicLabels = 100
	otherTopics    = telemetry.Other
	// In a fleet, the first maxFleetSeries pairs of an outbox and a topic have series of their own.
	maxFleetSeries = 1500
)

type meters struct {
	tracer                     trace.Tracer
	published, retries, parked metric.Int64Counter
	delay                      metric.Float64Histogram
	active                     metric.Int64Gauge

	// outbox is zero unless the relay is in a fleet, whose relays share their labels.
	outbox outboxName
	*labels
}

type outboxName struct{ database, schema string }

// labels has the labels of the series that exist.
type labels struct {
	mu       sync.Mutex
	topics   map[string]bool
	outboxes map[outboxName]bool
	series   map[seriesName]metric.MeasurementOption
}

type seriesName struct {
	outboxName
	topic string
}

// forOutbox returns the meters of one of a fleet's outboxes.
func (m *meters) forOutbox(database string, name schema.Name) *meters {
	m.mu.Lock()
	defer m.mu.Unlock()
	own := *m
	if own.outbox = (outboxName{database, string(name)}); !m.outboxes[own.outbox] && len(m.outboxes) >= telemetry.MaxOutboxLabels {
		own.outbox.schema = telemetry.Other
	}
	m.outboxes[own.outbox] = true
	return &own
}

func newMeters(meterProvider metric.MeterProvider, tracerProvider trace.TracerProvider) (*meters, error) {
	meter := telemetry.Meter(meterProvider, "relay")
	var errs []error
	counter := func(name, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit("{event}"), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	delay, delayErr := meter.Float64Histogram("pgonce.relay.delay", metric.WithUnit("s"), telemetry.Seconds(),
		metric.WithDescription("Time from an event's enqueue, or its release if it was scheduled, to the broker's acknowledgement."))
	active, activeErr := meter.Int64Gauge("pgonce.relay.active", metric.WithDescription("1 while this relay publishes, 0 while it stands by."))
	m := &meters{
		tracer:    telemetry.Tracer(tracerProvider, "relay"),
		published: counter("pgonce.relay.published", "Events that the broker acknowledged."),
		retries:   counter("pgonce.relay.retries", "Attempts at an event that failed and will be repeated."),
		parked:    counter("pgonce.relay.parked", "Events parked because the broker rejected them."),
		delay:     delay,
		active:    active,
		labels:    &labels{topics: map[string]bool{}, outboxes: map[outboxName]bool{}, series: map[seriesName]metric.MeasurementOption{}},
	}
	return m, errors.Join(append(errs, delayErr, activeErr)...)
}

func (m *meters) setActive(ctx context.Context, active bool) {
	var value int64
	if active {
		value = 1
	}
	if m.outbox.schema != telemetry.Other {
		m.active.Record(ctx, value, metric.WithAttributes(telemetry.Outbox(m.outbox.database, m.outbox.schema)...))
	}
}

func (l *labels) label(outbox outboxName, topic string) metric.MeasurementOption {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.topics[topic] && len(l.topics) >= maxTopicLabels {
		topic = otherTopics
	}
	l.topics[topic] = true
	s := seriesName{outbox, topic}
	if l.series[s] == nil && len(l.series) >= maxFleetSeries && outbox.schema != "" {
		s.schema = telemetry.Other
	}
	if l.series[s] == nil {
		l.series[s] = metric.WithAttributeSet(attribute.NewSet(append(telemetry.Outbox(s.database, s.schema), telemetry.Topic.String(topic))...))
	}
	return l.series[s]
}

func (m *meters) countParked(ctx context.Context, topic string, events int) {
	m.parked.Add(ctx, int64(events), m.label(m.outbox, topic))
}

// recordAttempt takes events with their errors and messages, which are nil if they were not tried.
func (m *meters) recordAttempt(ctx context.Context, topic string, began time.Time, events []*event, messages []*message.Message, errs []error) {
	byTopic := m.label(m.outbox, topic)
	// A histogram has too many series to keep one for each outbox.
	options := []metric.RecordOption{m.label(outboxName{}, topic)}
	now, timed := time.Now(), m.delay.Enabled(ctx)
	var published, retries int64
	for i, msg := range messages {
		switch err := errs[i]; {
		case err == nil:
			published++
			if timed {
				m.delay.Record(ctx, max(0, now.Sub(events[i].Time).Seconds()), options...)
			}
		case msg == nil || errors.Is(err, errNotTried):
			continue
		case !errors.Is(err, ErrRejected):
			retries++
			continue
		}
		if events[i].Headers != nil && msg.Metadata[wire.TraceParent] != "" {
			m.traceSend(ctx, topic, began, msg, errs[i])
		}
	}
	m.published.Add(ctx, published, byTopic)
	m.retries.Add(ctx, retries, byTopic)
}

// traceSend adds the event's last attempt to the trace that enqueued it.
func (m *meters) traceSend(ctx context.Context, topic string, began time.Time, msg *message.Message, err error) {
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(msg.Metadata))
	_, span := m.tracer.Start(ctx, "send "+topic, trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(began),
		trace.WithAttributes(telemetry.System.String("pgonce"), telemetry.OperationName.String("send"),
			telemetry.OperationType.String("send"), telemetry.Topic.String(topic), telemetry.MessageID.String(msg.UUID)))
	if err != nil {
		span.SetStatus(codes.Error, "rejected")
	}
	span.End()
}
