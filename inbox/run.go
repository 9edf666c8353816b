package inbox

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// After cancellation, handlers have until drainTime, and the source has
	// until stopTime to store its progress.
	drainTime = 4 * time.Second
	stopTime  = 6500 * time.Millisecond
)

// run is the state of one call of Run.
type run struct {
	*Inbox
	routes routes
	source Source
	stop   func()
	health health

	front    *front // nil without a filter
	queue    *scheduler
	classes  map[*route]*class
	alone    *class // messages on their way to inbox_aside
	redriven *class

	intercepts  atomic.Pointer[map[Identity]string]
	full        atomic.Bool // MaxFailingKeys is reached
	littleAside atomic.Bool
	nudge       chan struct{}
}

func newRun(ctx context.Context, in *Inbox, rs routes, source Source, stop func()) *run {
	q := newScheduler()
	r := &run{
		Inbox: in, routes: rs, source: source, stop: stop,
		health: health{log: in.report.log, stopping: ctx.Done(), waiting: make([]stopwatch, in.cfg.Concurrency)},
		queue:  q, alone: q.addClass(1), redriven: q.addClass(1), nudge: make(chan struct{}, 1),
	}
	r.front = newFront(r)
	viaPgx, viaSQL := q.addClass(in.cfg.SharedTransaction), q.addClass(in.cfg.SharedTransaction)
	r.classes = map[*route]*class{unhandled: r.alone}
	for _, route := range rs {
		switch {
		case route.many != nil:
			r.classes[route] = q.addClass(in.cfg.BatchSize)
		case route.viaSQL:
			r.classes[route] = viaSQL
		default:
			r.classes[route] = viaPgx
		}
	}
	return r
}

func (r *run) consume(ctx context.Context) error {
	nextPoll, err := r.connect(ctx)
	if err != nil || ctx.Err() != nil {
		return err
	}
	r.report.log.InfoContext(ctx, "inbox started", "topics", r.source.Topics(), "concurrency", r.cfg.Concurrency)

	drain, endDrain := pace.Linger(ctx, drainTime)
	defer endDrain()
	patience, endPatience := pace.Linger(ctx, stopTime)
	defer endPatience()

	var wg sync.WaitGroup
	for i := range r.cfg.Concurrency {
		wg.Go(func() { (&worker{run: r, waiting: &r.health.waiting[i]}).work(ctx, drain) })
	}
	wg.Go(func() { r.watch(ctx, nextPoll) })
	wg.Go(func() { r.keepClean(ctx) })
	if r.front != nil {
		wg.Go(func() { r.front.screen(ctx) })
		wg.Go(func() { r.front.save(ctx) })
	}
	wg.Go(func() {
		<-ctx.Done()
		r.queue.stop()
	})
	consumed := make(chan error, 1)
	go func() {
		consumed <- r.source.Consume(place.WithStore(ctx, r.pool, r.schema, r.cfg.Consumer), r.cfg.Consumer, r.deliver)
	}()

	select {
	case err = <-consumed:
	case <-patience.Done():
		r.report.log.WarnContext(ctx, "the source did not stop in time; what it has not acknowledged will come again")
	}
	r.stop()
	wg.Wait()
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	return nil
}

// connect waits for PostgreSQL. It ends with the first poll, so that an
// operator's intercepts are known before any message runs.
func (r *run) connect(ctx context.Context) (nextPoll time.Duration, err error) {
	waits := pace.Backoff(100*time.Millisecond, 2*time.Second)
	for {
		if err = r.register(ctx); err == nil {
			nextPoll, err = r.poll(ctx)
		}
		if err = r.schema.Explain(err); schema.Misconfigured(err) {
			return 0, err
		}
		if ctx.Err() == nil && !isConflict(err) {
			r.health.polled(err)
		}
		if err == nil || !pace.Sleep(ctx, waits.NextBackOff()) {
			return nextPoll, nil
		}
	}
}

func (r *run) register(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	if err := r.schema.Check(ctx, r.pool); err != nil {
		return err
	}
	if _, err := r.pool.Exec(ctx, r.sql.addConsumer, r.cfg.Consumer); err != nil {
		return err
	}
	topics := []string{}
	for _, topic := range r.source.Topics() {
		topics = append(topics, identity.Stored(topic))
	}
	slices.Sort(topics)
	handled, skipped := r.routes.types()
	_, err := r.pool.Exec(ctx, r.sql.describeConsumer, r.cfg.Consumer, topics, handled, skipped, r.cfg.Retention.Microseconds())
	return err
}

// deliver never calls Done itself: the source may hold a lock that Done takes.
func (r *run) deliver(right context.Context, records []Record) {
	items := make([]item, 0, len(records))
	var unwanted []*item
	for _, rec := range records {
		m, err := read(rec, r.cfg.Identify)
		route := r.routes.ofMessage(&m)
		if err != nil {
			route = unhandled
			if typ := rec.Headers[wire.Type]; typ != "" && r.cfg.Identify == nil && r.routes.of(typ) == ignored {
				route = ignored
			}
			if m.Payload == nil && r.routes[Tombstone] == ignored {
				route = ignored
			}
		}
		if route == ignored {
			unwanted = append(unwanted, &item{Message: m, stored: m.stored(), done: rec.Done, result: skipped})
			continue
		}
		items = append(items, item{
			Message: m, stored: m.stored(), origin: rec.Origin, route: route, class: r.classes[route], right: right, done: rec.Done,
		})
		if err != nil {
			items[len(items)-1].setback = parkFor(err)
		}
	}
	if len(unwanted) > 0 {
		go func() {
			r.report.batch(right, unwanted, time.Now())
			for _, it := range unwanted {
				it.finish(nil)
			}
		}()
	}
	// The source bounds what waits here.
	if r.front == nil {
		r.schedule(right, items)
	} else if !r.front.arrivals.put(math.MaxInt, delivery{right, items}) {
		go turnBack(items)
	}
}

func (r *run) schedule(right context.Context, items []item) {
	if !r.queue.add(right, items) {
		go turnBack(items)
	}
}

func turnBack(items []item) {
	for i := range items {
		items[i].finish(errStopping)
	}
}
