package relay

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// retryInMemory is how long events are retried in memory before they are set
	// aside. That is long enough for a broker to hand a partition to another.
	retryInMemory = 3 * time.Second
	// maxRetryPause caps the back-off between attempts.
	maxRetryPause = 2 * time.Second
	// operatorPoll is how soon a sender notices a retry or a discard.
	operatorPoll = 500 * time.Millisecond
	// A sender with nothing to do ends after senderIdle.
	senderIdle = time.Minute
)

// sender sends the events of one topic. But for queue, its fields belong to its
// own goroutine.
type sender struct {
	*term
	topic   string
	queue   []*event // guarded by sendersMu
	queued  chan struct{}
	trouble pace.Trouble
	// timeLimit replaces publishTimeout while that is too short for the broker.
	timeLimit time.Duration

	// keysAside holds the keys that have events set aside. Their new events are set
	// aside too, to stay in order. With allAside, those of every key are.
	keysAside map[string]bool
	allAside  bool
	// failing says that events were set aside for failing, and still fail.
	failing bool
	// parked is how many parked events this sender expects. If the table has
	// another number, an operator has retried or discarded some.
	parked        int
	parkedCounted time.Time

	pass      pass
	passPause *backoff.ExponentialBackOff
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
			signal(s.queued)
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
		term: t, topic: topic, queued: make(chan struct{}, 1), keysAside: map[string]bool{},
		passPause: pace.Backoff(100*time.Millisecond, maxRetryPause),
	}
	t.senders[topic] = s
	t.start(func(ctx context.Context) error {
		if err := s.run(ctx, resumed); err != nil {
			return fmt.Errorf("topic %q: %w", topic, err)
		}
		return nil
	})
	return s
}

func (s *sender) run(ctx context.Context, resumed bool) error {
	if resumed {
		if err := s.loadKeysAside(ctx); err != nil {
			return err
		}
		s.pass.due = time.Now()
	}
	timer := time.NewTimer(senderIdle)
	defer timer.Stop()
	for ctx.Err() == nil {
		events := s.take()
		if err := s.forward(ctx, events); err != nil {
			return err
		}
		if err := s.retryAside(ctx); err != nil {
			return err
		}
		if len(events) > 0 {
			continue
		}

		idle := !s.allAside && len(s.keysAside) == 0 && s.pass.due.IsZero()
		switch {
		case idle:
			timer.Reset(senderIdle)
		case s.pass.due.IsZero():
			timer.Reset(operatorPoll)
		default:
			timer.Reset(time.Until(s.pass.due))
		}
		select {
		case <-ctx.Done():
		case <-s.queued:
		case <-timer.C:
			if idle && s.retire() {
				return nil
			}
		}
	}
	return nil
}

// take removes one batch from the queue.
func (s *sender) take() []*event {
	s.sendersMu.Lock()
	defer s.sendersMu.Unlock()
	n := 0
	for bytes := 0; n < len(s.queue) && n < batchLimit.Events && bytes < batchLimit.Bytes; n++ {
		bytes += s.queue[n].Size()
	}
	events := slices.Clone(s.queue[:n])
	if s.queue = slices.Delete(s.queue, 0, n); len(s.queue) > 0 {
		signal(s.queued)
	}
	return events
}

// retire removes the sender, unless an event has arrived since its queue was last
// seen empty. After that, dispatch starts a new one.
func (s *sender) retire() bool {
	s.sendersMu.Lock()
	defer s.sendersMu.Unlock()
	if len(s.queue) > 0 {
		return false
	}
	delete(s.senders, s.topic)
	return true
}

// forward returns once each event is acknowledged or set aside.
func (s *sender) forward(ctx context.Context, events []*event) error {
	pause := pace.Backoff(20*time.Millisecond, maxRetryPause/2)
	for began := time.Now(); len(events) > 0; {
		free, behind := s.split(events)
		if err := s.setAside(ctx, behind, nil); err != nil {
			return err
		}
		o, err := s.send(ctx, free)
		if err != nil {
			return err
		}
		if o.setAsideMeanwhile {
			return s.settleAside(ctx, o, nil)
		}
		s.window.settle(o.acknowledged)
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := s.setAside(ctx, o.rejected, o.reasons); err != nil {
			return err
		}

		events = o.unsent
		switch {
		case o.err == nil:
		case o.unavailable || s.failing || time.Since(began) >= retryInMemory:
			s.stopRetryingInMemory(o)
		case !pace.Sleep(ctx, pause.NextBackOff()):
			return ctx.Err()
		}
	}
	return nil
}

// split tells the events that may be sent from those whose key has events set aside.
func (s *sender) split(events []*event) (free, behind []*event) {
	if !s.allAside && len(s.keysAside) == 0 {
		return events, nil
	}
	for _, e := range events {
		if s.allAside || s.keysAside[e.Key] {
			behind = append(behind, e)
		} else {
			free = append(free, e)
		}
	}
	return free, behind
}

// stopRetryingInMemory marks the keys of the unsent events, so that forward sets
// them aside, where they are retried with back-off. If the broker took none of the
// batch, the topic is probably down, so its later events go there too.
func (s *sender) stopRetryingInMemory(o outcome) {
	s.failing = true
	s.allAside = s.allAside || o.unavailable || len(o.acknowledged) == 0
	for _, e := range o.unsent {
		s.markAside(e.Key)
	}
	s.planPass()
}
