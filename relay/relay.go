package relay

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	defaultLease = 6 * time.Second
	minLease     = time.Second
	maxLease     = 5 * time.Minute
	standbyPoll  = 400 * time.Millisecond
)

var errStarting = errors.New("relay: not running yet")

// Config configures a Relay. The zero value is ready for production.
type Config struct {
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string
	// Name tells operators which relay is active. The default is the host's name.
	Name string
	// Lease is how long standbys wait for an active relay that has gone silent:
	// from 1 s to 5 min, 6 s by default.
	Lease time.Duration
	// Retention is how long published events stay, for trace, replay and
	// reconciliation. The default is 7 days; a negative value keeps them for good.
	Retention time.Duration
	// Archive moves expired events to the table outbox_archive instead of
	// deleting them.
	Archive bool
	// DiscardRetention, if positive, is how long the record of a discarded event
	// stays. It never goes before the event does.
	DiscardRetention time.Duration
	// ExcludeTopics, separated by commas, are left to the consumers that read the outbox
	// themselves, with inbox.FromOutbox.
	// The relay passes their events by and never comes back for them.
	// Give all relays of an outbox the same.
	ExcludeTopics string
	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// TracerProvider and MeterProvider default to OpenTelemetry's global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Relay publishes the events of one outbox.
type Relay struct {
	store     *outboxstore.Store
	publish   publishFunc
	cluster   ClusterPublisher // nil unless the publisher is one
	holder    string
	leaseTime time.Duration
	retention outboxstore.Retention
	excluded  []string // sorted
	log       *slog.Logger
	meters    *meters

	// Between terms these belong to Run, and during one to its reader.
	seen outboxstore.Sighting
	// unrecorded is what was seen before a rewind that outbox_rewind does not have yet.
	unrecorded *outboxstore.Sighting

	running, active, started   atomic.Bool
	dbTrouble, publishingStall pace.Trouble
	troubles                   troubles
}

// New checks cfg. It does not touch the database or the broker.
//
// A publisher that is no [BatchPublisher] gets one event per call and one call
// per key at a time, many keys at once. It must return only once the broker has
// stored the event, and keep the order of the "ce_partitionkey" metadata. A
// message's Payload is nil for a tombstone, and for nothing else.
// Closing the pool and the publisher is left to the caller.
func New(pool *pgxpool.Pool, publisher message.Publisher, cfg Config) (*Relay, error) {
	if pool == nil || publisher == nil {
		return nil, errors.New("relay: the pool or the publisher is nil: pass both")
	}
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("relay: Config.Schema: %w", err)
	}
	newRelay, err := relayMaker(publisher, cfg)
	if err != nil {
		return nil, err
	}
	r := newRelay()
	r.store = outboxstore.New(pool, name)
	return r, nil
}

// relayMaker checks what of cfg is not about the schema. The relays that its result
// returns have one name, one limit on the publisher's calls, and no store yet.
func relayMaker(publisher message.Publisher, cfg Config) (func() *Relay, error) {
	lease := cmp.Or(cfg.Lease, defaultLease)
	if lease < minLease || lease > maxLease {
		return nil, fmt.Errorf("relay: Config.Lease is %s: give %s to %s", lease, minLease, maxLease)
	}
	meters, err := newMeters(cfg.MeterProvider, cfg.TracerProvider)
	if err != nil {
		return nil, fmt.Errorf("relay: Config.MeterProvider: %w", err)
	}
	excluded, err := wire.ParseTopics(strings.FieldsFunc(cfg.ExcludeTopics, func(r rune) bool { return r == ',' }))
	if err != nil {
		return nil, fmt.Errorf("relay: Config.ExcludeTopics: %w", err)
	}
	host, _ := os.Hostname()
	// The suffix keeps two relays of one name apart.
	holder := safe.Text(cmp.Or(cfg.Name, host, "relay"), 200) + "/" + rand.Text()[:8]
	cluster, _ := publisher.(ClusterPublisher)
	publish := publishThrough(publisher)
	return func() *Relay {
		return &Relay{
			publish:   publish,
			cluster:   cluster,
			holder:    holder,
			leaseTime: lease,
			excluded:  excluded,
			retention: outboxstore.Retention{Keep: cmp.Or(cfg.Retention, follow.DefaultRetention), Archive: cfg.Archive, Discards: cfg.DiscardRetention, Batch: follow.CleanBatch},
			log:       cmp.Or(cfg.Logger, slog.Default()).With("relay", holder),
			meters:    meters,
		}
	}, nil
}

