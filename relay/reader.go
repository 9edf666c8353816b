package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// batchLimit ends one read, and one call to a batch publisher.
var batchLimit = outboxstore.Limit{Events: 4000, Bytes: 4 << 20}

const (
	// The pause between polls grows from busyPoll to idlePoll while they find nothing.
	// A shorter busyPoll only makes the batches smaller, and costs latency through CPU.
	busyPoll = 2500 * time.Microsecond
	idlePoll = 90 * time.Millisecond
	// An idle relay asks only for the sequence's last position, but does a full
	// read this often, which also checks the lease and the mark.
	fullReadEvery = time.Second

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
	proved time.Time
	// foundNothing is when a read last found no event, if it was the last read.
	foundNothing time.Time
}

func (r *reader) run(ctx context.Context) error {
	pause := pace.Backoff(busyPoll, idlePoll)
	pause.RandomizationFactor = 0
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
		if found {
			pause.Reset()
		}
		if !more && !pace.Sleep(ctx, pause.NextBackOff()) {
			return ctx.Err()
		}
	}
}

// poll reads once. more says that the next read should follow at once.
func (r *reader) poll(ctx context.Context) (found, more bool, err error) {
	if idle, err := r.stillIdle(ctx); idle || err != nil {
		return false, false, err
	}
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
		r.foundNothing = time.Time{}
	} else {
		r.foundNothing = time.Now()
	}
	r.seen = outboxstore.Sighting{
		Server: page.Server, Xmax: page.Snapshot.Xmax, Revision: page.Revision,
		Mark: progress.Mark, MarkID: progress.MarkID, Newest: later(r.seen.Newest, newest),
	}
	if found || len(progress.Gaps) > 0 {
		r.window.add(progress, newest, events)
		r.dispatch(events)
	}
	return found, !q.Tail || page.Full, nil
}

// stillIdle reports that there is no gap and no position above the mark.
func (r *reader) stillIdle(ctx context.Context) (idle bool, err error) {
	if gaps, _ := r.cursor.Gaps(); gaps > 0 || time.Since(r.foundNothing) >= fullReadEvery {
		return false, nil
	}
	last, err := r.store.LastPosition(ctx)
	return last == r.cursor.Mark(), err
}

func (r *reader) prove(ctx context.Context) error {
	unproved := r.cursor.Unproved()
	if unproved == 0 || unproved < proveGaps && time.Since(r.proved) < proveEvery {
		return nil
	}
	xid, err := r.store.TakeTransactionID(ctx)
	if err != nil {
		return err
	}
	r.cursor.Prove(xid)
	r.proved = time.Now()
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
