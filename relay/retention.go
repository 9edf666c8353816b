package relay

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

const cleanEvery = time.Minute

// cleanBatch bounds one transaction of the cleanup.
var cleanBatch = outboxstore.Limit{Events: 2000, Bytes: batchLimit.Bytes}

// cleanUp removes events that were published longer ago than the retention.
func (t *term) cleanUp(ctx context.Context) error {
	every := cleanEvery
	if t.retention.Keep > 0 {
		every = min(every, max(t.retention.Keep, time.Second))
	}
	var trouble pace.Trouble
	for pace.Sleep(ctx, every) {
		// An event that a reset sequence put below the mark looks published, and
		// must be found before it is deleted.
		if err := t.audit(ctx); err != nil {
			return err
		}
		var err error
		if t.retention.Keep > 0 {
			err = t.deleteExpired(ctx)
		}
		if err == nil {
			err = t.forgetRecords(ctx)
		}
		if err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.log.Warn("cleanup failed; publishing goes on", "error", err)
		}
	}
	return nil
}

// deleteExpired walks the history of checkpoints from its old end.
func (t *term) deleteExpired(ctx context.Context) error {
	var after int64
	for {
		upTo, err := t.store.ExpiredUpTo(ctx, t.retention)
		if err != nil {
			return err
		}
		if err := t.deleteEvents(ctx, after, upTo); err != nil {
			return err
		}
		after = upTo
		// A full batch of checkpoints loses all but its last, and more may follow it.
		removed, err := t.lease.ForgetCheckpoints(ctx, upTo)
		if err != nil || removed < int64(cleanBatch.Events)-1 {
			return err
		}
	}
}

// deleteEvents rests as long as it works, to leave room for live traffic.
func (t *term) deleteEvents(ctx context.Context, after, upTo int64) error {
	for {
		began := time.Now()
		var err error
		if after, err = t.lease.DeleteExpired(ctx, t.retention, after, upTo); err != nil || after == 0 {
			return err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return ctx.Err()
		}
	}
}

// forgetRecords removes what has expired of the records that are kept for operators.
func (t *term) forgetRecords(ctx context.Context) error {
	for {
		began := time.Now()
		if removed, err := t.store.ForgetRecords(ctx, t.retention); err != nil || removed == 0 {
			return err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return ctx.Err()
		}
	}
}
