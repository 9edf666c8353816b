package admin

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/telemetry"
)

const (
	gaugeTimeout = 8 * time.Second // below Prometheus's default for a scrape
	gaugeMaxAge  = 2 * time.Second
)

// Observe reports Status as gauges named pgonce.outbox.* and pgonce.inbox.*,
// until stop is called. A nil provider means OpenTelemetry's global one.
//
// Its cost is bounded. It reads only when the gauges are collected, estimates
// large counts as Status does, and reuses a reading for two seconds, or for ten
// times as long as the reading took. While any database cannot be read,
// pgonce.status.up is 0, and gauges are absent rather than stale: those of a
// consumer's database, or for the outbox's all of them.
func (a *Admin) Observe(provider metric.MeterProvider) (stop func() error, err error) {
	return observe(provider, a.kafka != nil, (&statusCache{admin: a}).read)
}

func observe(provider metric.MeterProvider, withBroker bool, read func(context.Context) (Status, error)) (stop func() error, err error) {
	return observeEach(provider, withBroker, func(ctx context.Context, o metric.Observer, report reporter) {
		s, err := read(ctx)
		report(o, s, err, true)
	})
}

// reporter observes the gauges of one status, as it was read with err.
type reporter func(o metric.Observer, s Status, err error, withOutbox bool)

// observeEach has collect called whenever the gauges are collected.
func observeEach(provider metric.MeterProvider, withBroker bool, collect func(context.Context, metric.Observer, reporter)) (stop func() error, err error) {
	meter := telemetry.Meter(provider, "admin")
	var all []metric.Observable
	gauge := func(name, unit, description string) metric.Float64Observable {
		g, gaugeErr := meter.Float64ObservableGauge("pgonce."+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, err = append(all, g), errors.Join(err, gaugeErr)
		return g
	}
	var (
		up          = gauge("status.up", "", "1 if the last reading of every database succeeded.")
		problems    = gauge("status.problems", "{problem}", "Problems in the verdict, by kind and consumer.")
		backlog     = gauge("outbox.backlog", "{event}", "Events that are due and not yet published.")
		oldest      = gauge("outbox.oldest_age", "s", "How long the oldest event of the backlog has been due.")
		scheduled   = gauge("outbox.scheduled", "{event}", "Events that are not yet due.")
		parked      = gauge("outbox.parked", "{event}", "Events that the broker refused and that wait for an operator.")
		held        = gauge("outbox.held", "{event}", "Events behind a parked event of their key.")
		gaps        = gauge("outbox.gaps", "{gap}", "Open ranges of positions below the mark.")
		oldestGap   = gauge("outbox.oldest_gap_age", "s", "How long the oldest gap has been open.")
		leased      = gauge("outbox.leased", "", "1 while some relay holds the lease. Absent where the outbox has only readers.")
		inboxParked = gauge("inbox.parked", "{message}", "Messages that wait for an operator.")
		inboxHeld   = gauge("inbox.held", "{message}", "Messages that wait for their key, a pause or their turn.")
		retrying    = gauge("inbox.retrying", "{message}", "Messages that wait for their next attempt.")
		breakers    = gauge("inbox.open_breakers", "{breaker}", "Breakers that are open and keep messages waiting.")
		retryingAge = gauge("inbox.oldest_retrying", "s", "How long the oldest retrying message has been failing.")
		lag         = gauge("inbox.lag", "{message}", "Messages at the broker that are not yet acknowledged.")
		lagAge      = gauge("inbox.lag_age", "s", "The age of the oldest message that is not yet acknowledged.")
		lagUp       = gauge("inbox.lag_up", "", "1 if the broker told the lag, and 0 if it was asked in vain.")
		sagasOpen   = gauge("saga.open", "{saga}", "Sagas that have not ended.")
		sagasStuck  = gauge("saga.stuck", "{saga}", "Sagas that have taken no step for longer than their StuckAfter.")
		anomalies   = map[string]metric.Float64Observable{
			kindSkipped:  gauge("inbox.skipped", "{message}", "Records that left the broker unread, until an operator clears them."),
			kindMismatch: gauge("inbox.mismatches", "{message}", "Messages that reused an identity, until an operator clears them."),
			kindRewind:   gauge("outbox.rewinds", "{rewind}", "Times that the outbox's database went back, until an operator clears them."),
		}
	)
	if err != nil {
		return nil, err
	}
	report := func(o metric.Observer, s Status, err error, withOutbox bool) {
		o.ObserveFloat64(up, oneIf(err == nil))
		if failed(err) {
			return
		}
		if withOutbox {
			o.ObserveFloat64(backlog, float64(s.Pending))
			o.ObserveFloat64(oldest, s.OldestPendingSeconds)
			o.ObserveFloat64(scheduled, float64(s.Scheduled))
			o.ObserveFloat64(parked, float64(s.Parked))
			o.ObserveFloat64(held, float64(s.Held))
			o.ObserveFloat64(gaps, float64(s.Gaps))
			o.ObserveFloat64(oldestGap, s.OldestGapSeconds)
			if !s.WithoutRelay {
				o.ObserveFloat64(leased, oneIf(s.ActiveRelay != ""))
			}
		}
		for _, c := range s.Consumers {
			name := metric.WithAttributes(attribute.String("consumer", c.Name))
			o.ObserveFloat64(inboxParked, float64(c.Parked), name)
			o.ObserveFloat64(inboxHeld, float64(c.Held), name)
			o.ObserveFloat64(retrying, float64(c.Retrying), name)
			o.ObserveFloat64(breakers, float64(c.OpenBreakers), name)
			o.ObserveFloat64(retryingAge, c.OldestRetryingSeconds, name)
			if c.LagUnknown == "" {
				o.ObserveFloat64(lag, float64(c.Lag), name)
				o.ObserveFloat64(lagAge, c.LagSeconds, name)
			}
			if withBroker && len(c.Topics) > 0 {
				o.ObserveFloat64(lagUp, oneIf(c.LagUnknown == ""), name)
			}
		}
		for _, c := range sagasByName(s.Sagas) {
			name := metric.WithAttributes(attribute.String("consumer", c.Consumer), attribute.String("saga", c.Name))
			o.ObserveFloat64(sagasOpen, float64(c.Count), name)
			o.ObserveFloat64(sagasStuck, float64(c.Stuck), name)
		}
		for series, count := range problemCounts(s) {
			labels := []attribute.KeyValue{attribute.String("kind", series.kind)}
			if series.consumer != "" {
				labels = append(labels, attribute.String("consumer", series.consumer))
			}
			o.ObserveFloat64(problems, float64(count), metric.WithAttributes(labels...))
		}
		for series, count := range anomalyCounts(s) {
			var labels []attribute.KeyValue
			if series.kind != kindRewind {
				labels = append(labels, attribute.String("consumer", series.consumer), attribute.String("topic", series.topic))
			}
			o.ObserveFloat64(anomalies[series.kind], float64(count), metric.WithAttributes(labels...))
		}
	}
	registration, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		collect(ctx, o, report)
		return nil
	}, all...)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}

