package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// batchLimit ends one call to a batch publisher, as it does one read.
var batchLimit = follow.BatchLimit

// event is an event in flight. It is in the window, or else in outbox_aside.
type event = follow.Event

// reader polls the log and hands what it finds to the senders.
type reader struct {
	*term
	poller follow.Poller
}

func (r *reader) run(ctx context.Context) error {
	for {
		r.window.WaitForRoom(ctx)
		found, more, err := r.poll(ctx)
		if err != nil {
			return fmt.Errorf("read the outbox: %w", err)
		}
		if !r.active.Load() {
			r.setActive(ctx, true)
			r.log.Info("publishing", "term", r.lease.Term, "mark", r.poller.Cursor.Mark())
		}
		if r.dbTrouble.Err() != nil || !r.started.Load() {
			r.databaseWorks()
		}
		if more {
			continue
		}
		if err := r.awaitNextRead(ctx, found); err != nil {
			return fmt.Errorf("wait for events: %w", err)
		}
	}
}

// poll reads once. more says that the next read should follow at once.
func (r *reader) poll(ctx context.Context) (found, more bool, err error) {
	b, err := r.poller.Poll(ctx)
	if errors.Is(err, cursor.ErrReset) {
		err = follow.NeedsRepair(err.Error())
	}
	if err != nil {
		return false, false, err
	}
	r.seen = outboxstore.Sighting{
		Server: b.Page.Server, Xmax: b.Page.Snapshot.Xmax, Revision: b.Page.Revision,
		Mark: b.Progress.Mark, MarkID: b.Progress.MarkID, Newest: follow.Later(r.seen.Newest, b.Newest),
	}
	if b.Found || len(b.Progress.Gaps) > 0 {
		b.Events = slices.DeleteFunc(b.Events, func(e *event) bool { return slices.Contains(r.excluded, e.Topic) })
		r.window.Add(b)
		r.dispatch(b.Events)
	}
	return b.Found, b.More, nil
}

// markDeleted is called while the event at the mark is missing, because somebody has deleted it.
func (r *reader) markDeleted(ctx context.Context, hadEvent bool, events int) error {
	if hadEvent {
		r.log.Warn("the newest published event was deleted from the outbox; publishing goes on, but any unpublished event deleted with it is lost", "position", r.poller.Cursor.Mark())
	}
	if events == 0 {
		return nil
	}
	// Say the mark is 9, and TRUNCATE ... RESTART IDENTITY has run. New events took
	// 1 to 8, 9 was rolled back, and this read found 10. The audit knows 1 to 8 by
	// their being newer than every event read, so it must run before 10 counts as read.
	return r.audit(ctx)
}
