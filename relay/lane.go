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
	// patience is how long events are retried in memory before they are set
	// aside. It covers a leader's orderly move.
	patience = 3 * time.Second
	// maxRetryPause caps the back-off between attempts.
	maxRetryPause = 2 * time.Second
	// operatorPoll is how soon a lane notices a retry or a discard.
	operatorPoll = 500 * time.Millisecond
	// A lane with nothing to do ends after laneIdle.
	laneIdle = time.Minute
)

// lane sends the events of one topic. But for queue, its fields belong to its
// own goroutine.
type lane struct {
	*term
	topic   string
	queue   []*event // guarded by lanesMu
	queued  chan struct{}
	trouble pace.Trouble
	// timeLimit replaces publishTimeout while that is too short for the broker.
	timeLimit time.Duration

	// behind holds the keys that have events set aside. With allBehind, any key may.
	behind    map[string]bool
	allBehind bool
	// failing says that events were set aside for failing, and still fail.
	failing bool
	// parked is the count of parked events if no operator has acted.
	parked        int
	parkedCounted time.Time

	pass      pass
	passPause *backoff.ExponentialBackOff
}

// dispatch queues events, in order, on their topics' lanes.
func (t *term) dispatch(events []*event) {
	t.lanesMu.Lock()
	defer t.lanesMu.Unlock()
	for _, e := range events {
		l := t.lanes[e.Topic]
		if l == nil {
			l = t.startLane(e.Topic, false)
		}
		if l.queue = append(l.queue, e); len(l.queue) == 1 {
			signal(l.queued)
		}
	}
}

// resumeLanes starts the lanes of topics that earlier terms set events aside for.
func (t *term) resumeLanes(topics []string) {
	t.lanesMu.Lock()
	defer t.lanesMu.Unlock()
	for _, topic := range topics {
		t.startLane(topic, true)
	}
}

func (t *term) startLane(topic string, resumed bool) *lane {
	l := &lane{
		term: t, topic: topic, queued: make(chan struct{}, 1), behind: map[string]bool{},
		passPause: pace.Backoff(100*time.Millisecond, maxRetryPause),
	}
	t.lanes[topic] = l
	t.start(func(ctx context.Context) error {
		if err := l.run(ctx, resumed); err != nil {
			return fmt.Errorf("topic %q: %w", topic, err)
		}
		return nil
	})
	return l
}

func (l *lane) run(ctx context.Context, resumed bool) error {
	if resumed {
		if err := l.loadKeysBehind(ctx); err != nil {
			return err
		}
		l.pass.due = time.Now()
	}
	timer := time.NewTimer(laneIdle)
	defer timer.Stop()
	for ctx.Err() == nil {
		events := l.take()
		if err := l.forward(ctx, events); err != nil {
			return err
		}
		if err := l.tendAside(ctx); err != nil {
			return err
		}
		if len(events) > 0 {
			continue
		}

		idle := !l.allBehind && len(l.behind) == 0 && l.pass.due.IsZero()
		switch {
		case idle:
			timer.Reset(laneIdle)
		case l.pass.due.IsZero():
			timer.Reset(operatorPoll)
		default:
			timer.Reset(time.Until(l.pass.due))
		}
		select {
		case <-ctx.Done():
		case <-l.queued:
		case <-timer.C:
			if idle && l.retire() {
				return nil
			}
		}
	}
	return nil
}

// take removes one batch from the queue.
func (l *lane) take() []*event {
	l.lanesMu.Lock()
	defer l.lanesMu.Unlock()
	n := 0
	for bytes := 0; n < len(l.queue) && n < batchEvents && bytes < batchBytes; n++ {
		bytes += l.queue[n].Size()
	}
	events := slices.Clone(l.queue[:n])
	if l.queue = slices.Delete(l.queue, 0, n); len(l.queue) > 0 {
		signal(l.queued)
	}
	return events
}

func (l *lane) retire() bool {
	l.lanesMu.Lock()
	defer l.lanesMu.Unlock()
	if len(l.queue) > 0 {
		return false
	}
	delete(l.lanes, l.topic)
	return true
}

// forward returns once each event is acknowledged or set aside.
func (l *lane) forward(ctx context.Context, events []*event) error {
	pause := pace.Backoff(20*time.Millisecond, maxRetryPause/2)
	for began := time.Now(); len(events) > 0; {
		free, behind := l.split(events)
		if err := l.setAside(ctx, behind, nil); err != nil {
			return err
		}
		o, err := l.send(ctx, free)
		if err != nil {
			return err
		}
		if o.madeRoom {
			return l.settleAside(ctx, o, []int64{})
		}
		l.window.settle(o.acknowledged)
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := l.setAside(ctx, o.rejected, o.reasons); err != nil {
			return err
		}

		events = o.unsent
		switch {
		case o.err == nil:
		case o.unavailable || l.failing || time.Since(began) >= patience:
			l.giveWay(o)
		case !pace.Sleep(ctx, pause.NextBackOff()):
			return ctx.Err()
		}
	}
	return nil
}

// split tells the events that may be sent from those whose key has events set aside.
func (l *lane) split(events []*event) (free, behind []*event) {
	if !l.allBehind && len(l.behind) == 0 {
		return events, nil
	}
	for _, e := range events {
		if l.allBehind || l.behind[e.Key] {
			behind = append(behind, e)
		} else {
			free = append(free, e)
		}
	}
	return free, behind
}

// giveWay has the events that failed set aside. If nothing got through, so is
// the rest of the topic, which leaves the pace of attempts to the passes.
func (l *lane) giveWay(o outcome) {
	l.failing = true
	l.allBehind = l.allBehind || o.unavailable || len(o.acknowledged) == 0
	for _, e := range o.unsent {
		l.markBehind(e.Key)
	}
	l.planPass()
}
