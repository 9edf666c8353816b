package pgoncetest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lockstep"
	"github.com/pgonce/pgonce/internal/pace"
)

// consumer is an inbox that the harness runs, and that inbox's source.
type consumer struct {
	topics   []string
	lockstep bool
	// running ends, with Run's error as its cause, when Run returns.
	running context.Context
	stop    func()
	started chan struct{}

	name     string
	store    *inboxstore.Consumer
	controls lockstep.Controls
	deliver  func(context.Context, []inbox.Record)

	unanswered atomic.Int64
	answered   chan struct{}

	// These are for Settle. given has the positions of the events that it has had.
	given map[int64]bool
	waits inboxstore.Waits
	// hurriedAt is for drainGates.
	hurriedAt time.Time
}

// start runs an inbox until the caller stops it.
func (h *Harness) start(in *inbox.Inbox, topics []string, inLockstep bool) *consumer {
	h.t.Helper()
	if in == nil {
		h.must(errors.New("the inbox is nil: pass one from inbox.New"))
	}
	if len(topics) == 0 {
		h.must(errors.New("no topics: name those that the inbox reads"))
	}
	running, end := context.WithCancelCause(context.WithoutCancel(h.t.Context()))
	returned := make(chan struct{})
	c := &consumer{
		topics: slices.Clone(topics), lockstep: inLockstep, running: running, stop: func() { end(nil); <-returned },
		started: make(chan struct{}), answered: make(chan struct{}, 1), given: map[int64]bool{},
	}
	go func() {
		defer close(returned)
		end(in.Run(running, c))
	}()
	ctx, cancel := h.context()
	defer cancel()
	err := c.await(ctx, c.started)
	if err == nil {
		c.store = inboxstore.NewConsumer(h.pool, h.schema, c.name)
		err = h.checkConsumer(ctx, c.name)
	}
	if err != nil {
		c.stop()
		h.must(err)
	}
	return c
}

func (c *consumer) Topics() []string                        { return c.topics }
func (c *consumer) Lockstep() bool                          { return c.lockstep }
func (c *consumer) TakeControls(controls lockstep.Controls) { c.controls = controls }

// Handpicked excuses Deliver and Pump from the topics that an inbox requires. Start must name them, as production does.
func (c *consumer) Handpicked() bool { return !c.lockstep }

func (c *consumer) Consume(ctx context.Context, name string, deliver func(context.Context, []inbox.Record)) error {
	c.name, c.deliver = name, deliver
	close(c.started)
	<-ctx.Done()
	return nil
}

func (c *consumer) await(ctx context.Context, signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-ctx.Done():
	case <-c.running.Done():
	}
	return fmt.Errorf("the inbox did not finish: %w", cmp.Or(context.Cause(c.running), context.Cause(ctx)))
}

// give delivers messages, and does not wait for them.
func (c *consumer) give(messages []inbox.Message) {
	records := make([]inbox.Record, len(messages))
	for i, m := range messages {
		records[i] = record(m)
		records[i].Done = c.done
	}
	c.unanswered.Add(int64(len(records)))
	c.deliver(c.running, records)
}

// Only an inbox that is stopping gives a record up, and await reports that.
func (c *consumer) done(err error) {
	if err == nil && c.unanswered.Add(-1) == 0 {
		pace.Signal(c.answered)
	}
}

func (c *consumer) awaitAnswers(ctx context.Context) error {
	for c.unanswered.Load() > 0 {
		if err := c.await(ctx, c.answered); err != nil {
			return err
		}
	}
	return nil
}

// work has the inbox run what is due in inbox_aside, and some new messages. It returns
// when the inbox has done all it can without another call, and says if it did anything.
func (c *consumer) work(ctx context.Context, fresh []inbox.Message) (worked bool, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.running, func() { cancel(context.Cause(c.running)) })()
	var more, tookTurns bool
	if more, err = c.controls.Poll(ctx); err == nil {
		tookTurns, err = c.controls.RunTurns(ctx, c.waits.ShutGates)
	}
	if err == nil {
		c.give(fresh)
		worked, err = c.controls.AwaitRest(ctx)
	}
	if err != nil {
		return false, fmt.Errorf("inbox %s did not finish: %w", c.name, err)
	}
	return more || tookTurns || worked, nil
}
