package inbox

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/identity"
)

const scope = "github.com/pgonce/pgonce/inbox"

// reporter writes the inbox's logs, metrics and spans.
type reporter struct {
	log      *slog.Logger
	tracer   trace.Tracer
	spanKind []trace.SpanStartOption

	messages, filtered metric.Int64Counter
	filteredBy         metric.AddOption
	duration, delay    metric.Float64Histogram
	byResult           [state.Count][]metric.AddOption // nil for a state that is not counted
	asRetried          []metric.AddOption
	byConsumer         []metric.RecordOption

	duplicates, mismatches, retries sampler
	announced                       atomic.Int64
	announcing                      chan struct{} // held by the announced handler that is running
}

func newReporter(cfg Config) (*reporter, error) {
	consumer := attribute.String("consumer", cfg.Consumer)
	r := &reporter{
		log:        cfg.Logger.With("consumer", cfg.Consumer),
		tracer:     cfg.TracerProvider.Tracer(scope),
		spanKind:   []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attribute.String("pgonce.consumer", cfg.Consumer))},
		byConsumer: []metric.RecordOption{metric.WithAttributeSet(attribute.NewSet(consumer))},
		announcing: make(chan struct{}, 1),
	}
	meter := cfg.MeterProvider.Meter(scope)
	seconds := metric.WithExplicitBucketBoundaries(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)
	var errs [4]error
	r.messages, errs[0] = meter.Int64Counter("pgonce.inbox.messages", metric.WithUnit("{message}"),
		metric.WithDescription("Messages by what became of them."))
	r.duration, errs[1] = meter.Float64Histogram("pgonce.inbox.duration", metric.WithUnit("s"), seconds,
		metric.WithDescription("Time from claim to commit, for each transaction that applied messages."))
	r.delay, errs[2] = meter.Float64Histogram("pgonce.inbox.delay", metric.WithUnit("s"), seconds,
		metric.WithDescription("Time from an event to its commit by the consumer."))
	r.filtered, errs[3] = meter.Int64Counter("pgonce.inbox.filtered", metric.WithUnit("{message}"),
		metric.WithDescription("Duplicates that the front filter turned away."))
	r.filteredBy = metric.WithAttributeSet(attribute.NewSet(consumer))
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	result := func(name string) []metric.AddOption {
		options := []metric.AddOption{metric.WithAttributeSet(attribute.NewSet(consumer, attribute.String("result", name)))}
		// A series that starts at zero lets an alert see its first increase.
		r.messages.Add(context.Background(), 0, options...)
		return options
	}
	r.asRetried = result("retried")
	for _, s := range []state.State{state.Applied, state.Duplicate, state.Mismatch, state.Parked, state.Held, state.Ignored} {
		r.byResult[s] = result(s.String())
	}
	return r, nil
}

// batch reports the jobs of a transaction that have reached a final state.
func (r *reporter) batch(ctx context.Context, jobs []*job, began time.Time) {
	now := time.Now()
	took := now.Sub(began)
	debug, timed := r.log.Enabled(ctx, slog.LevelDebug), r.delay.Enabled(ctx)
	var counts [state.Count]int64
	for _, j := range jobs {
		if !j.State.Final() || j.State == state.Idle {
			continue
		}
		counts[j.State]++
		m := &j.Item.Message
		switch j.State {
		case state.Applied:
			if timed && !m.Time.IsZero() {
				r.delay.Record(ctx, max(0, now.Sub(m.Time).Seconds()), r.byConsumer...)
			}
		case state.Duplicate:
			r.duplicate(ctx, j, &r.duplicates, "duplicate message skipped")
		case state.Mismatch:
			r.duplicate(ctx, j, &r.mismatches, "duplicate message skipped, but its payload differs: the producer may be reusing a biz ID")
		case state.Parked:
			r.log.ErrorContext(ctx, "message parked; later messages of its key are held", naming(m, "attempts", j.Attempts, "error", j.Verdict.Reason)...)
		default:
		}
		if debug {
			r.log.DebugContext(ctx, "message handled", naming(m, "result", j.State.String(), "took", took)...)
		}
	}
	for s, n := range counts {
		if n > 0 && r.byResult[s] != nil {
			r.messages.Add(ctx, n, r.byResult[s]...)
		}
	}
	if counts[state.Applied] > 0 {
		r.duration.Record(ctx, took.Seconds(), r.byConsumer...)
	}
}

