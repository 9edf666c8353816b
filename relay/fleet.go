package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

// minFleetConnections leaves two for the shared statements, and two for the outboxes' own.
const minFleetConnections = 4

// Fleet publishes the events of many outboxes: every schema that matches a pattern,
// in each of some databases. Each outbox keeps its own lease and all the promises,
// as under a [Relay]. The package's documentation says what they share.
type Fleet struct {
	patterns schema.Patterns
	shards   []*shard
	// holder starts the holder's name in each of this fleet's leases.
	holder    string
	leaseTime time.Duration
	log       *slog.Logger
	brokers   *sharedPings // nil unless the publisher is a ClusterPublisher
	pinger    pinger       // nil unless the publisher is one
	// newRelay returns the relay of one of a shard's outboxes.
	newRelay func(*shard, schema.Name) *Relay

	running atomic.Bool
}

// NewFleet checks its arguments. It does not touch the databases or the broker.
//
// databases has a pool, of four connections or more, under the name that logs and
// metrics are to use. Each of schemas is a name in which * stands for any text, such
// as "tenant_*". Config.Schema must be empty. The publisher is as for [New], and is
// called by several outboxes at once, also for one topic. If it has a method
// Ping(context.Context) error, the fleet asks others for outboxes only while that passes.
func NewFleet(databases map[string]*pgxpool.Pool, schemas []string, publisher message.Publisher, cfg Config) (*Fleet, error) {
	patterns, err := schema.ParsePatterns(schemas)
	switch {
	case err != nil:
		return nil, fmt.Errorf("relay: %w", err)
	case cfg.Schema != "":
		return nil, errors.New("relay: Config.Schema is for a single outbox: leave it empty, and add the name to schemas")
	case len(databases) == 0 || publisher == nil || slices.Contains(slices.Collect(maps.Values(databases)), nil):
		return nil, errors.New("relay: a pool or the publisher is missing: pass a pool for each database, and a publisher")
	}
	newRelay, err := relayMaker(publisher, cfg)
	if err != nil {
		return nil, err
	}
	model := newRelay()
	f := &Fleet{patterns: patterns, holder: model.holder, leaseTime: model.leaseTime, log: model.log}
	f.pinger, _ = publisher.(pinger)
	if model.cluster != nil {
		f.brokers = &sharedPings{ClusterPublisher: model.cluster, pinging: make(chan struct{}, 1)}
	}
	f.newRelay = func(s *shard, name schema.Name) *Relay {
		r := newRelay()
		r.store, r.holder, r.log, r.meters = s.group.Store(name), s.holder, s.log.With("schema", name), r.meters.forOutbox(s.name, name)
		if f.brokers != nil {
			r.cluster = f.brokers
		}
		return r
	}
	for i, name := range slices.Sorted(maps.Keys(databases)) {
		if most := databases[name].Stat().MaxConns(); most < minFleetConnections {
			return nil, fmt.Errorf("relay: the pool of database %s has %d connections: give pool_max_conns=%d or more", name, most, minFleetConnections)
		}
		f.shards = append(f.shards, newShard(f, name, databases[name], i))
	}
	return f, nil
}

// Run publishes the outboxes whose leases this fleet holds, until ctx is done. It then
// finishes what is in flight, frees the leases, and returns nil within 7 s.
//
// It finds a new schema within seconds, and waits out whatever is wrong with a database
// or a schema. It returns an error only if every database refuses the role at start.
func (f *Fleet) Run(ctx context.Context) error {
	if !f.running.CompareAndSwap(false, true) {
		return errors.New("relay: Run is already running: make another Fleet to share the outboxes with")
	}
	defer f.running.Store(false)
	handover, cancel := pace.Linger(ctx, drainTime+handoverTime)
	defer cancel()
	ctx, stop := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer stop()
	for _, s := range f.shards {
		workers.Go(func() { s.run(ctx, handover) })
	}
	for pace.Sleep(ctx, balanceRounds*f.roundTime()) {
		if err := f.refusal(); err != nil {
			return fmt.Errorf("relay: %w", err)
		}
		f.balance(ctx)
	}
	return nil
}

// roundTime is the time between two looks at an outbox.
func (f *Fleet) roundTime() time.Duration { return min(f.leaseTime/6, time.Second) }

// refusal returns an error if no database has ever answered, and waiting would mend none.
func (f *Fleet) refusal() error {
	var errs []error
	for _, s := range f.shards {
		err := s.trouble.Err()
		if s.started.Load() || !schema.Misconfigured(err) {
			return nil
		}
		errs = append(errs, fmt.Errorf("database %s: %w", s.name, err))
	}
	return errors.Join(errs...)
}

func (f *Fleet) members() (all []*member) {
	for _, s := range f.shards {
		all = append(all, s.currentMembers()...)
	}
	return all
}

// busy counts the outboxes that are reading or sending. They divide among them
// the memory that one relay may use.
func (f *Fleet) busy() (n int) {
	for _, s := range f.shards {
		for _, m := range s.currentMembers() {
			if t := m.term.Load(); t != nil && t.busy() {
				n++
			}
		}
	}
	return n
}

// Ready returns nil while the fleet publishes or stands by for at least one outbox,
// or while no database has any, not even one that is forbidden or not migrated. So one
// tenant's trouble, which the log and package admin report, does not take a relay away
// from the others.
func (f *Fleet) Ready() error {
	var first error
	for _, s := range f.shards {
		if err := s.trouble.Err(); err != nil {
			first = cmp.Or(first, fmt.Errorf("relay: database %s: %w", s.name, err))
			continue
		}
		if !s.started.Load() {
			first = cmp.Or(first, errStarting)
		}
		if err := s.unusable.Err(); err != nil {
			first = cmp.Or(first, fmt.Errorf("relay: database %s: %w", s.name, err))
		}
		for _, m := range s.currentMembers() {
			err := m.Ready()
			if err == nil {
				return nil
			}
			first = cmp.Or(first, fmt.Errorf("%w (database %s, schema %s)", err, s.name, m.name))
		}
	}
	return first
}
