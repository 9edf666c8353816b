package outboxreader

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

var errSkipped = errors.New("the sequence was reset and new events lie behind the cursor")

// audit searches all of the log behind a place that the reader has had. An event there cannot
// be newer than all that had been read by then, unless it took its position from a sequence
// that was reset. The right row at the mark does not rule that out: such a sequence fails
// there, and goes on. If audit finds one, the next term reads the outbox from its start.
func (t *term) audit(ctx context.Context, behind outboxstore.ReaderPlace) error {
	if behind.Position == 0 {
		return nil
	}
	if skipped, err := t.store.HasSkippedBehind(ctx, behind); err != nil {
		return fmt.Errorf("check the cursor: %w", err)
	} else if !skipped {
		return nil
	}
	t.foundSkipped.Store(true)
	t.Log.Error("new events lie behind the cursor, as after a reset of the sequence: reading the outbox again from its start; if this instance stops first, check with `relay reconcile`",
		"position", behind.Position)
	return errSkipped
}

// markDeleted is called while the event at the mark is missing. Say the mark is 9, and
// TRUNCATE ... RESTART IDENTITY has run. New events took 1 to 8, 9 was rolled back, and
// this read found 10. Only their times give 1 to 8 away.
func (t *term) markDeleted(ctx context.Context, _ bool, events int) error {
	if events == 0 {
		return nil
	}
	return t.noticeReset(ctx, t.poller.Cursor.Position(), t.seen.Newest)
}

// noticeReset fails if one of the last events up to position is newer than all that
// were read. The next term's audit then finds it too.
func (t *term) noticeReset(ctx context.Context, position int64, newest time.Time) error {
	newer, err := t.store.HasNewer(ctx, position, newest)
	if newer {
		return cursor.ErrRewound
	}
	return err
}