func (r *reporter) turnedAway(ctx context.Context, duplicates []*job, began time.Time) {
	if len(duplicates) > 0 {
		r.batch(ctx, duplicates, began)
		r.filtered.Add(ctx, int64(len(duplicates)), r.filteredBy)
		r.log.DebugContext(ctx, "the filter turned duplicates away", "messages", len(duplicates))
	}
}

func (r *reporter) duplicate(ctx context.Context, j *job, s *sampler, text string) {
	if unlogged, ok := s.allow(time.Now()); ok {
		r.log.WarnContext(ctx, text, naming(&j.Item.Message, "first_applied", time.UnixMicro(j.Item.firstClaimed).UTC(), "unlogged", unlogged)...)
	}
}

func (r *reporter) retry(ctx context.Context, j *job, err error, took time.Duration) {
	r.messages.Add(ctx, 1, r.asRetried...)
	level := slog.LevelDebug
	unlogged, ok := r.retries.allow(time.Now())
	if ok {
		level = slog.LevelWarn
	}
	r.log.Log(ctx, level, "message failed and will be retried", naming(&j.Item.Message,
		"result", "retried", "took", took, "attempts", j.Attempts, "error", describe(err), "unlogged", unlogged)...)
}

func (r *reporter) rolledBack(ctx context.Context, messages int, err error) {
	r.log.DebugContext(ctx, "shared transaction rolled back", "messages", messages, "error", describe(err))
}

func (r *reporter) abandoned(ctx context.Context, jobs []*job) {
	r.log.ErrorContext(ctx, "a handler ignores its context; its transaction is rolled back and its goroutine left behind",
		naming(&jobs[0].Item.Message, "messages", len(jobs))...)
}

// announce names a handler's messages before it runs, so that the log shows
// which one crashed the process: the first calls after a start at INFO, later
// ones at DEBUG. Those first calls take turns where they are quick, which makes
// the last line the guilty one. The caller runs the result after the handler.
func (r *reporter) announce(ctx context.Context, messages []Message) (returned func()) {
	const firstCalls, turn = 16, 100 * time.Millisecond
	level, returned := slog.LevelDebug, func() {}
	if r.announced.Load() < firstCalls && r.announced.Add(1) <= firstCalls {
		level = slog.LevelInfo
		select {
		case r.announcing <- struct{}{}:
			returned = func() { <-r.announcing }
		case <-time.After(turn):
		}
	}
	if r.log.Enabled(ctx, level) {
		r.log.Log(ctx, level, "handler starting", naming(&messages[0], "messages", len(messages))...)
	}
	return returned
}

// naming returns the attributes that name a message, in the form that an
// operator's commands take, followed by more.
func naming(m *Message, more ...any) []any {
	id := m.stored()
	tenant, source := identity.Unfold(id.Source)
	attrs := []any{"message_id", identity.Stored(m.ID), "biz_id", id.BizID, "source", source, "type", id.Type}
	if tenant != "" {
		attrs = append(attrs, "tenant", tenant)
	}
	if id.Occurrence != "" {
		attrs = append(attrs, "occurrence", id.Occurrence)
	}
	if m.Topic != "" {
		attrs = append(attrs, "topic", identity.Stored(m.Topic), "key", identity.Plain(tenant, identity.Stored(m.orderKey)))
	}
	return append(attrs, more...)
}

// sampler lets ten lines a second through, and counts the rest.
type sampler struct {
	mu               sync.Mutex
	since            time.Time
	logged, unlogged int
}

func (s *sampler) allow(now time.Time) (unlogged int, ok bool) {
	const perSecond = 10
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.since) >= time.Second {
		s.since, s.logged = now, 0
	}
	if s.logged == perSecond {
		s.unlogged++
		return 0, false
	}
	s.logged++
	unlogged, s.unlogged = s.unlogged, 0
	return unlogged, true
}
