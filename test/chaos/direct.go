package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// directMode has no relay and no Kafka. The consumers read the producer's outbox themselves.
const directMode = "direct"

// directPause is the longest pause before a fault where only some were chosen.
const directPause = time.Second / 2

// directTracks is tracks for directMode. One consumer reads at a time, so it takes the
// faults of both the active relay and the consumers.
func directTracks() [][]fault {
	const s = time.Second
	all := [][]fault{{
		{"reader killed", s, onReader(func(ctx context.Context, m *member, s step) error { return m.restart(ctx, (*member).kill, s.length) }), 0},
		{"reader stopped", s, onReader(func(ctx context.Context, m *member, s step) error { return m.restart(ctx, (*member).stop, s.length) }), 0},
		{"reader frozen past its lease", workload.Lease + s, onReader(func(ctx context.Context, m *member, s step) error { return m.freeze(ctx, s.length) }), 0},
		{"reader's replies dropped", s, onReader(dropReplies), 0},
		{"reader's connections silent", 0, onReader(func(_ context.Context, m *member, _ step) error { m.database.each((*stack.Proxy).Strand); return nil }), 0},
	}, {
		{"long transaction committed", 4 * s, (*run).commitLate, 2 * scriptedEntries},
		{"long transaction rolled back", 4 * s, (*run).rollBackLate, scriptedEntries},
	}}
	for _, track := range tracks() {
		// A track that begins with one of these is all about relays, Kafka or its groups.
		if !slices.Contains([]string{"active relay killed", "consumer killed", "broker killed", "oversized event parked and retried"}, track[0].name) {
			all = append(all, slices.DeleteFunc(track, func(f fault) bool { return strings.HasPrefix(f.name, "long transaction") }))
		}
	}
	return all
}

// onReader makes a fault that waits until a consumer holds the lease, and passes it to harm.
func onReader(harm func(context.Context, *member, step) error) func(*run, context.Context, step) error {
	return func(r *run, ctx context.Context, s step) error {
		var reader *member
		err := r.until(ctx, "a consumer reads", func(ctx context.Context) error {
			var holder string
			if err := r.db.Consumer.QueryRow(ctx, `SELECT holder FROM pgonce.inbox_cursor WHERE lease_until > now()`).Scan(&holder); err != nil {
				return err
			}
			for _, m := range r.consumers {
				if p := m.current(); p != nil && strings.Contains(holder, fmt.Sprintf("/%d/", p.PID())) {
					reader = m
					return nil
				}
			}
			return fmt.Errorf("the lease is held by %q", holder)
		})
		if err != nil {
			return err
		}
		r.note("  that is %s", reader.name)
		return harm(ctx, reader, s)
	}
}

// admitReader gives a consumer its way to the outbox.
func (w *world) admitReader(m *member, pooled bool) error {
	before := w.producerSite.direct
	url, proxies, err := w.producerSite.admit(m.name, pooled)
	// A switchover must not wait for it: while it stands by, it has no use for the outbox.
	w.producerSite.direct = before
	m.database, m.command.Env = append(m.database, proxies...), append(m.command.Env, outboxVariable+"="+url)
	return err
}

// readerPlace is what the consumers have acknowledged: the position up to which retention may delete.
func (r *run) readerPlace(ctx context.Context) (p places, err error) {
	err = r.db.Producer.QueryRow(ctx, `SELECT position FROM pgonce.outbox_reader`).Scan(&p[0])
	return p, err
}

func (r *run) outboxEvents(ctx context.Context, from, to places) (events []string, err error) {
	err = r.db.Producer.QueryRow(ctx, `SELECT array_agg(biz_id) FROM pgonce.outbox WHERE position > $1 AND position <= $2`, from[0], to[0]).Scan(&events)
	return events, err
}

// drainDirect is drain for directMode. No fault here loses an event, so it also fails on a false alarm.
func (r *run) drainDirect(ctx context.Context) error {
	err := r.until(ctx, "the consumers have finished", func(ctx context.Context) error {
		if err := noRows(ctx, r.db.Producer, "events are unread", `SELECT FROM pgonce.outbox WHERE position > (SELECT position FROM pgonce.outbox_reader)`); err != nil {
			return err
		}
		return noRows(ctx, r.db.Consumer, "messages are parked, held or retrying", `SELECT FROM pgonce.inbox_aside`)
	})
	if err != nil {
		return err
	}
	return errors.Join(stopAll(r.consumers), noRows(ctx, r.db.Consumer, "losses are reported", `SELECT FROM pgonce.inbox_skipped`))
}
