package state

import (
	"cmp"
	"math"
	"time"
)

const (
	// A failing message stays in memory, holding back its partition's offset,
	// for this many tries and for waits up to this long.
	quickTries = 3
	quickWait  = time.Second

	minDelay = 10 * time.Millisecond
	maxDelay = 10 * time.Minute

	// These end the benefit of the doubt for a message that always conflicts,
	// or always loses its connection.
	maxConflicts   = 50
	maxDisconnects = 5
)

// failed is the failure policy: what each cause costs, and what is tried next.
func (p *Progress) failed(e Failed, policy *Policy) {
	switch {
	case e.Among > 1:
		// The batch is halved. Nobody pays an attempt until it fails alone.
		if e.Suspect {
			p.ShareLimit = 1
		} else if e.Cause != Outage {
			p.ShareLimit = (e.Among + 1) / 2
		}
	case p.State != Queued && p.State != Loaded || e.Cause == Stall:
		p.Wait = minDelay // no handler has run, and other keys go first
	case e.Cause == Outage:
		// It costs nothing, and the worker pauses before its next batch.
	case e.Cause == Disconnect:
		if p.disconnects++; p.disconnects >= maxDisconnects {
			p.handlerFailed(e, policy)
		}
	case e.Cause == Conflict:
		if p.conflicts++; p.conflicts < maxConflicts {
			p.Wait = 1 + time.Duration(float64(e.Chance)*float64(backOff(2*time.Millisecond, 2, p.conflicts, 500*time.Millisecond, 0)))
		} else {
			p.sendAside(Verdict{Reason: e.Reason, Delay: quickWait})
		}
	case e.Cause == ServerTrouble:
		// It may be this message alone that fills the disk, or that writes to
		// some other, read-only server. In a true outage it cannot be set aside either.
		p.Failures++
		if p.Tries++; p.Tries >= quickTries {
			p.sendAside(Verdict{Reason: e.Reason, Delay: 2 * quickWait})
		}
	default:
		p.handlerFailed(e, policy)
	}
}

// handlerFailed charges an attempt, unless the handler asked for RetryAfter. Then
// the message is parked, waits in memory, or goes to inbox_aside to wait there.
// Conflict and ServerTrouble do not come here, so they never park a message.
func (p *Progress) handlerFailed(e Failed, policy *Policy) {
	p.Tries++
	p.Failures++
	var delay time.Duration
	if e.RetryAfter != nil && !e.Permanent {
		delay = max(*e.RetryAfter, minDelay)
	} else {
		if p.Attempts++; e.Permanent || p.Attempts >= policy.MaxAttempts {
			p.sendAside(Verdict{Reason: e.Reason, Park: true, byHandler: true, hopeless: e.Permanent})
			return
		}
		delay = backOff(policy.RetryDelay, 3, p.Attempts, cmp.Or(policy.MaxRetryDelay, max(maxDelay, policy.RetryDelay)), e.Chance)
	}
	if p.Tries < quickTries && delay <= quickWait && !policy.NoQuickTries {
		p.Wait = delay
	} else {
		p.sendAside(Verdict{Reason: e.Reason, Delay: delay, byHandler: true})
	}
}

// backOff is the nth of a series of waits, with up to a tenth taken off by
// chance. It keeps no state, since n outlives the process.
func backOff(first time.Duration, factor float64, n int, limit time.Duration, chance Chance) time.Duration {
	wait := min(float64(first)*math.Pow(factor, float64(n-1)), float64(limit))
	return max(1, time.Duration(wait*(0.999-float64(chance)/10)))
}