// Run publishes whenever this relay holds the lease, until ctx is done. It then
// finishes what is in flight, hands the lease over, and returns nil within 7 s.
//
// Run waits out outages of the database and the broker. It returns an error
// only at start, if the schema is not migrated or the database refuses the role.
func (r *Relay) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("relay: Run is already running: make another Relay for a standby")
	}
	defer r.running.Store(false)
	defer r.started.Store(false)
	r.setActive(ctx, false)
	handover, cancel := pace.Linger(ctx, drainTime+handoverTime)
	defer cancel()
	defer r.release(handover)
	ctx, stop := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() { r.watchActiveRelay(ctx, r.store.CutOffTerm) })
	defer watching.Wait()
	defer stop()

	pause := pace.Backoff(50*time.Millisecond, 2*time.Second)
	for checked := false; ; {
		began := time.Now()
		var err error
		if !checked {
			err = r.store.CheckSchema(ctx)
			checked = err == nil
		}
		if checked {
			err = r.serveTerm(ctx, handover, func(ctx, handover context.Context, t *term) error { return t.run(ctx, handover) })
		}
		if ctx.Err() != nil {
			return nil
		}
		if !r.started.Load() && schema.Misconfigured(err) {
			return fmt.Errorf("relay: %w", err)
		}

		if err == nil || time.Since(began) > time.Minute {
			pause.Reset()
		}
		wait := standbyPoll
		if err != nil {
			if r.noteFailure(err, false); !errors.Is(err, outboxstore.ErrLeaseLost) {
				wait = pause.NextBackOff()
			}
		}
		if !pace.Sleep(ctx, wait) {
			return nil
		}
	}
}

// serveTerm publishes for one term if the lease is free, and returns nil if it is not.
func (r *Relay) serveTerm(ctx, handover context.Context, run func(ctx, handover context.Context, t *term) error) error {
	t, err := r.acquire(ctx)
	if err != nil {
		return fmt.Errorf("take the lease: %w", err)
	}
	if t == nil {
		if r.databaseWorks() {
			r.log.Info("standing by")
		}
		return nil
	}
	defer r.publishingStall.Clear()
	defer r.troubles.reset()
	defer r.setActive(ctx, false)
	return run(ctx, handover, t)
}

// noteFailure records and logs why a term has ended, or could not begin. While
// failures go on it logs few of them, unless isNews.
func (r *Relay) noteFailure(err error, isNews bool) {
	if errors.Is(err, outboxstore.ErrLeaseLost) {
		r.log.Warn("standing down", "reason", err)
		return
	}
	if r.seen.Server.Synchronous && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w; commits wait for a synchronous standby: check that it is connected", err)
	}
	if r.dbTrouble.Fail(err) || isNews {
		r.log.Error("not publishing; will keep trying", "error", err)
	}
}

// databaseWorks records a success, and reports whether it is the first since
// the start or a failure.
func (r *Relay) databaseWorks() bool {
	recovered := r.dbTrouble.Clear()
	return !r.started.Swap(true) || recovered
}

func (r *Relay) setActive(ctx context.Context, active bool) {
	r.active.Store(active)
	r.meters.setActive(ctx, active)
}

// Active reports whether this relay is the one that publishes.
func (r *Relay) Active() bool { return r.active.Load() }

// Ready returns nil while the relay publishes or stands by, and otherwise what
// stops it. A parked event or an unavailable topic does not make it unready,
// but an unavailable partition does.
func (r *Relay) Ready() error {
	if err := cmp.Or(r.dbTrouble.Err(), r.troubles.unready(), r.publishingStall.Err()); err != nil {
		return fmt.Errorf("relay: %w", err)
	}
	if !r.started.Load() {
		return errStarting
	}
	return nil
}
