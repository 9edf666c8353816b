// Package follow is what everyone who follows an outbox has in common: the relay,
// and a consumer that reads the outbox itself.
//
// A [Poller] reads the log through a cursor. A [Window] bounds the events that are
// read but not yet dealt with, and says how far the cursor may be stored. [CleanUp]
// removes what has expired. Whoever uses them brings a lease, and a place to store
// the cursor.
package follow

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

// BatchLimit ends one read.
var BatchLimit = outboxstore.Limit{Events: 4000, Bytes: 4 << 20}

const (
	// Most gaps fill by themselves within milliseconds, so a proof is worth a
	// transaction id only now and then, or for many gaps.
	proveEvery = 100 * time.Millisecond
	proveGaps  = 64

	// maxGaps bounds memory under a transaction that never ends.
	maxGaps = 1_000_000
)

var errTooManyGaps = fmt.Errorf("%d gaps wait for a long transaction, which is the limit: end the one that `relay status` names", maxGaps)

// Log is the outbox as one follower may read it.
type Log interface {
	Read(ctx context.Context, q cursor.Query, limit outboxstore.Limit, each func(*wire.Event)) (outboxstore.LogPage, error)
}

// Poller is the loop that package cursor describes, one turn at a time. After an
// error, make a new one from what is stored.
type Poller struct {
	Store  *outboxstore.Store
	Log    Log
	Cursor *cursor.Cursor
	// MarkDeleted is called for each read that finds no event at the mark, before that
	// read counts. hadEvent says that the read before did find one.
	MarkDeleted func(ctx context.Context, hadEvent bool, events int) error

	Sequence SequenceWatch
	// proved is when the gaps were last given a proof.
	proved time.Time
}

// Batch is what one read has found.
type Batch struct {
	Page     outboxstore.LogPage
	Progress cursor.Progress
	// Events are in position order, and no failover can lose them any more.
	Events []*Event
	// Newest is the latest enqueue time among them.
	Newest time.Time
	// Found says that there were rows, if only blank ones. More says that the next
	// read should follow at once.
	Found, More bool
}

// Poll reads once.
func (p *Poller) Poll(ctx context.Context) (Batch, error) {
	for {
		if err := p.prove(ctx); err != nil {
			return Batch{}, err
		}
		q := p.Cursor.Next()
		var b Batch
		var err error
		b.Page, err = p.Log.Read(ctx, q, BatchLimit, func(e *wire.Event) { b.Events = append(b.Events, &Event{Event: *e}) })
		if err == nil {
			err = p.check(ctx, b.Page.Head, len(b.Events))
		}
		if err != nil {
			return Batch{}, err
		}

		answer := cursor.Found{Snapshot: b.Page.Snapshot, Positions: make([]int64, len(b.Events)), Full: b.Page.Full}
		for i, e := range b.Events {
			answer.Positions[i], answer.LastID, b.Newest = e.Position, e.ID, Later(b.Newest, e.Time)
		}
		var ok bool
		if b.Progress, ok = p.Cursor.Advance(q, answer); !ok {
			continue
		}
		if gaps, skippable := p.Cursor.Gaps(); gaps > maxGaps && skippable >= maxGaps {
			return Batch{}, errTooManyGaps
		}
		if b.Found = len(b.Events) > 0; b.Found {
			if err := p.Store.AwaitStandby(ctx, b.Page.Server); err != nil {
				return Batch{}, err
			}
		}
		p.Sequence.note(b.Page.Head, b.Progress.Mark, b.Found)
		// Retention and erasure leave a blank row at a mark. A cursor that is further back reads it.
		b.Events = slices.DeleteFunc(b.Events, func(e *Event) bool { return e.Topic == "" })
		b.More = !q.Tail || b.Page.Full
		return b, nil
	}
}

func (p *Poller) prove(ctx context.Context) error {
	unproved := p.Cursor.Unproved()
	gapsAreDue := unproved >= proveGaps || unproved > 0 && time.Since(p.proved) >= proveEvery
	if !gapsAreDue && !p.Sequence.needsProof() {
		return nil
	}
	xid, err := p.Store.TakeTransactionID(ctx)
	if err != nil {
		return err
	}
	p.Cursor.Prove(xid)
	p.proved, p.Sequence.proof = time.Now(), xid
	return nil
}

// check returns an error unless the cursor fits the database that a read came from.
func (p *Poller) check(ctx context.Context, head cursor.Head, events int) error {
	hadEvent := p.Cursor.MarkID() != ""
	if err := p.Cursor.Check(head); err != nil || head.IDAtMark != "" || p.Cursor.Mark() == 0 {
		return err
	}
	return p.MarkDeleted(ctx, hadEvent, events)
}

// MustPoll reports whether an event may appear without the sequence moving again.
func (p *Poller) MustPoll() bool {
	gaps, _ := p.Cursor.Gaps()
	return gaps > 0 || p.Sequence.unseen
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
