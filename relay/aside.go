package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/wire"
)

// maxKeysAside bounds the keys that a sender remembers. Past it, all the topic's
// events go through outbox_aside: slower, but still in order.
const maxKeysAside = 10_000

// pass is one walk over a topic's rows in outbox_aside.
type pass struct {
	// due is when to send the next page. It is zero while no pass is needed.
	due time.Time
	// next is where that page begins.
	next int64
	// failed says that an event of this pass is still unsent.
	failed bool
}

func (s *sender) markAside(key string) {
	if len(s.keysAside) < maxKeysAside {
		s.keysAside[key] = true
	} else if !s.keysAside[key] {
		s.allAside = true
	}
}

func (s *sender) planPass() {
	if s.pass.due.IsZero() {
		s.pass.due = time.Now().Add(s.passPause.NextBackOff())
	}
}

// setAside stores events in outbox_aside: parked if there are reasons, one for each.
func (s *sender) setAside(ctx context.Context, events []*event, reasons []string) error {
	if len(events) == 0 {
		return nil
	}
	keys := make([]string, len(events))
	for i, e := range events {
		keys[i] = e.Key
		s.markAside(e.Key)
	}
	parked := len(reasons)
	if parked == 0 {
		reasons = make([]string, len(events))
	}
	if err := s.lease.SetAside(ctx, s.topic, positionsOf(events), keys, reasons); err != nil {
		return fmt.Errorf("set events aside: %w", err)
	}
	s.window.settle(events)
	s.reportParked(ctx, events[:parked], reasons)
	if s.allAside {
		s.planPass()
	}
	return nil
}

// retryAside starts a pass if an operator has retried or discarded a parked event,
// and sends the pages that are due.
func (s *sender) retryAside(ctx context.Context) error {
	if s.pass.due.IsZero() && s.parked > 0 && time.Since(s.parkedCounted) >= operatorPoll {
		expected := s.parked
		if err := s.countParked(ctx); err != nil {
			return err
		}
		if s.parked != expected {
			s.pass.due = time.Now()
		}
	}
	// Each turn of the loop in run may set one more batch aside. Sending two pages
	// in a turn lets the pass catch up.
	for range 2 {
		if s.pass.due.IsZero() || time.Now().Before(s.pass.due) {
			break
		}
		if err := s.sendPage(ctx); err != nil {
			return fmt.Errorf("send the events set aside: %w", err)
		}
	}
	return nil
}

func (s *sender) countParked(ctx context.Context) (err error) {
	s.parkedCounted = time.Now()
	s.parked, err = s.store.CountParked(ctx, s.topic)
	return err
}

func (s *sender) sendPage(ctx context.Context) error {
	if s.pass.next == 0 {
		// An operator may retry an event that this pass has already gone by. Counting
		// before the pass, not after, makes that show as a change, which starts another.
		if err := s.countParked(ctx); err != nil {
			return err
		}
	}
	page, err := s.store.ReadAside(ctx, s.topic, s.pass.next, batchLimit)
	if err != nil {
		return err
	}
	s.pass.next = page.Next
	events, gone, err := s.loadEvents(ctx, page.Free)
	if err != nil {
		return err
	}
	o, err := s.send(ctx, events)
	if err != nil {
		return err
	}
	if err := s.settleAside(ctx, o, gone); err != nil {
		return err
	}

	if len(o.acknowledged) > 0 {
		s.passPause.Reset()
	}
	s.pass.failed = s.pass.failed || len(o.unsent) > 0
	switch {
	case o.unavailable:
		s.allAside, s.failing, s.pass = true, true, pass{}
		s.planPass()
	case page.Last && !o.setAsideMeanwhile:
		return s.endPass(ctx)
	case o.err != nil && len(o.acknowledged) == 0:
		s.pass.due = time.Now().Add(s.passPause.NextBackOff())
	}
	return nil
}

// settleAside stores the outcome of sending events that are set aside.
func (s *sender) settleAside(ctx context.Context, o outcome, gone []int64) error {
	done := append(gone, positionsOf(o.acknowledged)...)
	if len(done)+len(o.rejected) == 0 {
		return nil
	}
	if err := s.lease.SettleAside(ctx, done, positionsOf(o.rejected), o.reasons); err != nil {
		return fmt.Errorf("record what was sent: %w", err)
	}
	s.reportParked(ctx, o.rejected, o.reasons)
	return nil
}

func (s *sender) endPass(ctx context.Context) error {
	s.failing, s.pass = s.pass.failed, pass{}
	if s.failing {
		s.planPass()
	} else {
		s.passPause.Reset()
		if s.trouble.Clear() { // An operator has discarded what was failing.
			s.publishingStall.Clear()
		}
	}
	return s.loadKeysAside(ctx)
}

// loadEvents returns the events at positions, in that order, and the positions
// whose events somebody has deleted.
func (s *sender) loadEvents(ctx context.Context, positions []int64) (events []*event, gone []int64, err error) {
	if len(positions) == 0 {
		return nil, nil, nil
	}
	found := make(map[int64]*event, len(positions))
	err = s.store.EventsAt(ctx, positions, func(e *wire.Event) { found[e.Position] = &event{Event: *e} })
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
		s.log.Error("unpublished events were deleted from the outbox", "topic", s.topic, "count", len(gone), "first_position", gone[0])
	}
	return events, gone, nil
}

func (s *sender) loadKeysAside(ctx context.Context) error {
	s.keysAside, s.allAside = map[string]bool{}, false
	keys, err := s.store.AsideKeys(ctx, s.topic, maxKeysAside+1)
	for _, key := range keys {
		s.markAside(key)
	}
	return err
}

func (s *sender) reportParked(ctx context.Context, events []*event, reasons []string) {
	if len(events) == 0 {
		return
	}
	s.parked += len(events)
	s.meters.countParked(ctx, s.topic, len(events))
	first := events[0]
	s.log.Error("parked; later events of the key are held: see `relay parked list`",
		"count", len(events), "topic", s.topic, "id", first.ID, "biz_id", first.BizID, "key", first.Key, "reason", reasons[0])
}

func positionsOf(events []*event) []int64 {
	positions := make([]int64, len(events))
	for i, e := range events {
		positions[i] = e.Position
	}
	return positions
}
