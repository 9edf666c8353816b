package httponce

import (
	"errors"
	"net/http"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgonce/pgonce/internal/telemetry"
)

// result is what became of a guarded request. docs/http.md explains each.
type result string

const (
	committed  result = "committed"
	replayed   result = "replayed"
	rolledBack result = "rolled_back"
	inFlight   result = "in_flight"
	mismatch   result = "mismatch"
	refused    result = "refused"
	cancelled  result = "cancelled"
	failed     result = "failed"
)

// resultOf is the result of a request that the guard answers with err.
func resultOf(r *http.Request, err error) result {
	p, isProblem := errors.AsType[*problem](err)
	switch {
	case p == errInFlight:
		return inFlight
	case p == errReused:
		return mismatch
	case isProblem && p.status < 500:
		return refused
	case hungUp(r):
		return cancelled
	}
	return failed
}

type meters struct {
	requests metric.Int64Counter
	duration metric.Float64Histogram
}

func newMeters(provider metric.MeterProvider) (m meters, err error) {
	meter := telemetry.Meter(provider, "httponce")
	m.requests, err = meter.Int64Counter("pgonce.http.requests", metric.WithUnit("{request}"),
		metric.WithDescription("Guarded requests by what became of them."))
	if err != nil {
		return m, err
	}
	m.duration, err = meter.Float64Histogram("pgonce.http.duration", metric.WithUnit("s"), telemetry.Seconds(),
		metric.WithDescription("Time that a guarded request took, with its handler and its commit."))
	return m, err
}

// count labels a request by its route's pattern. A label that a client chooses,
// such as the path, could make any number of series.
func (m meters) count(r *http.Request, what result, began time.Time) {
	ctx := r.Context()
	if !m.requests.Enabled(ctx) && !m.duration.Enabled(ctx) {
		return
	}
	labels := metric.WithAttributes(attribute.String("route", r.Pattern), attribute.String("result", string(what)))
	m.requests.Add(ctx, 1, labels)
	m.duration.Record(ctx, time.Since(began).Seconds(), labels)
}
