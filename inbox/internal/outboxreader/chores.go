package outboxreader

import (
	"context"
	"errors"
	"time"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/pace"
)

// schedulePoll is how soon a scheduled event enters the log once it is due.
const schedulePoll = 500 * time.Millisecond

// releaseScheduled moves due events into the log while no relay does.
func (t *term) releaseScheduled(ctx context.Context) {
	var trouble pace.Trouble
	for wait := time.Duration(0); pace.Sleep(ctx, wait); {
		var released int64
		lease, _, err := t.store.StandIn(ctx)
		if err == nil && lease != nil {
			released, err = lease.ReleaseDue(ctx, follow.BatchLimit)
		}
		if err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.Log.Warn("cannot release scheduled events; reading goes on", "error", err)
		}
		if wait = schedulePoll; released > 0 {
			wait = busyPause
		}
	}
}

// cleanUp removes what all readers have read and is older than their retention. It
// fails only if a sequence has been altered or reset, which puts events at risk.
//
// Each round first audits the place that the reader had at the round before. Say a sequence
// was reset, filled a hole at 5, and had passed the mark at 900 again before the next read.
// Then 901 is read, which is newer than 5. So only a place from before that gives 5 away.
func (t *term) cleanUp(ctx context.Context) error {
	var trouble pace.Trouble
	for earlier := t.finishedBefore; pace.Sleep(ctx, follow.CleanEvery(t.Retention)); {
		if err := follow.CheckSequences(ctx, t.store); err != nil {
			return err
		}
		now := *t.finished.Load()
		err := t.audit(ctx, earlier)
		if errors.Is(err, errSkipped) {
			return err
		}
		// After any other failure the term goes on, since the next one would not know the earlier place.
		if err == nil {
			earlier, err = now, t.removeExpired(ctx)
		}
		if err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.Log.Warn("cleanup of the outbox failed; reading goes on", "error", err)
		}
	}
	return nil
}

func (t *term) removeExpired(ctx context.Context) error {
	lease, retention, err := t.store.StandIn(ctx)
	if err != nil || lease == nil {
		return err
	}
	retention.Batch = follow.CleanBatch
	return follow.CleanUp(ctx, t.store, lease, retention)
}
