package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// maxKeysBehind bounds the keys that a lane remembers. Past it, all the topic's
// events go through outbox_aside: slower, but still in order.
const maxKeysBehind = 10_000

// pass is one walk over a topic's rows in outbox_aside.
type pass struct {
	// due is when to send the next page. It is zero while no pass is needed.
	due time.Time
	// after is the last seq looked at.
	after  int64
	failed bool
}

func (l *lane) markBehind(key string) {
	if len(l.behind) < maxKeysBehind {
		l.behind[key] = true
	} else if !l.behind[key] {
		l.allBehind = true
	}
}

func (l *lane) planPass() {
	if l.pass.due.IsZero() {
		l.pass.due = time.Now().Add(l.passPause.NextBackOff())
	}
}

// setAside stores events in outbox_aside: parked if there are reasons, one for each.
func (l *lane) setAside(ctx context.Context, events []*event, reasons []string) error {
	if len(events) == 0 {
		return nil
	}
	keys := make([]string, len(events))
	for i, e := range events {
		keys[i] = e.Key
		l.markBehind(e.Key)
	}
	parked := len(reasons)
	if parked == 0 {
		reasons = make([]string, len(events))
	}
	if err := l.fenced(ctx, l.db.sql.setAside, l.topic, positionsOf(events), keys, reasons); err != nil {
		return fmt.Errorf("set events aside: %w", err)
	}
	l.window.settle(events)
	l.reportParked(ctx, events[:parked], reasons)
	if l.allBehind {
		l.planPass()
	}
	return nil
}

// tendAside notices what operators did, and sends what is due.
func (l *lane) tendAside(ctx context.Context) error {
	if l.pass.due.IsZero() && l.parked > 0 && time.Since(l.parkedCounted) >= operatorPoll {
		expected := l.parked
		if err := l.countParked(ctx); err != nil {
			return err
		}
		if l.parked != expected {
			l.pass.due = time.Now()
		}
	}
	// Two pages for each new batch, so that a pass gains on a backlog.
	for range 2 {
		if l.pass.due.IsZero() || time.Now().Before(l.pass.due) {
			break
		}
		if err := l.sendPage(ctx); err != nil {
			return fmt.Errorf("send the events set aside: %w", err)
		}
	}
	return nil
}

func (l *lane) countParked(ctx context.Context) error {
	l.parkedCounted = time.Now()
	return l.db.read(ctx, statementTimeout, func(b *pgx.Batch) { scanRow(b.Queue(l.db.sql.countParked, l.topic), &l.parked) })
}

func (l *lane) sendPage(ctx context.Context) error {
	if l.pass.after == 0 {
		// Counting first makes whatever an operator does during the pass start another.
		if err := l.countParked(ctx); err != nil {
			return err
		}
	}
	positions, last, err := l.nextPage(ctx)
	if err != nil {
		return err
	}
	events, gone, err := l.loadEvents(ctx, positions)
	if err != nil {
		return err
	}
	o, err := l.send(ctx, events)
	if err != nil {
		return err
	}
	if err := l.settleAside(ctx, o, gone); err != nil {
		return err
	}

	if len(o.acknowledged) > 0 {
		l.passPause.Reset()
	}
	l.pass.failed = l.pass.failed || len(o.unsent) > 0
	switch {
	case o.unavailable:
		l.allBehind, l.failing, l.pass = true, true, pass{}
		l.planPass()
	case last && !o.madeRoom:
		return l.endPass(ctx)
	case o.err != nil && len(o.acknowledged) == 0:
		l.pass.due = time.Now().Add(l.passPause.NextBackOff())
	}
	return nil
}

// settleAside stores the outcome of sending events that are set aside.
func (l *lane) settleAside(ctx context.Context, o outcome, gone []int64) error {
	done := append(gone, positionsOf(o.acknowledged)...)
	if len(done)+len(o.rejected) == 0 {
		return nil
	}
	if err := l.fenced(ctx, l.db.sql.settleAside, done, positionsOf(o.rejected), append([]string{}, o.reasons...)); err != nil {
		return fmt.Errorf("record what was sent: %w", err)
	}
	l.reportParked(ctx, o.rejected, o.reasons)
	return nil
}

func (l *lane) endPass(ctx context.Context) error {
	l.failing, l.pass = l.pass.failed, pass{}
	if l.failing {
		l.planPass()
	} else {
		l.passPause.Reset()
		if l.trouble.Clear() { // An operator has discarded what was failing.
			l.publishingStall.Clear()
		}
	}
	return l.loadKeysBehind(ctx)
}

// nextPage moves the pass on, and returns the positions that are free to go.
func (l *lane) nextPage(ctx context.Context) (positions []int64, last bool, err error) {
	var seq, position int64
	var free bool
	var size, bytes, rows int
	// An operator's retry or discard frees events, and counts once a failover cannot undo it.
	err = l.db.readDurable(ctx, func(b *pgx.Batch) {
		scanEach(b.Queue(l.db.sql.asidePage, l.topic, l.pass.after, batchEvents), []any{&seq, &position, &free, &size}, func() {
			if bytes >= batchBytes {
				return
			}
			l.pass.after, bytes, rows = seq, bytes+size, rows+1
			if free {
				positions = append(positions, position)
			}
		})
	})
	return positions, rows < batchEvents && bytes < batchBytes, err
}

// loadEvents returns the events at positions, in that order, and the positions
// whose events somebody has deleted.
func (l *lane) loadEvents(ctx context.Context, positions []int64) (events []*event, gone []int64, err error) {
	gone = []int64{}
	if len(positions) == 0 {
		return nil, gone, nil
	}
	found := make(map[int64]*event, len(positions))
	var row event
	err = l.db.read(ctx, statementTimeout, func(b *pgx.Batch) {
		scanEach(b.Queue(l.db.sql.asideEvents, positions), row.Fields(), func() { found[row.Position] = new(row) })
	})
	if err != nil {
		return nil, nil, err
	}
	for _, position := range positions {
		if e := found[position]; e != nil {
			events = append(events, e)
		} else {
			gone = append(gone, position)
		}
	}
	if len(gone) > 0 {
		l.log.Error("unpublished events were deleted from the outbox", "topic", l.topic, "count", len(gone), "first_position", gone[0])
	}
	return events, gone, nil
}

func (l *lane) loadKeysBehind(ctx context.Context) error {
	l.behind, l.allBehind = map[string]bool{}, false
	var key string
	return l.db.readDurable(ctx, func(b *pgx.Batch) {
		scanEach(b.Queue(l.db.sql.asideKeys, l.topic, maxKeysBehind+1), []any{&key}, func() { l.markBehind(key) })
	})
}

func (l *lane) reportParked(ctx context.Context, events []*event, reasons []string) {
	if len(events) == 0 {
		return
	}
	l.parked += len(events)
	l.meters.countParked(ctx, l.topic, len(events))
	first := events[0]
	l.log.Error("parked; later events of the key are held: see `relay parked list`",
		"count", len(events), "topic", l.topic, "id", first.ID, "biz_id", first.BizID, "key", first.Key, "reason", reasons[0])
}

func positionsOf(events []*event) []int64 {
	positions := make([]int64, len(events))
	for i, e := range events {
		positions[i] = e.Position
	}
	return positions
}
