package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	cleanEvery = time.Minute
	// cleanBatch rows go in one transaction.
	cleanBatch = 2000
)

// cleanUp removes events that were published longer ago than the retention.
func (t *term) cleanUp(ctx context.Context) error {
	every := cleanEvery
	if t.retention > 0 {
		every = min(every, max(t.retention, time.Second))
	}
	var trouble pace.Trouble
	for pace.Sleep(ctx, every) {
		// An event that was skipped would look published.
		if err := t.audit(ctx); err != nil {
			return err
		}
		if t.retention < 0 {
			continue
		}
		if err := t.deleteExpired(ctx); err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.log.Warn("cleanup failed; publishing goes on", "error", err)
		}
	}
	return nil
}

// deleteExpired walks the history of checkpoints from its old end.
func (t *term) deleteExpired(ctx context.Context) error {
	var after int64
	for more := true; more; {
		var upTo int64
		err := t.db.read(ctx, statementTimeout, func(b *pgx.Batch) {
			scanRow(b.Queue(t.db.sql.expiredUpTo, t.retention.Seconds(), cleanBatch), &upTo)
		})
		if err != nil {
			return err
		}
		if err := t.deleteEvents(ctx, after, upTo); err != nil {
			return err
		}
		after = upTo
		err = t.db.write(ctx, statementTimeout, func(b *pgx.Batch) {
			b.Queue(t.db.sql.deletePublishedUpTo, t.holder, t.number, upTo).Exec(func(tag pgconn.CommandTag) error {
				more = tag.RowsAffected() >= cleanBatch-1
				return nil
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// deleteEvents rests as long as it works, to leave room for live traffic.
func (t *term) deleteEvents(ctx context.Context, after, upTo int64) error {
	for {
		began := time.Now()
		err := t.db.write(ctx, statementTimeout, func(b *pgx.Batch) {
			scanRow(b.Queue(t.db.sql.deleteExpired, t.holder, t.number,
				after, upTo, cleanBatch, batchBytes, t.retention.Seconds(), t.archive), &after)
		})
		if err != nil || after == 0 {
			return err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return ctx.Err()
		}
	}
}
