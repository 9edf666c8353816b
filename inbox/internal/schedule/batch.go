package schedule

import (
	"cmp"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

// Batch is the jobs of one transaction. Its worker tells it what happens, and it
// tells each job's state machine. All its jobs start in the same state.
type Batch[T any] struct {
	Jobs []*Job[T]

	class   *Class[T]
	policy  *state.Policy
	proven  bool // as in size, when the batch was taken
	outcome outcome
	takenAt time.Time
	taken   int // how many jobs it had then
}

// Alone returns a batch of one job that no scheduler has.
func Alone[T any](j *Job[T], policy state.Policy) Batch[T] {
	j.queue = &Queue[T]{}
	return Batch[T]{Jobs: []*Job[T]{j}, policy: &policy}
}

// Tell passes an event to one job.
func (b *Batch[T]) Tell(j *Job[T], event state.Event) {
	j.Progress = state.Next(j.Progress, event, cmp.Or(j.Policy, b.policy))
}

func (b *Batch[T]) tellAll(event state.Event) {
	for _, j := range b.Jobs {
		b.Tell(j, event)
	}
}

// Claimed passes on the answer to each job's claim, by its index. It reports
// whether the transaction may go on. If not, one of the jobs needs a turn of its
// own, and the claims of all must be rolled back.
func (b *Batch[T]) Claimed(answer func(i int) state.Claimed, now time.Time) (goOn bool) {
	goOn = true
	// held counts the key's earlier jobs in this batch that go aside, and gated says that one goes to a gate.
	var held, fresh int
	var gated bool
	for i, j := range b.Jobs {
		if i > 0 && b.Jobs[i-1].queue != j.queue {
			held, gated = 0, false
		}
		e, limit := answer(i), b.policy.MaxHeldPerKey
		if !e.Duplicate || e.Mismatch && j.State == state.Failing {
			e.KeyFull = j.queue.full(e.RowsAhead, limit, now) || e.RowsAhead+held > limit
		}
		e.RowsAhead, e.Gated = e.RowsAhead+held, e.Gated || gated
		switch b.Tell(j, e); j.IfCommitted {
		case state.Held:
			held, gated = held+1, j.Uncapped
		case state.Applied:
			fresh++
		default:
			goOn = goOn && j.IfCommitted.Final()
		}
	}
	if goOn && fresh > 1 && !b.proven {
		goOn, b.outcome = false, tooEarly
	}
	if !goOn {
		b.tellAll(state.RolledBack{})
	}
	return goOn
}

// Committed ends the transaction well.
func (b *Batch[T]) Committed() {
	b.tellAll(state.Committed{})
	if b.outcome == changedSettings {
		return
	}
	b.outcome = committed
	for _, j := range b.Jobs {
		if j.State == state.Applied {
			b.outcome = handled
		}
	}
}

// ChangedSettings says that a handler has changed a setting of its session.
// From then on no job of its class shares a transaction. If several handlers
// were to run in this one, it must be rolled back.
func (b *Batch[T]) ChangedSettings(rolledBack bool) {
	if b.outcome = changedSettings; rolledBack {
		b.tellAll(state.RolledBack{})
	}
}

// Failed ends the transaction badly. suspect is the job whose handler was running, or nil.
func (b *Batch[T]) Failed(e state.Failed, suspect *Job[T], timedOut bool) {
	e.Among = len(b.Jobs)
	for _, j := range b.Jobs {
		e.Suspect = j == suspect && e.Cause != state.Conflict
		b.Tell(j, e)
	}
	if e.Cause == state.Conflict {
		b.outcome = collided
	} else if timedOut {
		b.outcome = tooSlow
	}
}
