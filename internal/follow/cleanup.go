package follow

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

// DefaultRetention is how long events stay unless configured.
const DefaultRetention = 7 * 24 * time.Hour

// CleanBatch bounds one transaction of the cleanup.
var CleanBatch = outboxstore.Limit{Events: 2000, Bytes: BatchLimit.Bytes}

// CleanEvery is the time between two cleanups.
func CleanEvery(r outboxstore.Retention) time.Duration {
	if r.Keep <= 0 {
		return time.Minute
	}
	return min(time.Minute, max(r.Keep, time.Second))
}

// CleanUp removes the events and the operators' records that have expired.
func CleanUp(ctx context.Context, store *outboxstore.Store, lease *outboxstore.Lease, r outboxstore.Retention) error {
	c := cleanup{store, lease, r}
	if r.Keep > 0 {
		remove := c.deleteExpired
		if r.WithoutRelay {
			remove = c.deleteAged
		}
		if err := remove(ctx); err != nil {
			return err
		}
	}
	return c.forgetRecords(ctx)
}

type cleanup struct {
	store     *outboxstore.Store
	lease     *outboxstore.Lease
	retention outboxstore.Retention
}

// deleteExpired walks the history of checkpoints from its old end.
func (c cleanup) deleteExpired(ctx context.Context) error {
	var after int64
	for {
		upTo, err := c.store.ExpiredUpTo(ctx, c.retention)
		if err != nil {
			return err
		}
		if err := c.deleteEvents(ctx, after, upTo); err != nil {
			return err
		}
		after = upTo
		// A full batch of checkpoints loses all but its last, and more may follow it.
		removed, err := c.lease.ForgetCheckpoints(ctx, upTo)
		if err != nil || removed < int64(c.retention.Batch.Events)-1 {
			return err
		}
	}
}

// deleteAged walks the log itself from its old end.
func (c cleanup) deleteAged(ctx context.Context) error {
	for after := int64(0); ; {
		upTo, err := c.store.AgedUpTo(ctx, c.retention, after)
		if err != nil || upTo == 0 {
			return err
		}
		if err := c.deleteEvents(ctx, after, upTo); err != nil {
			return err
		}
		after = upTo
	}
}

// deleteEvents rests as long as it works, to leave room for live traffic.
func (c cleanup) deleteEvents(ctx context.Context, after, upTo int64) error {
	for {
		began := time.Now()
		var err error
		if after, err = c.lease.DeleteExpired(ctx, c.retention, after, upTo); err != nil || after == 0 {
			return err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return ctx.Err()
		}
	}
}

// forgetRecords removes what has expired of the records that are kept for operators.
func (c cleanup) forgetRecords(ctx context.Context) error {
	for {
		began := time.Now()
		if removed, err := c.store.ForgetRecords(ctx, c.retention); err != nil || removed == 0 {
			return err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return ctx.Err()
		}
	}
}
