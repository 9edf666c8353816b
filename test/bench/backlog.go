package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var peakMemory = report.Metric{Name: "peak resident memory", Unit: "MB"}

// shape describes a backlog. Only events is required.
type shape struct {
	events, keys, bytes int
	// obstructed opens a transaction that enqueues the first event and stays open
	// for the whole scope, and then rolls back every twentieth event.
	obstructed bool
}

// backlog is a seeded outbox, which can be drained any number of times.
type backlog struct {
	site
	carrier carrier
	events  int
	// timeBox, if set, ends a drain that long after its first event.
	timeBox time.Duration
}

func (s *scope) newBacklog(ctx context.Context, create newCarrier, sh shape) (b backlog, err error) {
	b.events = sh.events
	if b.site, err = s.newSite(ctx); err != nil {
		return b, err
	}
	if sh.bytes > 0 {
		b.format = event.NewFormat(sh.bytes)
	}
	if b.carrier, err = create(ctx, s, b.site); err != nil {
		return b, err
	}
	insert := b.seedStatement(b.carrier, cmp.Or(sh.keys, keyCount))
	// The event numbered b.events is never committed, so a tally refuses it.
	uncommitted, chunk := b.events, seedChunk
	if sh.obstructed {
		old, err := b.db.Begin(ctx)
		if err != nil {
			return b, err
		}
		s.onExit(old.Rollback)
		if _, err := old.Exec(ctx, insert, uncommitted, uncommitted); err != nil {
			return b, err
		}
		chunk = 19
	}
	var batch pgx.Batch
	for first := 0; first < b.events; first += chunk {
		batch.Queue("BEGIN")
		batch.Queue("SET LOCAL synchronous_commit = off")
		batch.Queue(insert, first, min(first+chunk, b.events)-1)
		batch.Queue("COMMIT")
		if sh.obstructed {
			batch.Queue("BEGIN")
			batch.Queue(insert, uncommitted, uncommitted)
			batch.Queue("ROLLBACK")
		}
	}
	if err := b.db.SendBatch(ctx, &batch).Close(); err != nil {
		return b, err
	}
	return b, s.settle(ctx, b.db)
}

// drainer returns a contestant that drains a backlog of its own, seeded once.
// then, if set, changes the backlog before the first round.
func drainer(c contestant, create newCarrier, sh shape, then func(context.Context, *scope, *backlog) error) contestant {
	var b backlog
	c.prepare = func(ctx context.Context, s *scope) (err error) {
		if b, err = s.newBacklog(ctx, create, sh); err == nil && then != nil {
			err = then(ctx, s, &b)
		}
		return err
	}
	c.run = func(ctx context.Context, s *scope) ([]reading, error) { return b.drain(ctx, s) }
	return c
}

// drain empties the backlog into Kafka, and only then reads the topic to check it.
func (b backlog) drain(ctx context.Context, s *scope) ([]reading, error) {
	written, err := s.newTail(ctx, b.topic)
	if err != nil {
		return nil, err
	}
	var memory []reading
	err = s.timed(ctx, func() error {
		stop, err := b.carrier.start(ctx, s, throughput)
		if err != nil {
			return err
		}
		defer stop()
		if err := b.awaitEnd(ctx, written); err != nil {
			return err
		}
		if relay, ok := b.carrier.(*relayCarrier); ok {
			peak, err := peakResident(relay.pid)
			memory = []reading{{peakMemory, peak}}
			return err
		}
		return nil
	})
	if err != nil {
		return nil, err
	}

	length, err := written.length(ctx)
	if err != nil {
		return nil, err
	}
	tally := event.NewTally(b.events)
	var clock appendClock
	err = written.read(ctx, b.format, tally, func(records int) bool { return records >= length }, func(_ int, r *kgo.Record) { clock.add(r.Timestamp) })
	if err != nil {
		return nil, err
	}
	check := tally.All
	if b.timeBox > 0 {
		check = tally.Prefix
	}
	if err := check(); err != nil {
		return nil, err
	}
	rate, err := clock.rate()
	return append([]reading{{eventRate, rate}}, memory...), err
}

func (b backlog) awaitEnd(ctx context.Context, written *tail) error {
	var began time.Time
	return await(ctx, "the events to reach Kafka", b.events, func() (int, error) {
		length, err := written.length(ctx)
		if length > 0 && began.IsZero() {
			began = time.Now()
		}
		if length > 0 && b.timeBox > 0 && time.Since(began) >= b.timeBox {
			return b.events, err
		}
		return length, err
	})
}

// appendClock times a drain from the broker's first append to its last, which
// leaves out every contestant's start-up alike. The events of the first instant
// were sent before the clock began, and so do not count.
type appendClock struct {
	first, last     time.Time
	events, atFirst int
}

func (c *appendClock) add(at time.Time) {
	if c.events == 0 || at.Before(c.first) {
		c.first, c.atFirst = at, 0
	}
	if at.Equal(c.first) {
		c.atFirst++
	}
	if at.After(c.last) {
		c.last = at
	}
	c.events++
}

func (c *appendClock) rate() (float64, error) {
	if !c.last.After(c.first) {
		return 0, errors.New("the drain was too short to time: raise --scale")
	}
	return float64(c.events-c.atFirst) / c.last.Sub(c.first).Seconds(), nil
}
