// Package telemetry resolves the caller's OpenTelemetry providers.
package telemetry

import (
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

const scope = "github.com/pgonce/pgonce/"

// Attributes of the OpenTelemetry messaging conventions.
const (
	System        = attribute.Key("messaging.system")
	Topic         = attribute.Key("messaging.destination.name")
	OperationName = attribute.Key("messaging.operation.name")
	OperationType = attribute.Key("messaging.operation.type")
	MessageID     = attribute.Key("messaging.message.id")
	BatchSize     = attribute.Key("messaging.batch.message_count")
)

// Of a fleet's outboxes, MaxOutboxLabels have series of their own. Other stands for the rest.
const (
	MaxOutboxLabels = 1000
	Other           = "(other)"
)

// Outbox returns the labels of one of a fleet's outboxes. A single outbox, whose schema is given as "", has none.
func Outbox(database, schema string) []attribute.KeyValue {
	if schema == "" {
		return nil
	}
	return []attribute.KeyValue{attribute.String("database", database), attribute.String("schema", schema)}
}

// Seconds are the buckets of pgonce's latency histograms.
func Seconds() metric.HistogramOption {
	return metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60, 600)
}

// Tracer returns the tracer of one of pgonce's packages. A nil provider means
// the global one.
func Tracer(provider trace.TracerProvider, pkg string) trace.Tracer {
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	return provider.Tracer(scope + pkg)
}

// Meter is like Tracer, for metrics.
func Meter(provider metric.MeterProvider, pkg string) metric.Meter {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	return provider.Meter(scope + pkg)
}
