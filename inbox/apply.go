package inbox

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lent"
)

// apply claims a batch of Queued jobs, holds those that must wait for their key,
// runs the handlers of the rest, and commits.
func (w *worker) apply(ctx context.Context) *failure {
	if w.intercept() {
		return nil
	}
	l, c, f := w.beginClaimed(ctx)
	if f != nil {
		return f
	}
	defer l.Release(ctx)
	if !w.tellClaimed(c) {
		return nil
	}
	if f := w.carryOut(ctx, l, c); f != nil {
		return f
	}
	if w.run.screen != nil && w.batch.Jobs[0].State.Final() { // it has committed
		w.run.screen.remember(w.batch.Jobs, c)
	}
	return nil
}

// intercept reports whether an operator has asked to park any of the batch.
func (w *worker) intercept() (found bool) {
	intercepts := *w.run.intercepts.Load()
	if len(intercepts) == 0 {
		return false
	}
	for _, j := range w.batch.Jobs {
		if reason, ok := intercepts[j.Item.stored]; ok {
			w.batch.Tell(j, state.Unusable{Reason: cmp.Or(reason, "parked by an operator")})
			found = true
		}
	}
	return found
}

// claimed is the claim of a batch, with a claim and a finding for each job.
type claimed struct {
	claims   []inboxstore.Claim
	pending  *inboxstore.Claiming // nil if nothing is claimed
	findings []inboxstore.Finding
	// epoch is read only for a filter, or a source that keeps its place.
	epoch int64
}

// claim adds a batch's claim to a round trip. Every claim goes this way.
func (w *worker) claim(b *batch, l *lent.Loan, trip *pgx.Batch, c *claimed) {
	needsEpoch := w.run.screen != nil
	c.claims = make([]inboxstore.Claim, len(b.Jobs))
	for i, j := range b.Jobs {
		c.claims[i] = j.Item.claim()
		needsEpoch = needsEpoch || j.Item.hasEpoch
	}
	var epoch *int64
	if needsEpoch {
		epoch = &c.epoch
	}
	c.pending = w.in.store.Claim(trip, c.claims, l.ForeignEncoding(), epoch)
}

// tellClaimed tells the batch what its claim found, and reports whether the
// transaction may go on.
func (w *worker) tellClaimed(c *claimed) (goOn bool) {
	return w.batch.Claimed(func(i int) state.Claimed {
		it, found := &w.batch.Jobs[i].Item, c.findings[i]
		it.firstClaimed = found.FirstClaimed
		return state.Claimed{
			WrongEpoch: it.hasEpoch && it.epoch != c.epoch,
			Duplicate:  found.Duplicate(), Mismatch: found.Differs(c.claims[i].Hash), TooOld: found.TooOld, RowsAhead: found.RowsAhead, Gated: found.Gated,
		}
	}, time.Now())
}

// carryOut does what each job's IfCommitted calls for, and commits. It commits
// even if all are duplicates: that is how it waits for the standby to have
// their claims.
func (w *worker) carryOut(ctx context.Context, l *lent.Loan, c *claimed) *failure {
	var trip pgx.Batch
	var fresh []*job
	var held []inboxstore.NewRow
	for i, j := range w.batch.Jobs {
		switch j.IfCommitted {
		case state.Applied:
			fresh = append(fresh, j)
		case state.Held:
			held = append(held, newRow(j))
		case state.Mismatch:
			w.in.store.NoteMismatch(&trip, c.claims[i], j.Item.origin)
		default:
		}
	}
	w.in.store.SetAside(&trip, held...)
	if f := w.send(ctx, l, &trip); f != nil {
		return f
	}
	if len(fresh) > 0 {
		return w.handleAndCommit(ctx, l, fresh)
	}
	if err := w.commit(ctx, l); err != nil {
		return w.ownFailure(err)
	}
	w.batch.Committed()
	return nil
}
