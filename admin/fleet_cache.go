package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/singleflight"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/telemetry"
)

const (
	// A database that is still being read after cachedWait is shown as it was last
	// time, unless that was longer ago than cachedMaxAge.
	cachedWait   = 7 * time.Second
	cachedMaxAge = time.Minute
	// shardTimeout ends the reading of one database.
	shardTimeout = 5 * time.Minute
)

var errStillReading = errors.New("its outboxes are still being read")

// fleetCache lets any number of scrapers and browsers share one reading.
type fleetCache struct {
	// shards maps a database's name to its last *timedStatus, and reading has those under way.
	shards  sync.Map
	reading singleflight.Group

	mu      sync.Mutex
	status  FleetStatus
	expires time.Time
	trouble pace.Trouble
}

type timedStatus struct {
	shardStatus
	at time.Time
}

// CachedStatus is [Fleet.Status] for a caller that asks again and again, such as a web page.
// It answers within about 8 seconds, from a reading that all callers share and that may be
// some seconds old. The result must not be changed.
//
// An outbox with no problem, backlog or consumer is read again only once its log or lease
// has changed, or after 5 to 10 minutes. So idle outboxes cost little, but their count of
// scheduled events may be that old.
func (f *Fleet) CachedStatus(ctx context.Context) FleetStatus {
	r := &f.cache
	r.mu.Lock()
	defer r.mu.Unlock()
	began := time.Now()
	if began.Before(r.expires) {
		return r.status
	}
	// Others will use this reading, so it outlives the caller that asked.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), gaugeTimeout)
	defer cancel()
	status, err := f.combine(ctx, operatordb.MostCounted, func(s *shard, brokerError func() string) shardStatus {
		return f.cachedShard(ctx, s, brokerError)
	})
	if err != nil && r.trouble.Fail(err) {
		f.shared.log.Warn("cannot read all of the status", "error", err)
	}
	r.status, r.expires = status, time.Now().Add(min(max(gaugeMaxAge, 4*time.Since(began)), cachedMaxAge/4))
	return status
}

// cachedShard waits only so long for a database, whose reading then goes on by itself.
func (f *Fleet) cachedShard(ctx context.Context, s *shard, brokerError func() string) shardStatus {
	last := func() *timedStatus {
		stored, _ := f.cache.shards.LoadOrStore(s.name, &timedStatus{})
		return stored.(*timedStatus)
	}
	select {
	case <-f.cache.reading.DoChan(s.name, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shardTimeout)
		defer cancel()
		status := f.readShard(ctx, s, operatordb.MostCounted, brokerError, last().outboxes)
		f.cache.shards.Store(s.name, &timedStatus{status, time.Now()})
		return nil, nil
	}):
	case <-time.After(cachedWait):
	}
	if status := last(); time.Since(status.at) < cachedMaxAge {
		return status.shardStatus
	}
	return f.unreadableShard(s, errStillReading)
}

// Observe is [Admin.Observe] for [Fleet.CachedStatus]. The gauges of each outbox, and of the
// consumers in its schema, have the labels database and schema. With the schema "*",
// pgonce.status.up says whether a database can be listed. Of more than 1,000 outboxes,
// only that many have gauges: first those with problems.
func (f *Fleet) Observe(provider metric.MeterProvider) (stop func() error, err error) {
	return observeEach(provider, f.shared.kafka != nil, func(ctx context.Context, o metric.Observer, report reporter) {
		all := f.CachedStatus(ctx)
		report(o, all.shared, partial(all.shared), false)
		listed := map[string]error{}
		outboxes := slices.SortedStableFunc(slices.Values(all.Outboxes), func(a, b Status) int { return cmp.Compare(oneIf(a.Verdict.OK), oneIf(b.Verdict.OK)) })
		for i, s := range outboxes {
			var err error
			if len(s.Unreadable) > 0 {
				err = errors.New(s.Unreadable[0].Error)
			}
			if s.Schema == "" {
				listed[s.Database] = err
			} else if i < telemetry.MaxOutboxLabels {
				report(labelled{o, metric.WithAttributes(telemetry.Outbox(s.Database, s.Schema)...)}, s, err, true)
			}
		}
		for _, s := range f.shards {
			report(labelled{o, metric.WithAttributes(telemetry.Outbox(s.name, "*")...)}, Status{}, listed[s.name], false)
		}
	})
}

// partial returns ErrPartial if a status lacks a database.
func partial(s Status) error {
	if len(s.Unreadable) > 0 {
		return ErrPartial
	}
	return nil
}

// labelled adds labels to all that is observed.
type labelled struct {
	metric.Observer
	labels metric.ObserveOption
}

func (l labelled) ObserveFloat64(gauge metric.Float64Observable, value float64, options ...metric.ObserveOption) {
	l.Observer.ObserveFloat64(gauge, value, append(options, l.labels)...)
}
