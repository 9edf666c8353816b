package state

import "time"

// CapWait is how often a message that a cap keeps out looks for room.
const CapWait = time.Second

var (
	tooOld = Verdict{
		Reason: "the message is older than the claims that have been cleaned up, and may have been applied before: retry it with force, or discard it",
		Park:   true, NeedsForce: true, hopeless: true,
	}
	mismatch = Verdict{
		Reason: "its identity was claimed before with another payload, so the producer may be reusing a biz ID: retry it with force to apply it too, or discard it",
		Park:   true, NeedsForce: true, Mismatch: true, hopeless: true,
	}
)

// Next returns a message's progress after an event. Only Claimed and Failed need the policy.
func Next(p Progress, event Event, policy *Policy) Progress {
	planned := p.IfCommitted
	p.IfCommitted = Queued
	switch e := event.(type) {
	case Unusable:
		p.sendAside(Verdict{Reason: e.Reason, Park: true, hopeless: true})
	case Unwanted:
		if p.State == Loaded {
			p.IfCommitted = Ignored // its row must be deleted first
		} else {
			p.State = Ignored
		}
	case Filtered:
		if p.State = Duplicate; e.Mismatch {
			p.State = Mismatch
		}
	case Claimed:
		p.claimed(e, policy)
	case NotYet:
		p.notYet(e)
	case KeyBusy:
		if p.State == Queued {
			p.State, p.Verdict = Deferring, Verdict{Busy: true}
		}
	case KeyAside:
		if p.State == Queued {
			p.State = Deferring
		}
	case RoomForKey:
		// Room often means that an operator has mended the cause and retried what was
		// parked. A verdict from before that would park the message for nothing.
		if p.Verdict.byHandler {
			p.tryAgainForFree()
		}
	case ParkedBefore:
		p.IfCommitted = Mismatch
	case TooManyKeys:
		p.refused(e)
	case RowRead:
		// A row's waits are kept in PostgreSQL, where other instances see them, so it gets no quick tries.
		p = Progress{State: Loaded, Attempts: e.Attempts, Failures: e.Failures, forced: e.Forced, Tries: quickTries}
		if e.Attempts > 0 {
			p.ShareLimit = 1
		}
	case RowGone:
		p.State = Idle
	case Committed:
		p.committed(planned)
	case RolledBack:
	case Failed:
		p.failed(e, policy)
	}
	return p
}

func (p *Progress) claimed(e Claimed, policy *Policy) {
	if p.forced {
		e.TooOld = false
		e.Duplicate = e.Duplicate && (!e.Mismatch || !policy.ParkMismatches)
		e.Mismatch = e.Mismatch && e.Duplicate
	}
	// A message that must go aside needs a turn of its own, in which the caps are
	// checked. Only one that is Failing is having that turn now.
	ownTurn := p.State == Failing
	switch {
	case e.WrongEpoch:
		// Messages a and b were applied, a failover lost b, and the pool has
		// reconnected unnoticed. Claiming c now would put it before b for good.
		p.State = Rewound
		return
	case e.Mismatch && policy.ParkMismatches:
		p.sendAside(mismatch)
	case e.Mismatch:
		p.IfCommitted = Mismatch
		return
	case e.Duplicate:
		p.IfCommitted = Duplicate
		return
	case e.TooOld:
		p.sendAside(tooOld)
	case p.Verdict.Mismatch:
		// The other payload's claim was rolled back, so this one is new after all.
		p.requeue()
		return
	}

	p.Uncapped = e.Gated || p.Verdict.Gate != ""
	switch {
	case !ownTurn && (p.State == Failing || p.State == FailingAgain):
		// It has just got its verdict. IfCommitted is not final, so this transaction rolls back.
	case e.KeyFull && !p.Uncapped:
		p.Wait, p.StoppedBy, p.ShareLimit = CapWait, MaxHeldPerKey, 1
	case ownTurn && p.Verdict.Park:
		p.IfCommitted = Parked
	case ownTurn:
		p.IfCommitted = Postponed
	case e.RowsAhead > 0:
		p.IfCommitted = Held
	case p.Verdict.Gate != "" || p.Verdict.Busy:
		p.IfCommitted = Held
	case p.State == Deferring:
		p.State = Queued // its key's rows have gone meanwhile
	default:
		p.IfCommitted = Applied
	}
}

func (p *Progress) committed(planned State) {
	switch {
	case p.State == FailingAgain && p.Verdict.Park:
		p.State = Parked
	case p.State == FailingAgain:
		p.State = Idle
	case planned.Final():
		p.State = planned
	}
}

// refused leaves a message unacknowledged because too many keys are failing. Its
// own trouble may pass sooner than theirs, so now and then it goes back to its
// handler, at no cost in attempts.
func (p *Progress) refused(e TooManyKeys) {
	p.Wait, p.StoppedBy = CapWait, MaxFailingKeys
	if !p.Refused() {
		p.refusedAt = e.Now
		p.refusals++
	}
	if !p.Verdict.hopeless && e.Now.Sub(p.refusedAt) >= max(p.Verdict.Delay, backOff(CapWait, 2, p.refusals, time.Minute, e.Chance)) {
		p.tryAgainForFree()
	}
}

func (p *Progress) tryAgainForFree() {
	p.Attempts = max(0, p.Attempts-1)
	p.requeue()
}

// notYet sends a message to wait at a gate. One that has failed is stored with that
// verdict first, and meets the gate when it is due again.
func (p *Progress) notYet(e NotYet) {
	switch p.State {
	case Queued, Deferring:
		p.State, p.Verdict = Deferring, Verdict{Gate: e.Gate}
	case Loaded:
		p.sendAside(Verdict{Gate: e.Gate})
	default:
	}
}

// sendAside makes the next step store the message in inbox_aside, or update its row
// there. The verdict says whether it is parked or retried later.
func (p *Progress) sendAside(v Verdict) {
	p.Verdict = v
	if p.State == Loaded {
		p.State = FailingAgain
	} else {
		p.State = Failing
	}
}

// requeue gives a Failing message back to its handler, at once and alone.
func (p *Progress) requeue() {
	p.State, p.Verdict, p.refusedAt, p.ShareLimit, p.Wait = Queued, Verdict{}, time.Time{}, 1, 0
}
