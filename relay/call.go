package relay

import (
	"context"
	"slices"
	"time"
)

// callsPerBroker bounds the calls that the publisher gets for one broker. A call takes
// several times its events' memory there, which adds up with a thousand topics.
const callsPerBroker = 32

// route names the lanes that share their calls: those of one broker. Lanes that
// are unavailable have a route of their own, where they take turns, since one of
// them would make the broker's whole answer late.
type route struct {
	broker      string
	unavailable bool
}

// call is one attempt to publish, for some lanes of one route.
type call struct {
	route route
	parts []*part
	began time.Time
	// timeLimit is this call's, and once it has ended, that for its lanes' next.
	timeLimit time.Duration
	// loaded is its share of term.loadedBytes.
	loaded int64
	// setAside says that its events were set aside while it lasted.
	setAside bool
}

// part is one lane's share of a call.
type part struct {
	lane *lane
	// events are those from outbox_aside, then those from the queue. No key is in both.
	events []*event
	// page is nil unless the call is a step of the lane's pass.
	page *page
	outcome
}

func (s *sender) routeOf(l *lane) route {
	return route{s.leaderOf(l), l.err != nil && stopsLane(l.err)}
}

// startCalls starts a call on each route that is free and has something to send.
func (s *sender) startCalls(ctx context.Context) error {
	now := time.Now()
	var ready map[route][]*lane
	for _, l := range s.lanes {
		if l.call != nil || len(l.queue) == 0 && l.pass.due.IsZero() {
			continue
		}
		r := s.routeOf(l)
		if s.calls[r] != nil || !s.due(l.retryAt, now) || (l.down || len(l.queue) == 0) && !s.passDue(l, now) {
			continue
		}
		if ready == nil {
			ready = map[route][]*lane{}
		}
		ready[r] = append(ready[r], l)
	}
	for r, lanes := range ready {
		if r.unavailable {
			lanes = []*lane{slices.MinFunc(lanes, func(a, b *lane) int { return a.called.Compare(b.called) })}
		}
		if err := s.startCall(ctx, r, lanes); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) startCall(ctx context.Context, r route, lanes []*lane) error {
	c := &call{route: r, parts: takeBatch(lanes)}
	if err := s.setAsideBehindTheirKeys(ctx, c.parts); err != nil {
		return err
	}
	if err := s.addPage(ctx, c); err != nil {
		return err
	}

	c.began = time.Now()
	var sending []*part
	for _, p := range c.parts {
		l := p.lane
		if l.called = c.began; len(p.events) > 0 {
			sending, l.call, c.timeLimit = append(sending, p), c, max(c.timeLimit, l.timeLimit)
			continue
		}
		s.wakeBy(c.began) // No answer will come for this lane, which may have more to do.
		if err := s.advancePass(ctx, p); err != nil {
			return err
		}
	}
	if c.parts = sending; len(sending) == 0 {
		return nil
	}
	s.refreshPartitions(ctx)
	s.calls[r] = c
	slots := s.slotsOf(r.broker)
	go func() {
		release := awaitSlot(ctx, slots)
		s.send(ctx, c)
		release()
		s.answers <- c
	}()
	return nil
}

// slotsOf returns a channel that has a value for each call that a broker is
// serving, over all topics. It is nil if the broker is unknown.
func (t *term) slotsOf(broker string) chan struct{} {
	if broker == "" {
		return nil
	}
	t.sendersMu.Lock()
	defer t.sendersMu.Unlock()
	if t.slots[broker] == nil {
		t.slots[broker] = make(chan struct{}, callsPerBroker)
	}
	return t.slots[broker]
}

// awaitSlot waits for one of slots, but no longer than an attempt may take. Behind
// a silent broker, a call must get its own failure rather than wait for all others'.
func awaitSlot(ctx context.Context, slots chan struct{}) (release func()) {
	if slots != nil {
		select {
		case slots <- struct{}{}:
			return func() { <-slots }
		case <-time.After(publishTimeout):
		case <-ctx.Done():
		}
	}
	return func() {}
}

// takeBatch takes one batch from the lanes' queues: first an equal share from
// each, then whatever there is still room for.
func takeBatch(lanes []*lane) []*part {
	parts, taken := make([]*part, len(lanes)), make([]int, len(lanes))
	events, bytes, limit := 0, 0, batchLimit
	// All of the batch may go behind rows in outbox_aside. A pass catches up with
	// that only if each call adds fewer rows than its page removes.
	if slices.ContainsFunc(lanes, func(l *lane) bool { return !l.pass.due.IsZero() && !l.failing }) {
		limit.Events, limit.Bytes = limit.Events/2, limit.Bytes/2
	}
	for _, shares := range []int{len(lanes), 1} {
		for i, l := range lanes {
			mostEvents, mostBytes := min(events+limit.Events/shares, limit.Events), min(bytes+limit.Bytes/shares, limit.Bytes)
			for ; !l.down && taken[i] < len(l.queue) && events < mostEvents && bytes < mostBytes; taken[i]++ {
				events, bytes = events+1, bytes+l.queue[taken[i]].Size()
			}
		}
	}
	for i, l := range lanes {
		parts[i] = &part{lane: l, events: l.queue[:taken[i]:taken[i]]}
		// A copy, or the queue would keep the payloads of sent events alive.
		l.queue = append([]*event(nil), l.queue[taken[i]:]...)
	}
	return parts
}

// settleCall acts on a call's answer.
func (s *sender) settleCall(ctx context.Context, c *call) error {
	delete(s.calls, c.route)
	s.loadedBytes.Add(-c.loaded)
	var sent, parkedAside, parked, failed []*event
	for _, p := range c.parts {
		read, aside := byOrigin(p.acknowledged)
		s.window.Settle(read...)
		sent = append(sent, aside...)
	}
	if ctx.Err() != nil {
		return ctx.Err() // The term is over, which is what any failure will say.
	}
	for _, p := range c.parts {
		l := p.lane
		l.call, l.timeLimit = nil, c.timeLimit
		if p.err == nil {
			s.noteSuccess(l)
		} else {
			s.noteFailure(l, p, c.began)
		}
		for i, e := range p.rejected {
			e.Reason = p.reasons[i]
		}
		read, aside := byOrigin(p.rejected)
		parked, parkedAside = append(parked, read...), append(parkedAside, aside...)
		if unsent, _ := byOrigin(p.unsent); p.err != nil && l.failing {
			failed = append(failed, unsent...)
		} else if len(unsent) > 0 {
			l.queue = slices.Concat(unsent, l.queue)
		}
	}
	if err := s.settleAside(ctx, positionsOf(sent), parkedAside); err != nil {
		return err
	}
	// A rejected event comes before the unsent ones of its key.
	if err := s.setAside(ctx, append(parked, failed...), failed); err != nil {
		return err
	}
	s.reportParked(ctx, append(parked, parkedAside...))
	for _, p := range c.parts {
		if err := s.advancePass(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

// byOrigin tells the events that are in the window from those that are in outbox_aside.
func byOrigin(events []*event) (read, aside []*event) {
	if !slices.ContainsFunc(events, func(e *event) bool { return !e.InWindow() }) {
		return events, nil
	}
	for _, e := range events {
		if e.InWindow() {
			read = append(read, e)
		} else {
			aside = append(aside, e)
		}
	}
	return read, aside
}
