package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/pace"
)

// schedulePoll is how soon a scheduled event enters the log once it is due.
const schedulePoll = 750 * time.Millisecond

// releaseScheduled moves due events into the log, where they are like any other.
func (t *term) releaseScheduled(ctx context.Context) error {
	for wait := time.Duration(0); pace.Sleep(ctx, wait); {
		wait = schedulePoll
		err := t.db.write(ctx, statementTimeout, func(b *pgx.Batch) {
			b.Queue(t.db.sql.releaseDue, t.holder, t.number, batchEvents, batchBytes).Exec(func(tag pgconn.CommandTag) error {
				if tag.RowsAffected() > 0 {
					wait = busyPoll
				}
				return nil
			})
		})
		if err != nil {
			return fmt.Errorf("release scheduled events: %w", err)
		}
	}
	return nil
}
