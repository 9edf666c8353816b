package outboxreader

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// After a read that found events, the next waits for the inbox to finish them, but
	// no longer than this. So under load the reads grow by themselves.
	busyPause = 2 * time.Millisecond

	// PostgreSQL looks at the sequence after each nap, which is a thousandth of the time
	// that the outbox has been quiet. A reader has no broker's delay to hide behind, so
	// it stays alert for much longer than a relay.
	shortestNap = time.Millisecond
	longestNap  = 18 * time.Millisecond
	// Where the reader must ask again and again, the pause is an eighth of that time.
	longestPause = 90 * time.Millisecond
	// One wait in PostgreSQL holds a connection for between these two.
	shortestWait = 50 * time.Millisecond
	longestWait  = 400 * time.Millisecond
	// An idle reader still reads this often, which checks the mark.
	fullReadEvery = time.Second
)

// awaitNextRead returns when it is time to read again. delivered is true if the last read had events for the inbox.
func (t *term) awaitNextRead(ctx context.Context, delivered bool) error {
	if delivered {
		busy, cancel := context.WithTimeout(ctx, busyPause)
		t.window.WaitUntilEmpty(busy)
		stillBusy := busy.Err() != nil
		if cancel(); stillBusy || t.poller.MustPoll() {
			return ctx.Err()
		}
	} else if time.Since(t.poller.Sequence.Changed) < shortestNap && !t.poller.MustPoll() {
		// Other topics' events must not keep this reader spinning.
		pace.Sleep(ctx, shortestNap)
	}
	mustPoll := t.poller.MustPoll()
	for lastRead := time.Now(); time.Since(lastRead) < fullReadEvery; {
		began, quiet := time.Now(), time.Since(t.poller.Sequence.Changed)
		nap, pause := min(max(quiet/1000, shortestNap), longestNap), min(max(quiet/8, shortestNap), longestPause)
		wait := min(max(quiet/8, shortestWait), longestWait)
		if mustPoll {
			wait = pause
		}
		// The wait takes a connection only from the half of the pool that would lie idle.
		if stat := t.Pool.Stat(); 2*(stat.AcquiredConns()+1) > stat.MaxConns() {
			wait = 0
		}
		if !mustPoll || pause > shortestNap {
			if moved, err := t.store.AwaitPosition(ctx, t.poller.Sequence.Last, nap, wait); moved || err != nil {
				return err
			}
		}
		if !pace.Sleep(ctx, pause-time.Since(began)) || mustPoll {
			break
		}
	}
	return ctx.Err()
}
