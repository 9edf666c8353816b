package outboxreader

import (
	"context"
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
// fails only if a sequence has been altered, which puts the order of events at risk.
func (t *term) cleanUp(ctx context.Context) error {
	var trouble pace.Trouble
	for pace.Sleep(ctx, follow.CleanEvery(t.Retention)) {
		if err := follow.CheckSequences(ctx, t.store); err != nil {
			return err
		}
		lease, retention, err := t.store.StandIn(ctx)
		if err == nil && lease != nil {
			retention.Batch = follow.CleanBatch
			err = follow.CleanUp(ctx, t.store, lease, retention)
		}
		if err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.Log.Warn("cleanup of the outbox failed; reading goes on", "error", err)
		}
	}
	return nil
}
