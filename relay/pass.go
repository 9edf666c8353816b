package relay

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// No page is loaded while the events from outbox_aside that are in flight, over
	// all topics, take maxLoadedBytes. Each counts as eventOverhead more than its size.
	maxLoadedBytes = 32 << 20
	eventOverhead  = 1 << 10
	// loadPause is how long a pass waits for that memory before it asks again.
	loadPause = 200 * time.Millisecond
)

// pass is one lane's walk over its topic's rows in outbox_aside.
type pass struct {
	// due is when to send the next page. It is zero while no pass is needed.
	due time.Time
	// start is where the pass began, and next where that page begins.
	start, next int64
	// probe makes that page a single row, to see cheaply whether the lane works again.
	probe bool
	// failed says that an event of this pass is still unsent, and again that an
	// operator may have freed one that it has gone by. Either takes another pass.
	failed, again bool
	// grown says that rows were added since the last page was read.
	grown bool
}

// page is what a pass must know of a page that was read.
type page struct {
	next int64
	last bool
	// seqs has the place in outbox_aside of each of the part's events that came from there.
	seqs map[*event]int64
}

func (s *sender) passDue(l *lane, now time.Time) bool {
	return !l.pass.due.IsZero() && s.due(l.pass.due, now)
}

// planPasses sees to it that events which are set aside as pending get sent. Their
// rows all lie after from.
//
// A new pass begins there, and so skips what is parked or held, however much that is.
// It misses nothing: a lane's pass ends only when it has left no row that is free to go,
// and an operator who frees one causes a pass from the oldest row (restartPass). Nor can
// it overtake: ReadAside frees no row whose key has one before the page.
func (s *sender) planPasses(events []*event, from int64) {
	for _, e := range events {
		l := s.laneOf(e.Key)
		if l.pass.grown = true; !l.pass.due.IsZero() {
			continue
		}
		l.pass.start, l.pass.next = from, from
		if l.pass.due = time.Now(); l.failing {
			l.pass.due, l.pass.probe = l.pass.due.Add(s.nextPause(l)), stopsLane(l.err)
		}
	}
}

func (l *lane) restartPass() {
	if l.pass.due.IsZero() {
		l.pass.due = time.Now()
	} else {
		l.pass.again = true
	}
}

// addPage adds the next page to those parts of a call whose lanes have a pass due.
// They share one page, which begins where the hindmost of them is.
func (s *sender) addPage(ctx context.Context, c *call) error {
	now, from, limit := time.Now(), int64(math.MaxInt64), outboxstore.Limit{Events: 1, Bytes: batchLimit.Bytes}
	var parts map[*lane]*part
	for _, p := range c.parts {
		if !s.passDue(p.lane, now) {
			continue
		}
		if parts == nil {
			parts = map[*lane]*part{}
		}
		if parts[p.lane], from = p, min(from, p.lane.pass.next); !p.lane.pass.probe {
			limit = batchLimit
		}
	}
	if len(parts) == 0 {
		return nil
	}

	var gone []int64
	err := s.useDatabase(ctx, func() error {
		sharers := s.sharers()
		if s.loadedBytes.Load() >= maxLoadedBytes/int64(sharers) {
			for l := range parts {
				l.pass.due = time.Now().Add(loadPause)
			}
			return nil
		}
		read, err := s.store.ReadAside(ctx, s.topic, from, divide(limit, sharers))
		if err != nil {
			return err
		}
		rows := slices.DeleteFunc(read.Free, func(row outboxstore.AsideRow) bool { return parts[s.laneOf(row.Key)] == nil })
		events, err := s.loadEvents(ctx, rows)
		if err != nil {
			return err
		}
		shared := &page{next: read.Next, last: read.Last, seqs: make(map[*event]int64, len(rows))}
		loaded := map[*lane][]*event{}
		for _, row := range rows {
			if e, l := events[row.Position], s.laneOf(row.Key); e != nil {
				loaded[l], shared.seqs[e] = append(loaded[l], e), row.Seq
				c.loaded += int64(e.Size() + eventOverhead)
			} else {
				gone = append(gone, row.Position)
			}
		}
		s.loadedBytes.Add(c.loaded)
		for l, p := range parts {
			p.events, p.page, l.pass.grown = append(loaded[l], p.events...), shared, false
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("read the events set aside: %w", err)
	}
	if len(gone) > 0 {
		s.log.Error("unpublished events were deleted from the outbox", "topic", s.topic, "count", len(gone), "first_position", gone[0])
	}
	return s.settleAside(ctx, gone, nil)
}

// loadEvents returns the events of rows by position, less those that somebody has deleted.
func (s *sender) loadEvents(ctx context.Context, rows []outboxstore.AsideRow) (map[int64]*event, error) {
	events := make(map[int64]*event, len(rows))
	if len(rows) == 0 {
		return events, nil
	}
	positions := make([]int64, len(rows))
	for i, row := range rows {
		positions[i] = row.Position
	}
	return events, s.store.EventsAt(ctx, positions, func(e *wire.Event) { events[e.Position] = &event{Event: *e} })
}

// advancePass moves a lane's pass on, once its part of a page is settled.
func (s *sender) advancePass(ctx context.Context, p *part) error {
	if p.page == nil {
		return nil
	}
	l := p.lane
	var firstUnsent int64
	if len(p.unsent) > 0 {
		firstUnsent = p.page.seqs[p.unsent[0]]
	}
	if len(p.acknowledged) > 0 {
		l.pause = nil
	}
	if firstUnsent != 0 && stopsLane(p.err) {
		// Later rows would fail too. So the pass stays at this one, however many there are.
		l.pass.next, l.pass.probe, l.pass.due = firstUnsent-1, true, time.Now().Add(s.nextPause(l))
		return nil
	}

	l.pass.next, l.pass.probe = max(l.pass.next, p.page.next), false
	l.pass.failed = l.pass.failed || firstUnsent != 0
	switch {
	case p.page.last && l.pass.failed:
		start := l.pass.start
		if l.pass.again {
			start = 0
		}
		l.pass, l.down = pass{due: time.Now().Add(s.nextPause(l)), start: start, next: start}, l.down && stopsLane(l.err)
	case p.page.last && l.pass.again:
		l.pass = pass{due: time.Now()}
	case p.page.last && !l.pass.grown:
		return s.endPass(ctx, l)
	case p.err != nil && len(p.acknowledged) == 0:
		l.pass.due = time.Now().Add(s.nextPause(l))
	}
	return nil
}

// endPass ends a pass that has left nothing to send.
func (s *sender) endPass(ctx context.Context, l *lane) error {
	if l.pass = (pass{}); l.failing { // What was failing is sent, or an operator has discarded it.
		s.noteRecovery(l)
	}
	if slices.ContainsFunc(s.lanes, func(l *lane) bool { return !l.pass.due.IsZero() }) {
		return nil
	}
	return s.loadKeysAside(ctx)
}
