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
	// The gatekeeper's lock guards these.
	renewAt     time.Time
	leftRunning bool

	// leave is set while it has its places for a connection: see enter.
	leave func()
	// provenNew is for a row without a claim: see applyRows.
	provenNew bool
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
		if gate == j.Item.ownGate {
			t.succeeded() // or the old gate's breaker would stay open, and let one row out at each probe
		}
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
		if f == nil && (calling && j.Item.called != nil || j.State == state.Applied && !t.policy.effect) {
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
//
// An effect takes a place among its gate's turns, and then one among all. So a gate with
// hundreds of turns has only a few ahead of another's. Other turns need no place, since
// there are no more of them than may use a connection.
func (t *turn) enter(ctx context.Context) bool {
	if !t.policy.effect || t.leave != nil {
		return true
	}
	leaveGate, err := t.keeper.gateShares.Take(ctx, t.ask.Gate)
	if err != nil {
		return false
	}
	leaveAll, err := pace.Enter(ctx, t.keeper.transactions)
	if err != nil {
		leaveGate()
		return false
	}
	t.leave = func() { leaveAll(); leaveGate() }
	return true
}

func (t *turn) exit() {
	if t.leave != nil {
		t.leave()
		t.leave = nil
	}
}
