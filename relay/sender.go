package relay

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// A sender with nothing to do ends after senderIdle.
	senderIdle = time.Minute
	// senderStatements is how many statements all senders run at a time. With more,
	// a thousand topics would queue for the pool ahead of the reader and the lease.
	senderStatements = 2
)

// sender sends the events of one topic. It never waits for the broker: each call
// has a goroutine, and comes back on answers. But for queue, the channels and
// hasAside, its fields belong to its own goroutine.
type sender struct {
	*term
	topic    string
	queue    []*event // guarded by sendersMu
	queued   chan struct{}
	unparked chan struct{}
	answers  chan *call
	// logged keeps the warnings about the topic few.
	logged pace.Trouble

	routing routing
	lanes   []*lane
	// calls are in flight.
	calls map[route]*call
	// wake is the earliest time at which the current turn has left something to do.
	wake time.Time

	keysAside keysAside
	// hasAside says that the topic may have rows in outbox_aside.
	hasAside atomic.Bool
	// flushed is when the queues of stopped lanes were last set aside.
	flushed time.Time
}

// dispatch queues events, in order, on their topics' senders.
func (t *term) dispatch(events []*event) {
	t.sendersMu.Lock()
	defer t.sendersMu.Unlock()
	for _, e := range events {
		s := t.senders[e.Topic]
		if s == nil {
			s = t.startSender(e.Topic, false)
		}
		if s.queue = append(s.queue, e); len(s.queue) == 1 {
			pace.Signal(s.queued)
		}
	}
}

// resumeSenders starts the senders of topics that earlier terms set events aside for.
func (t *term) resumeSenders(topics []string) {
	t.sendersMu.Lock()
	defer t.sendersMu.Unlock()
	for _, topic := range topics {
		t.startSender(topic, true)
	}
}

func (t *term) startSender(topic string, resumed bool) *sender {
	s := &sender{
		term: t, topic: topic, calls: map[route]*call{},
		queued: make(chan struct{}, 1), unparked: make(chan struct{}, 1), answers: make(chan *call),
	}
	s.hasAside.Store(resumed)
	t.senders[topic] = s
	t.start(func(ctx context.Context) error {
		if err := s.run(ctx); err != nil {
			return fmt.Errorf("topic %q: %w", topic, err)
		}
		return nil
	})
	return s
}

func (s *sender) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer s.finish(cancel)
	if s.hasAside.Load() {
		if err := s.loadKeysAside(ctx); err != nil {
			return err
		}
	}
	s.routing.latest = s.askPartitions(ctx, firstPartitionsTimeout)
	s.makeLanes()

	timer := time.NewTimer(senderIdle)
	defer timer.Stop()
	for {
		s.wake = time.Now().Add(senderIdle)
		if err := s.turn(ctx); err != nil {
			return err
		}
		timer.Reset(time.Until(s.wake))
		select {
		case <-ctx.Done():
			return nil
		case <-s.queued:
		case <-s.unparked:
			for _, l := range s.lanes {
				l.restartPass()
			}
		case answer := <-s.routing.answer:
			s.routing.accept(answer)
		case c := <-s.answers:
			if err := s.settleCall(ctx, c); err != nil {
				return err
			}
		case <-timer.C:
			if s.retire() {
				return nil
			}
		}
	}
}

// turn starts all that can be done now.
func (s *sender) turn(ctx context.Context) error {
	s.sendersMu.Lock()
	arrived := s.queue
	s.queue = nil
	s.sendersMu.Unlock()
	s.enqueue(arrived)

	if s.routing.outdatesLanes(len(s.lanes)) && len(s.calls) == 0 {
		s.makeLanes()
	}
	// Keys are about to change lanes, so the calls in flight must end first.
	if !s.routing.outdatesLanes(len(s.lanes)) {
		if err := s.startCalls(ctx); err != nil {
			return err
		}
	}
	return s.flushStoppedLanes(ctx)
}

// due reports whether a time has come. If not, the sender wakes up then.
func (s *sender) due(at, now time.Time) bool {
	if !at.After(now) {
		return true
	}
	s.wakeBy(at)
	return false
}

func (s *sender) wakeBy(at time.Time) {
	if at.Before(s.wake) {
		s.wake = at
	}
}

// retire removes the sender if it has nothing to do. After that, dispatch starts a new one.
func (s *sender) retire() bool {
	if len(s.calls) > 0 || s.hasAside.Load() {
		return false
	}
	for _, l := range s.lanes {
		if len(l.queue) > 0 {
			return false
		}
	}
	s.sendersMu.Lock()
	defer s.sendersMu.Unlock()
	if len(s.queue) > 0 {
		return false
	}
	delete(s.senders, s.topic)
	return true
}

// finish cuts the sender's goroutines short and waits for them. What the broker
// has acknowledged by then still counts for the last checkpoint.
func (s *sender) finish(cancel context.CancelFunc) {
	cancel()
	for range len(s.calls) {
		for _, p := range (<-s.answers).parts {
			read, _ := byOrigin(p.acknowledged)
			s.window.Settle(read...)
		}
	}
	if s.routing.answer != nil {
		<-s.routing.answer
	}
}

// useDatabase runs statements when it is this sender's turn.
func (s *sender) useDatabase(ctx context.Context, statements func() error) error {
	select {
	case s.statements <- struct{}{}:
		defer func() { <-s.statements }()
		return statements()
	case <-ctx.Done():
		return ctx.Err()
	}
}
