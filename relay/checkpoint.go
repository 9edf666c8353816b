package relay

import (
	"context"
	"errors"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

// checkpointEvery is the least time between two writes of the cursor.
const checkpointEvery = 100 * time.Millisecond

// checkpointer stores the cursor and, with the same write, renews the lease.
type checkpointer struct {
	*term
	// A checkpoint holds only the changes since the one before. So once one has
	// failed, storing the next could move the mark past a gap that was never stored.
	failed bool
}

// run keeps the lease until stop is closed. A write in flight goes on under
// ctx, so that the stored revision is known at the handover. ending is closed
// when the term begins to drain.
func (c *checkpointer) run(ctx context.Context, ending, stop <-chan struct{}) error {
	renew := time.NewTicker(c.leaseTime / 6)
	defer renew.Stop()
	// In a fleet the looks renew the lease. A checkpoint is then needed only where one
	// shows something else than was stored, to find out whether the term is over.
	var looked, looksEnd <-chan struct{}
	if c.cues != nil {
		renew.Stop()
		looked, looksEnd = c.cues.checkpoint, ending
	}
	for next := time.Now(); ; {
		select {
		case <-stop:
			return nil
		case <-looksEnd:
			// A fleet that shuts down takes no more looks, and the drain may outlast the lease.
			looksEnd = nil
			renew.Reset(c.leaseTime / 6)
			continue
		case <-renew.C:
		case <-looked:
			if c.lease.Fits(*c.cues.last.Load()) {
				continue
			}
		case <-c.window.Progressed():
		}
		pace.Sleep(ctx, time.Until(next))
		if err := c.checkpoint(ctx); err != nil {
			return err
		}
		next = time.Now().Add(checkpointEvery)
	}
}

func (c *checkpointer) checkpoint(ctx context.Context) error {
	if c.failed {
		return errors.New("store the cursor: an earlier write has failed")
	}
	progress, newest := c.window.TakeProgress()
	err := c.lease.Checkpoint(ctx, progress, newest)
	c.failed = err != nil
	return err
}
