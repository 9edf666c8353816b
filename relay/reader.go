package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// One read, and one call to a batch publisher, ends at either limit. The
	// event that crosses the byte limit is still part of it.
	batchEvents = 4000
	batchBytes  = 4 << 20

	// The pause between polls grows from busyPoll to idlePoll while they find nothing.
	// A shorter busyPoll only makes the batches smaller, and costs latency through CPU.
	busyPoll = 2500 * time.Microsecond
	idlePoll = 90 * time.Millisecond
	// An idle relay only glances at the sequence, but reads in full this often.
	fullReadEvery = time.Second

	// Most gaps fill by themselves within milliseconds, so a proof is worth a
	// transaction id only now and then, or for many gaps.
	proveEvery = 100 * time.Millisecond
	proveGaps  = 64

	// maxGaps bounds memory under a transaction that never ends.
	maxGaps = 1_000_000
)

var errTooManyGaps = fmt.Errorf("%d gaps wait for a long transaction, which is the limit: end the one that `relay status` names", maxGaps)

// reader polls the log and hands what it finds to the lanes.
type reader struct {
	*term
	cursor cursor
	markID string
	xmax   uint64
	proved time.Time
	// foundNothing is when a read last found no event, if it was the last read.
	foundNothing time.Time
}

// page is the answer to one query.
type page struct {
	server server
	snap   snapshot
	head   head
	events []*event
	full   bool
}

// head is what a read learns about the cursor, on the snapshot of its events.
type head struct {
	inTerm bool
	// revision and storedMark are the stored cursor's.
	revision, storedMark int64
	lastPosition         int64
	// idAtMark is the ID of the event at the reader's mark, and empty if there is none.
	idAtMark string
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
			r.log.Info("publishing", "term", r.number, "mark", r.cursor.mark)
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
	q := r.cursor.next()
	more = q.to < len(r.cursor.gaps)
	p, err := r.fetch(ctx, q)
	if err != nil {
		return false, false, err
	}

	moved := progress{markID: r.markID}
	positions := make([]int64, len(p.events))
	for i, e := range p.events {
		positions[i] = e.Position
		if e.Position > r.cursor.mark {
			moved.markID = e.ID
		} else {
			moved.late = append(moved.late, e.Position)
		}
		moved.newest = later(moved.newest, e.Time)
	}
	var ok bool
	if moved.gaps, ok = r.cursor.advance(q, p.snap, positions, p.full); !ok {
		return false, true, nil
	}
	if len(r.cursor.gaps) > maxGaps && r.cursor.quiet >= maxGaps {
		return false, false, errTooManyGaps
	}
	if len(p.events) > 0 {
		if err := r.db.awaitStandby(ctx, p.server); err != nil {
			return false, false, err
		}
	}
	r.markID, moved.mark = moved.markID, r.cursor.mark
	r.seen = lastSeen{
		server: p.server, xmax: p.snap.xmax, revision: p.head.revision,
		position: moved.mark, id: moved.markID, newest: later(r.seen.newest, moved.newest),
	}
	if r.foundNothing = (time.Time{}); len(p.events) == 0 {
		r.foundNothing = time.Now()
	}
	if len(p.events) > 0 || len(moved.gaps) > 0 {
		r.window.add(moved, p.events)
		r.dispatch(p.events)
	}
	return len(p.events) > 0, more || p.full, nil
}

// stillIdle reports that there is no gap and no position above the mark.
func (r *reader) stillIdle(ctx context.Context) (idle bool, err error) {
	if len(r.cursor.gaps) > 0 || time.Since(r.foundNothing) >= fullReadEvery {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	var last int64
	err = r.db.pool.QueryRow(ctx, r.db.sql.lastPosition).Scan(&last)
	return last == r.cursor.mark, err
}

func (r *reader) prove(ctx context.Context) error {
	unproved := r.cursor.unproved()
	if unproved == 0 || unproved < proveGaps && time.Since(r.proved) < proveEvery {
		return nil
	}
	var xid uint64
	if err := r.db.write(ctx, statementTimeout, func(b *pgx.Batch) { scanRow(b.Queue(r.db.sql.freshID), &xid) }); err != nil {
		return err
	}
	r.cursor.prove(xid)
	r.proved = time.Now()
	return nil
}

func (r *reader) fetch(ctx context.Context, q query) (page, error) {
	var p page
	h := &p.head
	bytes := 0
	// Both statements fill one page, which ends at the first limit reached.
	collect := func(rows pgx.Rows) error {
		var row event
		_, err := pgx.ForEachRow(rows, row.Fields(), func() error {
			if !p.full {
				p.events = append(p.events, new(row))
				bytes += row.Size()
				p.full = len(p.events) >= batchEvents || bytes >= batchBytes
			}
			return nil
		})
		return err
	}
	var err error
	p.server, err = r.db.readPrimary(ctx, func(b *pgx.Batch) {
		b.Queue(keepPlans)
		scanRow(b.Queue(r.db.sql.readHead, r.holder, r.number, r.cursor.mark),
			&p.snap.xmin, &p.snap.xmax, &p.snap.running, &h.inTerm, &h.revision, &h.storedMark, &h.lastPosition, &h.idAtMark)
		if gaps := r.cursor.gaps[q.from:q.to]; len(gaps) > 0 {
			firsts, lasts := make([]int64, len(gaps)), make([]int64, len(gaps))
			for i, g := range gaps {
				firsts[i], lasts[i] = g.first, g.last
			}
			b.Queue(r.db.sql.readGaps, batchEvents, batchBytes, firsts, lasts).Query(collect)
		}
		if q.to == len(r.cursor.gaps) {
			b.Queue(r.db.sql.readTail, batchEvents, batchBytes, r.cursor.mark).Query(collect)
		}
	})
	if err != nil {
		return page{}, err
	}
	return p, r.verify(ctx, p)
}

// verify returns an error unless the cursor in memory fits the database that p came from.
func (r *reader) verify(ctx context.Context, p page) error {
	h, mark := p.head, r.cursor.mark
	gone := h.idAtMark == ""
	reset := h.lastPosition < mark || !gone && h.idAtMark != r.markID
	switch {
	case !h.inTerm:
		return errLeaseLost
	case reset && r.xmax == 0: // The first read of a term has the stored cursor.
		return needsRepair("the sequence is below the cursor, or another event has taken the cursor's position")
	case reset || p.snap.xmax < r.xmax || gone && h.storedMark < mark:
		return errors.New("the database has gone back in time, or events were deleted as they went out: reloading the cursor")
	}
	r.xmax = p.snap.xmax
	if !gone || mark == 0 {
		return nil
	}

	// This database has stored our mark, so it had the event, and somebody deleted it.
	if r.markID != "" {
		r.markID = ""
		r.log.Warn("the newest published event was deleted from the outbox; publishing goes on, but any unpublished event deleted with it is lost", "position", mark)
	}
	if len(p.events) == 0 {
		return nil
	}
	// The table may have been emptied with its sequence, which has since passed the
	// mark again. Moving the cursor on would hide the events below it from the audit.
	return r.audit(ctx)
}
