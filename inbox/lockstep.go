package inbox

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lockstep"
	"github.com/pgonce/pgonce/internal/pace"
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
	r.dispatcher.rest = &rest{wake: make(chan struct{}, 1), steps: make(chan stepRequest)}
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
			return worked, c.parked.await(ctx)
		}
		select {
		case <-d.rest.wake:
		case <-ctx.Done():
			return false, context.Cause(ctx)
		}
	}
}

// await returns once Config.OnParked has been called for all that is parked so far.
func (n *notifier) await(ctx context.Context) error {
	if n == nil {
		return nil
	}
	waiting, reached := n.waiting, make(chan struct{})
	for {
		select {
		case waiting <- notice{reached: reached}:
			waiting = nil
		case <-reached:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (c controls) Queued() int {
	c.dispatcher.mu.Lock()
	defer c.dispatcher.mu.Unlock()
	return c.dispatcher.scheduler.Keys()
}

func (c controls) CleanUp(ctx context.Context) error { return c.in.runAddedCleanups(ctx) }

func (c controls) HasGates() bool { return c.gatekeeper != nil }

func (c controls) RunTurns(ctx context.Context, shut []string) (worked bool, err error) {
	if c.gatekeeper == nil {
		return false, nil
	}
	steps, result := c.dispatcher.rest.steps, make(chan stepResult, 1)
	for {
		select {
		case steps <- stepRequest{shut, result}:
			steps = nil
		case r := <-result:
			return r.worked, r.err
		case <-ctx.Done():
			return false, context.Cause(ctx)
		}
	}
}

type stepRequest struct {
	shut   []string
	result chan<- stepResult
}

type stepResult struct {
	worked bool
	err    error
}

// keepInSteps is keep for a test, which says when the gates are asked.
func (g *gatekeeper) keepInSteps(ctx, drain context.Context, steps <-chan stepRequest) {
	for {
		select {
		case asked := <-steps:
			worked, err := g.step(ctx, drain, asked.shut)
			asked.result <- stepResult{worked, err}
		case <-ctx.Done():
			g.leave(ctx)
			return
		}
	}
}

// step asks each gate that has a due row once, and waits for the turns that it gets.
// Asking twice could take a row again whose retry the test has not yet put on its clock.
func (g *gatekeeper) step(ctx, drain context.Context, shut []string) (worked bool, err error) {
	pauses := g.run.pauses.Load()
	for more := true; more; more = g.surveyedTo != "" {
		survey := admission{Admission: inboxstore.Admission{Survey: true, SurveyAfter: g.surveyedTo}}
		g.mu.Lock()
		g.takeNews(&survey.Admission)
		g.mu.Unlock()
		if err := g.admit(ctx, drain, survey, time.Now()); err != nil || pauses.all {
			return false, err
		}
	}
	asks := admission{Admission: inboxstore.Admission{Paused: pauses.types}, pauses: pauses}
	g.mu.Lock()
	for _, room := range []*schedule.Room{g.calls, g.handlers} {
		offers, _ := room.Deal(time.Now(), math.MaxInt)
		for _, offer := range offers {
			if !slices.Contains(shut, offer.Gate) {
				asks.Asks = append(asks.Asks, g.ask(offer))
			}
		}
	}
	g.mu.Unlock()
	if len(asks.Asks) > 0 {
		err = g.admit(ctx, drain, asks, time.Now())
	}
	g.turnsDone.Wait()
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.movedOn) > 0, err // Each turn leaves its key there.
}

// rest is what AwaitRest needs to know, under the dispatcher's lock. A nil one notes nothing.
type rest struct {
	wake chan struct{}
	// steps takes requests to the gatekeeper.
	steps     chan stepRequest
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
		pace.Signal(r.wake)
	}
}
