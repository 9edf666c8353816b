package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox/internal/outboxreader"
	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/wire"
)

// OutboxConfig tunes the source of [FromOutboxWith]. The zero value is that of [FromOutbox].
type OutboxConfig struct {
	// Schema holds the outbox. The default is the inbox's Config.Schema.
	Schema string
	// Lease is how long other instances wait for a reading one that has gone silent:
	// from 2 s to 5 min, 6 s by default.
	Lease time.Duration
	// Retention is how long events stay after they were enqueued, and in any case until
	// every reader has them. The default is 7 days; a negative value keeps them for good.
	// Among readers the longest wins. Once a relay has run, only its setting counts.
	Retention time.Duration
	// Archive moves expired events to the table outbox_archive instead of deleting them.
	Archive bool
}

// FromOutbox returns a source that reads topics straight from the outbox in pool's
// database, with no relay and no broker. That may be the inbox's database or another.
//
// A new consumer, or a new topic, starts at the oldest event that the outbox still has.
// One instance of the consumer reads at a time, and the others stand by. While no relay
// is active, it also releases scheduled events. Retention waits for the consumer from its
// first Run on, so one that is gone for good must be dropped with `relay readers drop`.
//
// Run reports a mistake in the arguments.
func FromOutbox(pool *pgxpool.Pool, topics ...string) Source {
	return FromOutboxWith(pool, OutboxConfig{}, topics...)
}

// FromOutboxWith is [FromOutbox] with settings, such as another schema than the inbox's.
func FromOutboxWith(pool *pgxpool.Pool, cfg OutboxConfig, topics ...string) Source {
	s := &outboxSource{pool: pool, cfg: cfg}
	s.cfg.Lease = cmp.Or(cfg.Lease, 6*time.Second)
	s.topics, s.mistake = wire.ParseTopics(topics)
	switch {
	case pool == nil:
		s.mistake = errors.New("pool is nil: pass the pool of the database that has the outbox")
	case len(topics) == 0:
		s.mistake = errors.New("no topic is given: name at least one")
	case s.cfg.Lease < 2*time.Second || s.cfg.Lease > 5*time.Minute:
		s.mistake = fmt.Errorf("OutboxConfig.Lease is %s: give 2s to 5m", cfg.Lease)
	case 0 < cfg.Retention && cfg.Retention < time.Second:
		s.mistake = fmt.Errorf("OutboxConfig.Retention is %s: use at least 1s, such as 7*24*time.Hour, or a negative value for good", cfg.Retention)
	}
	return s
}

type outboxSource struct {
	pool    *pgxpool.Pool
	cfg     OutboxConfig
	topics  []string
	mistake error
	running atomic.Pointer[outboxreader.Reader]
}

func (s *outboxSource) Topics() []string { return slices.Clone(s.topics) }

func (s *outboxSource) Ready() error {
	if r := s.running.Load(); r != nil {
		return r.Ready()
	}
	return errors.New("the outbox is not being read")
}

func (s *outboxSource) Consume(ctx context.Context, _ string, deliver func(context.Context, []Record)) error {
	places := place.StoreOf(ctx)
	if s.mistake != nil {
		return fmt.Errorf("FromOutbox: %w", s.mistake)
	}
	if places == nil {
		return errors.New("FromOutbox keeps its cursor in an inbox: pass it to Inbox.Run, and if you wrap it, pass the context on")
	}
	name, err := schema.Parse(cmp.Or(s.cfg.Schema, string(places.Schema())))
	if err != nil {
		return fmt.Errorf("FromOutbox: OutboxConfig.Schema: %w", err)
	}
	r := outboxreader.New(outboxreader.Config{
		Pool: s.pool, Schema: name, Topics: s.topics, Lease: s.cfg.Lease, Places: places, Log: handling.Logger(ctx),
		Retention: outboxstore.Retention{Keep: cmp.Or(s.cfg.Retention, follow.DefaultRetention), Archive: s.cfg.Archive},
		Deliver: func(ctx context.Context, events []*follow.Event, done func(*follow.Event, error)) {
			records := make([]Record, len(events))
			for i, e := range events {
				records[i] = outboxRecord(&e.Event)
				records[i].Done = func(err error) { done(e, err) }
			}
			deliver(ctx, records)
		},
	})
	if !s.running.CompareAndSwap(nil, r) {
		return errors.New("FromOutbox: the source is already running: give each inbox its own")
	}
	defer s.running.Store(nil)
	return r.Run(ctx)
}

// outboxRecord returns an event as it would arrive through a broker. One whose row was
// written by hand, with headers that are no strings, gets none: it is parked for want of an identity.
func outboxRecord(e *wire.Event) Record {
	rec := Record{Topic: e.Topic, Key: e.Key, Payload: e.Payload, Time: e.Time, Origin: "outbox@" + strconv.FormatInt(e.Position, 10)}
	if m, err := e.Message(); err == nil {
		rec.Headers, rec.Payload = m.Metadata, m.Payload
	}
	return rec
}
