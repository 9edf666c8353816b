package relay

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/session"
)

const (
	// maxKeysAside bounds the keys that a sender remembers.
	maxKeysAside = 500
	// A call is slow once it has had no answer for slowAnswer.
	slowAnswer = 3 * time.Second
	// flushEvery is how long a stopped lane collects events for one write. It grows
	// with the number of troubles, as the back-off does, up to maxRetryPause.
	flushEvery = 100 * time.Millisecond
	// operatorPoll is how soon the relay notices a retry or a discard, and
	// operatorPollUngranted how soon if it may not read outbox_unparked.
	operatorPoll          = 500 * time.Millisecond
	operatorPollUngranted = 10 * time.Second
)

// keysAside tells which keys may have rows in outbox_aside. It only spares the
// question for the others: the table has the answer.
type keysAside struct {
	keys map[string]bool
	// tooMany says that any key may.
	tooMany bool
}

func (k *keysAside) add(key string) {
	if k.tooMany {
		return
	}
	if k.keys == nil {
		k.keys = map[string]bool{}
	}
	if k.keys[key] = true; len(k.keys) > maxKeysAside {
		*k = keysAside{tooMany: true}
	}
}

func (s *sender) loadKeysAside(ctx context.Context) error {
	return s.useDatabase(ctx, func() error {
		keys, err := s.store.AsideKeys(ctx, s.topic, maxKeysAside+1)
		if err != nil {
			return fmt.Errorf("list the keys set aside: %w", err)
		}
		s.keysAside = keysAside{}
		for _, key := range keys {
			s.keysAside.add(key)
		}
		s.hasAside.Store(len(keys) > 0)
		return nil
	})
}

// setAside moves events from the window to outbox_aside. Those with a reason are parked.
// pending are those among them that need a pass.
func (s *sender) setAside(ctx context.Context, events, pending []*event) error {
	from := int64(math.MaxInt64)
	for batch := range slices.Chunk(events, batchLimit.Events) {
		keys := make([]string, len(batch))
		for i, e := range batch {
			keys[i] = e.Key
			s.keysAside.add(e.Key)
		}
		s.hasAside.Store(true)
		err := s.useDatabase(ctx, func() error {
			batchFrom, err := s.lease.SetAside(ctx, s.topic, positionsOf(batch), keys, reasonsOf(batch))
			from = min(from, batchFrom)
			return err
		})
		if err != nil {
			return fmt.Errorf("set events aside: %w", err)
		}
		s.window.Settle(batch...)
		for _, e := range batch {
			e.LeaveWindow()
		}
	}
	s.planPasses(pending, from)
	return nil
}

// setAsideBehindTheirKeys takes from the parts the events whose keys have rows in
// outbox_aside, and puts them behind those.
func (s *sender) setAsideBehindTheirKeys(ctx context.Context, parts []*part) error {
	if !s.hasAside.Load() {
		return nil
	}
	unsure := map[string]bool{}
	for _, p := range parts {
		for _, e := range p.events {
			if s.keysAside.tooMany || s.keysAside.keys[e.Key] {
				unsure[e.Key] = true
			}
		}
	}
	if len(unsure) == 0 {
		return nil
	}
	var firstIsParked map[string]bool
	err := s.useDatabase(ctx, func() (err error) {
		firstIsParked, err = s.store.FirstAside(ctx, s.topic, slices.Collect(maps.Keys(unsure)))
		return err
	})
	if err != nil {
		return fmt.Errorf("look for keys that are set aside: %w", err)
	}
	// setAside adds those again that do have rows.
	maps.DeleteFunc(s.keysAside.keys, func(key string, _ bool) bool { return unsure[key] })

	var behind, pending []*event
	for _, p := range parts {
		p.events = slices.DeleteFunc(p.events, func(e *event) bool {
			held, aside := firstIsParked[e.Key]
			if aside {
				behind = append(behind, e)
			}
			if aside && !held {
				pending = append(pending, e)
			}
			return aside
		})
	}
	return s.setAside(ctx, behind, pending)
}

