package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

// batchLimit ends one read, and one call to a batch publisher.
var batchLimit = outboxstore.Limit{Events: 4000, Bytes: 4 << 20}

const (
	// Most gaps fill by themselves within milliseconds, so a proof is worth a
	// transaction id only now and then, or for many gaps.
	proveEvery = 100 * time.Millisecond
	proveGaps  = 64

	// maxGaps bounds memory under a transaction that never ends.
	maxGaps = 1_000_000
)

var errTooManyGaps = fmt.Errorf("%d gaps wait for a long transaction, which is the limit: end the one that `relay status` names", maxGaps)

// reader polls the log and hands what it finds to the senders.
type reader struct {
	*term
	cursor *cursor.Cursor
	// proved is when the gaps were last given a proof.
	proved   time.Time
	sequence sequenceWatch
}

func (r *reader) run(ctx context.Context) error {
	for {
		r.window.waitForRoom(ctx)
		found, more, err := r.poll(ctx)
		if err != nil {
			return fmt.Errorf("read the outbox: %w", err)
		}
		if !r.active.Load() {
			r.setActive(ctx, true)
			r.log.Info("publishing", "term", r.lease.Term, "mark", r.cursor.Mark())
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
	if err := r.prove(ctx); err != nil {
		return false, false, err
	}
	q := r.cursor.Next()
	var events []*event
	page, err := r.lease.Read(ctx, q, batchLimit, func(e *wire.Event) { events = append(events, &event{Event: *e}) })
	if err == nil {
		err = r.check(ctx, page.Head, len(events))
	}
	if err != nil {
		return false, false, err
	}

	answer := cursor.Found{Snapshot: page.Snapshot, Positions: positionsOf(events), Full: page.Full}
	var newest time.Time
	for _, e := range events {
		answer.LastID, newest = e.ID, later(newest, e.Time)
	}
	progress, ok := r.cursor.Advance(q, answer)
	if !ok {
		return false, true, nil
	}
	if gaps, skippable := r.cursor.Gaps(); gaps > maxGaps && skippable >= maxGaps {
		return false, false, errTooManyGaps
	}
	if found = len(events) > 0; found {
		if err := r.store.AwaitStandby(ctx, page.Server); err != nil {
			return false, false, err
		}
	}
	r.sequence.note(page.Head, progress.Mark, found)
	r.seen = outboxstore.Sighting{
		Server: page.Server, Xmax: page.Snapshot.Xmax, Revision: page.Revision,
		Mark: progress.Mark, MarkID: progress.MarkID, Newest: later(r.seen.Newest, newest),
	}
	if found || len(progress.Gaps) > 0 {
		// Retention and erasure leave a blank row at the mark. A cursor that was set back reads it.
		events = slices.DeleteFunc(events, func(e *event) bool { return e.Topic == "" })
		r.window.add(progress, newest, events)
		r.dispatch(events)
	}
	return found, !q.Tail || page.Full, nil
}

func (r *reader) prove(ctx context.Context) error {
	unproved := r.cursor.Unproved()
	gapsAreDue := unproved >= proveGaps || unproved > 0 && time.Since(r.proved) >= proveEvery
	if !gapsAreDue && !r.sequence.needsProof() {
		return nil
	}
	xid, err := r.store.TakeTransactionID(ctx)
	if err != nil {
		return err
	}
	r.cursor.Prove(xid)
	r.proved, r.sequence.proof = time.Now(), xid
	return nil
}

// check returns an error unless the cursor fits the database that a read came from.
func (r *reader) check(ctx context.Context, head cursor.Head, events int) error {
	mark, hadEvent := r.cursor.Mark(), r.cursor.MarkID() != ""
	if err := r.cursor.Check(head); errors.Is(err, cursor.ErrReset) {
		return needsRepair(err.Error())
	} else if err != nil || head.IDAtMark != "" || mark == 0 {
		return err
	}

	// Somebody has deleted the event at the mark.
	if hadEvent {
		r.log.Warn("the newest published event was deleted from the outbox; publishing goes on, but any unpublished event deleted with it is lost", "position", mark)
	}
	if events == 0 {
		return nil
	}
	// Say the mark is 9, and TRUNCATE ... RESTART IDENTITY has run. New events took
	// 1 to 8, 9 was rolled back, and this read found 10. The audit knows 1 to 8 by
	// their being newer than every event read, so it must run before 10 counts as read.
	return r.audit(ctx)
}
