package outboxreader

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
)

const (
	// checkpointEvery is the least time between two writes of the cursor.
	checkpointEvery = 250 * time.Millisecond
	// reportEvery is how often a reader that stands still shows that it is alive.
	reportEvery = 5 * time.Second
)

// term is the time for which an instance holds the lease.
type term struct {
	*Reader
	lease  *place.CursorLease
	log    *outboxstore.Reader
	start  place.Cursor
	poller follow.Poller
	window *follow.Window
	// first is place.Cursor.First.
	first atomic.Int64
	// finishedBefore is how far earlier terms had got, even if this one goes back for a new topic.
	finishedBefore outboxstore.ReaderPlace
	// finished is the place of the last checkpoint, for the cleanup to read.
	finished atomic.Pointer[outboxstore.ReaderPlace]

	// These belong to the checkpoints. Each holds only the changes since the one
	// before, so none may follow one that has failed.
	checkpointFailed bool
	stored, reported outboxstore.ReaderPlace
	reportedAt       time.Time
}

func newTerm(r *Reader, lease *place.CursorLease, log *outboxstore.Reader, start place.Cursor, finishedBefore outboxstore.ReaderPlace) *term {
	c := cursor.New(start.Mark, start.MarkID, slices.Clone(start.Gaps))
	t := &term{Reader: r, lease: lease, log: log, start: start, finishedBefore: finishedBefore, window: follow.NewWindow(c)}
	t.poller = follow.Poller{Store: r.store, Log: log, Cursor: c, MarkDeleted: t.markDeleted}
	t.first.Store(start.First)
	t.stored = outboxstore.ReaderPlace{Position: start.Position(), Newest: start.Newest}
	t.finished.Store(new(t.stored))
	r.seen = start
	return t
}

// run reads until ctx is done or anything fails. handover outlasts ctx, for the last checkpoint.
func (t *term) run(ctx, handover context.Context) error {
	delivery, end := context.WithCancelCause(place.WithEpoch(ctx, t.lease.Epoch))
	var workers sync.WaitGroup
	workers.Go(func() { end(t.keepCheckpointing(handover, delivery.Done())) })
	workers.Go(func() { t.releaseScheduled(delivery) })
	workers.Go(func() { end(t.cleanUp(delivery)) })
	end(t.read(delivery, func(e *follow.Event, err error) {
		if err == nil {
			t.window.Settle(e)
		} else {
			end(fmt.Errorf("an event was given up: %w", err))
		}
		t.unanswered.Add(-1)
	}))

	for since := time.Now(); t.unanswered.Load() > 0 && time.Since(since) < drainTime && pace.Sleep(handover, 5*time.Millisecond); {
	}
	workers.Wait()
	if ctx.Err() != nil && !t.checkpointFailed {
		if err := t.checkpoint(handover); err != nil {
			t.Log.Warn("the last events will be read again", "error", err)
		} else if err := t.log.SignOff(handover); err != nil {
			t.Log.Debug("could not tell the outbox that reading has stopped", "error", err)
		}
	}
	return context.Cause(delivery)
}

// read polls the log and hands what it finds to the inbox.
func (t *term) read(ctx context.Context, done func(*follow.Event, error)) error {
	// This may take long, so it is part of the term, whose checkpoints keep the lease meanwhile.
	if err := t.audit(ctx, t.finishedBefore); err != nil {
		return err
	}
	for first := true; ; first = false {
		t.window.WaitForRoom(ctx)
		b, err := t.poller.Poll(ctx)
		if err == nil {
			err = t.noticeOvertaken(ctx, b)
		}
		if err != nil {
			return fmt.Errorf("read the outbox: %w", err)
		}
		if first {
			t.works()
			t.Log.Info("reading the outbox", "outbox", t.outbox, "position", t.start.Position())
		}
		t.seen.Mark, t.seen.MarkID, t.seen.Newest = b.Progress.Mark, b.Progress.MarkID, follow.Later(t.seen.Newest, b.Newest)
		if b.Found || len(b.Progress.Gaps) > 0 {
			b.Events, b.Progress.Late = slices.DeleteFunc(b.Events, t.unwanted), nil
			t.window.Add(b)
		}
		if len(b.Events) > 0 {
			t.unanswered.Add(int64(len(b.Events)))
			t.Deliver(ctx, b.Events, done)
		}
		if b.More {
			continue
		}
		if err := t.awaitNextRead(ctx, len(b.Events) > 0); err != nil {
			return fmt.Errorf("wait for events: %w", err)
		}
	}
}

