package relay

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// After a read that found events, the next follows when the broker has answered
	// for them, or after busyPoll. Reading sooner would only queue events behind that
	// answer. So when the machine or the broker is busy, the batches grow by themselves.
	busyPoll = 2500 * time.Microsecond

	// After a read that found none, the pause is an eighth of the time that the
	// outbox has been quiet, within these bounds.
	shortestPause = time.Millisecond
	longestPause  = 90 * time.Millisecond
	// During a longer pause than longestNap, PostgreSQL looks at the sequence that often.
	longestNap = 18 * time.Millisecond
	// longestWait bounds one wait there, which holds a snapshot and a connection.
	longestWait = 400 * time.Millisecond
	// An idle relay still reads this often, which checks the lease and the mark.
	fullReadEvery = time.Second
)

// awaitNextRead returns when it is time to read again. found is the last read's.
func (r *reader) awaitNextRead(ctx context.Context, found bool) error {
	if found {
		if r.cues != nil {
			r.cues.found.Store(true)
		}
		answer, cancel := context.WithTimeout(ctx, busyPoll)
		defer cancel()
		r.window.WaitUntilEmpty(answer)
		return ctx.Err()
	}
	mustPoll := r.poller.MustPoll()
	for lastRead := time.Now(); time.Since(lastRead) < fullReadEvery; {
		began, quiet := time.Now(), time.Since(r.poller.Sequence.Changed)
		pause := min(max(quiet/8, shortestPause), longestPause)
		if r.cues != nil {
			return r.awaitCue(ctx, mustPoll, pause)
		}
		timeout := min(8*pause, longestWait, r.leaseTime/6)
		if mustPoll {
			timeout = pause
		}
		if !mustPoll || pause > longestNap {
			if moved, err := r.store.AwaitPosition(ctx, r.poller.Sequence.Last, min(pause, longestNap), timeout); moved || err != nil {
				return err
			}
		}
		// The wait may have been left out, or cut short.
		if !pace.Sleep(ctx, pause-time.Since(began)) || mustPoll {
			break
		}
	}
	return ctx.Err()
}
