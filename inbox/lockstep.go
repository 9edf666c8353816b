package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/lockstep"
)

// This file is all that the inbox does for pgoncetest.

func inLockstep(source Source) bool {
	s, ok := source.(lockstep.Source)
	return ok && s.Lockstep()
}

// offerControls gives them to a source of pgoncetest's.
func (r *run) offerControls() {
	s, ok := r.source.(lockstep.Source)
	if !ok {
		return
	}
	r.dispatcher.rest = &rest{wake: make(chan struct{}, 1)}
	if s.Lockstep() {
		r.screen = nil // A record on its way through the filter would pass for no work.
	}
	s.TakeControls(controls{r})
}

type controls struct{ *run }

func (c controls) Poll(ctx context.Context) (more bool, err error) {
	wait, err := c.poll(ctx)
	return wait == 0, err
}

func (c controls) AwaitRest(ctx context.Context) (worked bool, err error) {
	d := c.dispatcher
	for {
		d.mu.Lock()
		resting := d.idle == c.in.cfg.Concurrency && !d.scheduler.HasReady() && d.rest.briefWaits == 0
		if resting {
			worked, d.rest.hasWorked = d.rest.hasWorked, false
		}
		d.mu.Unlock()
		if resting {
			return worked, nil
		}
		select {
		case <-d.rest.wake:
		case <-ctx.Done():
			return false, context.Cause(ctx)
		}
	}
}

func (c controls) Queued() int {
	c.dispatcher.mu.Lock()
	defer c.dispatcher.mu.Unlock()
	return c.dispatcher.scheduler.Keys()
}

// rest is what AwaitRest needs to know, under the dispatcher's lock. A nil one notes nothing.
type rest struct {
	wake      chan struct{}
	hasWorked bool
	// briefWaits counts the keys that will go on in a moment, as after a deadlock.
	// One that waits at a cap may do so for good.
	briefWaits int
}

func (r *rest) worked() {
	if r != nil {
		r.hasWorked = true
	}
}

func (r *rest) waitBegan(wait time.Duration) {
	if r != nil && wait < state.CapWait {
		r.briefWaits++
	}
}

func (r *rest) waitEnded(wait time.Duration) {
	if r != nil && wait < state.CapWait {
		r.briefWaits--
		r.mayHaveBegun()
	}
}

func (r *rest) mayHaveBegun() {
	if r != nil {
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
}