func (t *term) unwanted(e *follow.Event) bool {
	_, wanted := slices.BinarySearch(t.Topics, e.Topic)
	finished := t.start.Finished[e.Topic]
	// The time guards against an outbox that has gone back, and uses these positions again.
	return !wanted || e.Position <= finished.Position && !e.Time.After(finished.Newest)
}

// noticeOvertaken reports the events that were deleted unread, before the cursor passes them.
func (t *term) noticeOvertaken(ctx context.Context, b follow.Batch) error {
	if b.Found && t.first.Load() == 0 {
		// The consumer began on an empty outbox. What is missing before this read was
		// rolled back, unless a relay has been at work since.
		oldest, relayHasRun, err := t.store.OldestKept(ctx)
		if err != nil {
			return err
		}
		if relayHasRun {
			oldest = 1
		}
		t.first.Store(cmp.Or(oldest, 1))
	}
	first := t.first.Load()
	i := slices.IndexFunc(b.Progress.Dropped, func(g cursor.Gap) bool { return g.Last >= first })
	if i < 0 {
		return nil
	}
	from := max(b.Progress.Dropped[i].First, first)
	if deleted, err := t.store.MayHaveDeleted(ctx, from); err != nil || !deleted {
		return err
	}
	t.Log.Error("events were deleted from the outbox before this consumer had read them, as by a relay of the first release; see `relay status`",
		"from_position", from, "to_position", b.Progress.Dropped[i].Last, "topics", t.Topics)
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return t.Places.NoteOvertaken(ctx, t.outbox, t.Topics, from)
}

// keepCheckpointing keeps the lease until stop is closed. A write in flight goes on under ctx.
func (t *term) keepCheckpointing(ctx context.Context, stop <-chan struct{}) error {
	renew := time.NewTicker(min(t.Lease/6, time.Second))
	defer renew.Stop()
	for {
		select {
		case <-stop:
			return nil
		case <-renew.C:
		case <-t.window.Progressed():
		}
		if err := t.checkpoint(ctx); err != nil {
			return err
		}
		select {
		case <-stop:
		case <-time.After(checkpointEvery):
		}
	}
}

// checkpoint stores the cursor with the claims, and only then lets retention follow.
func (t *term) checkpoint(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	progress, newest := t.window.TakeProgress()
	p := outboxstore.ReaderPlace{Mark: progress.Mark, MarkID: progress.MarkID, First: t.first.Load(), Newest: follow.Later(t.stored.Newest, newest)}
	var err error
	if newest.After(t.stored.Newest) {
		// The sequence may have been reset, and have passed the mark, between two reads.
		// Once the later time is stored, only an audit in this term can give the events below the mark away.
		err = t.noticeReset(ctx, t.stored.Position, t.stored.Newest)
	}
	if err == nil {
		p.Position, err = t.lease.Checkpoint(ctx, progress, p.First, newest)
	}
	if err != nil {
		t.checkpointFailed = true
		return err
	}
	t.stored = p
	t.finished.Store(new(p))
	if p == t.reported && time.Since(t.reportedAt) < reportEvery {
		return nil
	}
	t.reported, t.reportedAt = p, time.Now()
	if err := t.log.Report(ctx, p); err != nil {
		return fmt.Errorf("report to the outbox: %w", err)
	}
	return nil
}