type problemSeries struct{ kind, consumer string }

// problemCounts has a zero for each kind that only this gauge reports.
func problemCounts(s Status) map[problemSeries]int {
	counts := map[problemSeries]int{{kind: kindBroker}: 0, {kind: kindRelayFrozen}: 0, {kind: kindCannotPublish}: 0, {kind: kindTopicUnread}: 0}
	for _, c := range s.Consumers {
		for _, kind := range []string{kindConsumerDown, kindPaused, kindBreakerOpen, kindLimit} {
			counts[problemSeries{kind, c.Name}] = 0
		}
	}
	for _, p := range s.Verdict.Problems {
		counts[problemSeries{p.Kind, p.Consumer}]++
	}
	return counts
}

type anomalySeries struct{ kind, consumer, topic string }

// anomalyCounts has a zero for each topic that is in order. A loss of unknown size
// counts as one, so that its alert fires.
func anomalyCounts(s Status) map[anomalySeries]int64 {
	counts := map[anomalySeries]int64{{kind: kindRewind}: 0}
	for _, c := range s.Consumers {
		for _, topic := range c.Topics {
			counts[anomalySeries{kindSkipped, c.Name, topic}] = 0
			counts[anomalySeries{kindMismatch, c.Name, topic}] = 0
		}
	}
	for _, g := range s.Anomalies {
		counts[anomalySeries{g.Kind, g.Consumer, g.Topic}] += max(g.Count, 1)
	}
	return counts
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// statusCache lets any number of scrapers share one reading.
type statusCache struct {
	admin   *Admin
	mu      sync.Mutex
	status  Status
	expires time.Time
	trouble pace.Trouble
}

// read fails as Admin.Status does.
func (c *statusCache) read(ctx context.Context) (Status, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().After(c.expires) {
		ctx, cancel := context.WithTimeout(ctx, gaugeTimeout)
		defer cancel()
		status, cost, err := c.admin.readStatus(ctx, operatordb.MostCounted)
		if err == nil {
			c.trouble.Clear()
		} else if c.trouble.Fail(err) {
			c.admin.log.Warn("cannot read the status for the gauges", "error", err)
		}
		c.status, c.expires = status, time.Now().Add(max(gaugeMaxAge, 10*cost))
	}
	return c.status, c.trouble.Err()
}
