package inbox

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/schema"
)

const (
	// After cancellation, handlers have until drainTime, and the source has
	// until stopTime to store its progress.
	drainTime = 4 * time.Second
	stopTime  = 6500 * time.Millisecond
)

// run is the state of one call of Run.
type run struct {
	in         *Inbox
	routes     routes
	middleware []Middleware
	parked     *notifier
	source     Source
	stop       func()
	health     health

	screen     *screen // nil without a filter
	dispatcher *dispatcher
	gatekeeper *gatekeeper // nil unless a type takes turns
	classes    map[*route]*class

	failingKeys failingKeys
	limits      limits

	// The last poll found these. Only polls touch pollCursor.
	intercepts  atomic.Pointer[map[identity.Parts]string]
	pauses      atomic.Pointer[pauses]
	clockOffset atomic.Int64 // how far the database's clock is ahead
	pollCursor  inboxstore.PollCursor
	pollWanted  chan struct{}
	polling     sync.Mutex // pgoncetest polls too

	warnOfSettings sync.Once
}

func newRun(ctx context.Context, in *Inbox, rs routes, source Source, stop func()) *run {
	cfg := &in.cfg
	s := schedule.New[item](cfg.failurePolicy(source), cfg.Concurrency)
	r := &run{
		in: in, routes: rs, source: source, stop: stop, middleware: in.middleware, parked: newNotifier(in),
		health: health{log: in.report.log, stopping: ctx.Done(), waiting: make([]stopwatch, cfg.Concurrency)},
		screen: newScreen(in), dispatcher: newDispatcher(s), classes: map[*route]*class{unhandled: s.NewClass(1)},
		pollWanted: make(chan struct{}, 1),
	}
	r.gatekeeper = newGatekeeper(r)
	r.pollCursor.TakingTurns = r.gatekeeper.types()
	r.enforce(&pauses{})
	r.offerControls()
	viaPgx, viaSQL := s.NewClass(cfg.SharedTransaction), s.NewClass(cfg.SharedTransaction)
	for _, route := range rs {
		switch {
		case route.many != nil:
			r.classes[route] = s.NewClass(cfg.BatchSize)
		case route.policy != nil:
			r.classes[route] = s.NewClass(cfg.SharedTransaction)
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
	in := r.in
	in.report.log.InfoContext(ctx, "inbox started", "topics", r.source.Topics(), "concurrency", in.cfg.Concurrency)

	drain, endDrain := pace.Linger(ctx, drainTime)
	defer endDrain()
	defer r.parked.start(drain)()
	var wg sync.WaitGroup
	for i := range in.cfg.Concurrency {
		wg.Go(func() { (&worker{run: r, in: in, waiting: &r.health.waiting[i]}).work(ctx, drain) })
	}
	if !inLockstep(r.source) {
		wg.Go(func() { r.keepPolling(ctx, nextPoll) })
	}
	if r.gatekeeper != nil && r.dispatcher.rest != nil {
		wg.Go(func() { r.gatekeeper.keepInSteps(ctx, drain, r.dispatcher.rest.steps) })
	} else if r.gatekeeper != nil {
		wg.Go(func() { r.gatekeeper.keep(ctx, drain) })
	}
	wg.Go(func() { in.keepClean(ctx) })
	if r.screen != nil {
		wg.Go(func() { r.screen.run(ctx, r.dispatcher) })
		wg.Go(func() { r.screen.filter.KeepSaving(ctx) })
	}
	wg.Go(func() {
		<-ctx.Done()
		r.dispatcher.stop()
	})

	returned, err := detach.Call(ctx, stopTime, func() (bool, error) {
		return true, r.source.Consume(place.WithStore(ctx, in.pool, in.schema, in.cfg.Consumer), in.cfg.Consumer, r.deliver)
	})
	if !returned && ctx.Err() != nil {
		in.report.log.WarnContext(ctx, "the source did not stop in time; what it has not acknowledged will come again", "error", describe(err))
		err = nil
	}
	r.stop()
	wg.Wait()
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	return nil
}

// connect waits for PostgreSQL. It ends with the first poll, so that an
// operator's pauses and intercepts are known before any message runs.
func (r *run) connect(ctx context.Context) (nextPoll time.Duration, err error) {
	waits := pace.Backoff(100*time.Millisecond, 2*time.Second)
	for {
		if err = r.register(ctx); err == nil {
			nextPoll, err = r.poll(ctx)
		}
		if schema.Misconfigured(err) {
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
	d := inboxstore.Description{Topics: []string{}, Retention: r.in.cfg.Retention}
	for _, topic := range r.source.Topics() {
		d.Topics = append(d.Topics, identity.Stored(topic))
	}
	slices.Sort(d.Topics)
	d.Handled, d.Ignored = r.routes.types()
	return r.in.store.Register(ctx, d)
}
