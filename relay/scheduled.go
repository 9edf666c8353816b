package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

// schedulePoll is how soon a scheduled event enters the log once it is due.
const schedulePoll = 750 * time.Millisecond

// releaseScheduled moves due events into the log, where they are like any other.
func (t *term) releaseScheduled(ctx context.Context) error {
	for wait := time.Duration(0); pace.Sleep(ctx, wait); {
		released, err := t.lease.ReleaseDue(ctx, batchLimit)
		if err != nil {
			return fmt.Errorf("release scheduled events: %w", err)
		}
		if wait = schedulePoll; released > 0 {
			wait = busyPoll
		} else if t.cues != nil && receive(ctx, t.cues.due) {
			wait = 0
		}
	}
	return nil
}