// flushStoppedLanes sets aside the events that would otherwise fill the window,
// and so keep the relay from reading any others: those of lanes that are down,
// and those that wait for a slow call. That call's answer still counts when it comes.
func (s *sender) flushStoppedLanes(ctx context.Context) error {
	now := time.Now()
	var events []*event
	for _, c := range s.calls {
		if c.setAside || !s.due(c.began.Add(slowAnswer), now) {
			continue
		}
		if c.setAside = s.window.HalfFull(); !c.setAside {
			s.wakeBy(now.Add(flushEvery))
			continue
		}
		for _, p := range c.parts {
			read, _ := byOrigin(p.events)
			events = append(events, read...)
		}
	}
	for _, l := range s.lanes {
		if len(l.queue) == 0 {
			continue
		}
		// A call's events must be set aside before those that follow them. A lane
		// that is down has none in its call that are not.
		if !l.down && !s.awaitsCallSetAside(l) {
			continue
		}
		pause := min(max(time.Duration(s.troubles.count())*pausePerTrouble, flushEvery), maxRetryPause)
		if s.window.HalfFull() || s.due(s.flushed.Add(pause), now) {
			events, l.queue = append(events, l.queue...), nil
		}
	}
	if len(events) == 0 {
		return nil
	}
	s.flushed = now
	s.wakeBy(now)
	return s.setAside(ctx, events, events)
}

// awaitsCallSetAside reports whether a lane's queue waits for a slow call whose events were set aside.
func (s *sender) awaitsCallSetAside(l *lane) bool {
	if l.call != nil {
		return l.call.setAside
	}
	// Outdated lanes start no call until those of all routes have ended.
	outdated, own := s.routing.outdatesLanes(len(s.lanes)), s.routeOf(l)
	for r, c := range s.calls {
		if c.setAside && (outdated || r == own) {
			return true
		}
	}
	return false
}

// settleAside removes from outbox_aside the events that are done, and parks the rejected ones.
func (s *sender) settleAside(ctx context.Context, done []int64, rejected []*event) error {
	if len(done)+len(rejected) == 0 {
		return nil
	}
	err := s.useDatabase(ctx, func() error {
		return s.lease.SettleAside(ctx, done, positionsOf(rejected), reasonsOf(rejected))
	})
	if err != nil {
		return fmt.Errorf("record what was sent: %w", err)
	}
	return nil
}

// watchOperators tells the senders when an operator has retried or discarded parked events.
func (t *term) watchOperators(ctx context.Context) error {
	for wait := operatorPoll; pace.Sleep(ctx, wait); {
		if t.cues != nil && !receive(ctx, t.cues.unparked) {
			break
		}
		waiting := map[string]*sender{}
		t.sendersMu.Lock()
		for topic, s := range t.senders {
			if s.hasAside.Load() {
				waiting[topic] = s
			}
		}
		t.sendersMu.Unlock()
		if len(waiting) == 0 {
			continue
		}

		topics, err := t.lease.TakeUnparked(ctx)
		switch {
		case err == nil:
			wait = operatorPoll
		case session.Code(err) != pgerrcode.InsufficientPrivilege:
			return fmt.Errorf("look for retries and discards: %w", err)
		default:
			if wait == operatorPoll {
				t.log.Warn("retries and discards are noticed late: grant this role SELECT and DELETE on outbox_unparked", "error", err)
			}
			wait, topics = operatorPollUngranted, slices.Collect(maps.Keys(waiting))
		}
		// Not from waiting: a topic's first event may have been parked and retried since.
		t.sendersMu.Lock()
		for _, topic := range topics {
			if s := t.senders[topic]; s != nil {
				pace.Signal(s.unparked)
			}
		}
		t.sendersMu.Unlock()
	}
	return nil
}

func (s *sender) reportParked(ctx context.Context, events []*event) {
	if len(events) == 0 {
		return
	}
	s.meters.countParked(ctx, s.topic, len(events))
	first := events[0]
	s.log.Error("parked; later events of the key are held: see `relay parked list`",
		"count", len(events), "topic", s.topic, "id", first.ID, "biz_id", first.BizID, "key", first.Key, "reason", first.Reason)
}

func positionsOf(events []*event) []int64 {
	positions := make([]int64, len(events))
	for i, e := range events {
		positions[i] = e.Position
	}
	return positions
}

func reasonsOf(events []*event) []string {
	reasons := make([]string, len(events))
	for i, e := range events {
		reasons[i] = e.Reason
	}
	return reasons
}
