package relay

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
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

// sequenceWatch is what the reader knows of the positions above the mark. It only
// decides when to read, so a mistake here could delay an event but not lose it.
//
// A writer takes its position before it commits. So while the sequence is above
// the mark, an event may appear without the sequence moving again, and the reader
// must poll. If the writer has rolled back, that would go on for ever. A proof
// ends it, in the same way as it drops a gap.
type sequenceWatch struct {
	// last is the last position that was handed out.
	last int64
	// changed is when a read last found events, or a new last position.
	changed time.Time
	// unseen says that positions above the mark may yet commit.
	unseen bool
	// proof is a transaction id taken after last was seen, or 0.
	proof uint64
}

// note takes in a read, which has left the cursor at mark.
func (w *sequenceWatch) note(head cursor.Head, mark int64, found bool) {
	if found || head.LastPosition != w.last {
		*w = sequenceWatch{last: head.LastPosition, changed: time.Now()}
	}
	w.unseen = w.last > mark && (w.proof == 0 || w.proof >= head.Snapshot.Xmin)
}

func (w *sequenceWatch) needsProof() bool {
	return w.unseen && w.proof == 0 && time.Since(w.changed) >= proveEvery
}

// awaitNextRead returns when it is time to read again. found is the last read's.
func (r *reader) awaitNextRead(ctx context.Context, found bool) error {
	if found {
		answer, cancel := context.WithTimeout(ctx, busyPoll)
		defer cancel()
		r.window.waitUntilEmpty(answer)
		return ctx.Err()
	}
	gaps, _ := r.cursor.Gaps()
	mustPoll := gaps > 0 || r.sequence.unseen
	for lastRead := time.Now(); time.Since(lastRead) < fullReadEvery; {
		began, quiet := time.Now(), time.Since(r.sequence.changed)
		pause := min(max(quiet/8, shortestPause), longestPause)
		timeout := min(8*pause, longestWait, r.leaseTime/6)
		if mustPoll {
			timeout = pause
		}
		if !mustPoll || pause > longestNap {
			if moved, err := r.store.AwaitPosition(ctx, r.sequence.last, min(pause, longestNap), timeout); moved || err != nil {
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
