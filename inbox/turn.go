package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

// turn runs one leased row, on a goroutine and a worker of its own. The scheduler has no
// part in it: the lease is what keeps the key's order, within the process and beyond.
type turn struct {
	keeper  *gatekeeper
	ask     *inboxstore.Ask
	policy  *policy
	row     *inboxstore.Row
	slots   int
	askedAt time.Time
	// leaseEnds is a little before the lease really does. The gatekeeper's lock guards it.
	leaseEnds time.Time

	// entered says that it has a place in keeper.transactions.
	entered bool
	// provenNew is for a row without a claim: see applyRows.
	provenNew   bool
	leftRunning bool
}

// run takes the row's steps until it is applied, has failed, or is someone else's.
func (t *turn) run(ctx, drain context.Context, stored *inboxstore.Message, paused *pauses) {
	if ctx.Err() != nil {
		return
	}
	r := t.keeper.run
	w := &worker{run: r, in: r.in, waiting: new(stopwatch), turn: t}
	j := w.jobOfRow(t.row, stored)
	w.batch = schedule.Alone(j, r.in.cfg.failurePolicy(r.source))
	// Its type may have been paused, or given another policy, since the row came to this gate.
	if gate := paused.gateOf(j); gate != "" && gate != t.ask.Gate {
		w.batch.Tell(j, state.NotYet{Gate: gate})
	} else if j.State == state.Loaded && j.Item.route.policy == t.policy {
		w.expire(t.ask.ExpiredBefore)
	}

	outage := pace.Backoff(100*time.Millisecond, 2*time.Second)
	for !j.State.Final() {
		calling := t.isCalling(j)
		if !calling && !t.enter(drain) {
			return
		}
		f := w.takeStep(drain)
		t.exit()
		if f == nil && (calling || j.State == state.Applied && !t.policy.effect) {
			t.succeeded()
		}
		wait := j.Wait
		if j.Wait = 0; f != nil && f.cause.IsOutage() {
			wait = outage.NextBackOff()
		}
		if !j.State.Final() && !pace.Sleep(drain, wait) {
			return
		}
	}
	if j.State == state.Idle && j.Item.called != nil && j.Verdict.Reason == "" {
		r.in.report.log.WarnContext(drain, "an effect's row has changed since its call, so the result is not committed now; "+
			"an operator has parked or discarded it, its lease has ended, or an earlier commit had succeeded after all", naming(&j.Item.Message)...)
	}
	t.keeper.end(t)
}

// isCalling reports whether the job's next step is an effect's call. A nil turn makes none.
func (t *turn) isCalling(j *job) bool {
	return t != nil && j.State == state.Loaded && j.Item.needsCall() && (!j.Item.unclaimed || t.provenNew)
}

// enter waits until the turn may use a connection, so that hundreds of results
// leave some for new messages. It returns false once ctx is done.
func (t *turn) enter(ctx context.Context) bool {
	if !t.entered {
		select {
		case t.keeper.transactions <- struct{}{}:
			t.entered = true
		case <-ctx.Done():
		}
	}
	return t.entered
}

func (t *turn) exit() {
	if t.entered {
		t.entered = false
		<-t.keeper.transactions
	}
}
