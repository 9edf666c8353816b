package inbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/lent"
)

// setAside claims a Failing job and stores it, in a transaction apart from the
// one that failed.
func (w *worker) setAside(ctx context.Context, j *job) *failure {
	full, err := w.run.failingKeys.full(ctx, w.in)
	if err != nil {
		return w.ownFailure(err)
	}
	if j.Refused() {
		if full {
			w.batch.Tell(j, state.TooManyKeys{Now: time.Now(), Chance: chance()})
			return nil
		}
		if w.batch.Tell(j, state.RoomForKey{}); j.State != state.Failing {
			return nil
		}
	}
	var c claimed
	l, f := w.begin(ctx, lent.ForOurselves, &c, func(l *lent.Loan, trip *pgx.Batch) { w.claim(&w.batch, l, trip, &c) })
	if f != nil {
		return f
	}
	defer l.Release(ctx)
	if !w.tellClaimed(&c) {
		return nil
	}
	if j.IfCommitted == state.Parked && j.Verdict.Mismatch {
		var trip pgx.Batch
		var first bool
		w.in.store.NoteParkedMismatch(&trip, c.claims[0], j.Item.origin, &first)
		if f := w.send(ctx, l, &trip); f != nil {
			return f
		}
		if !first {
			w.batch.Tell(j, state.ParkedBefore{})
		}
	}
	if j.IfCommitted == state.Parked || j.IfCommitted == state.Postponed {
		newKey := c.findings[0].RowsAhead == 0
		if newKey && full {
			w.batch.Tell(j, state.TooManyKeys{Now: time.Now(), Chance: chance()})
			return nil
		}
		var trip pgx.Batch
		w.in.store.SetAside(&trip, newRow(j))
		w.in.store.DropIntercept(&trip, j.Item.stored)
		if f := w.send(ctx, l, &trip); f != nil {
			return f
		}
		if newKey {
			defer w.run.failingKeys.add()
		}
	}
	if j.IfCommitted == state.Postponed {
		defer w.run.pollSoon()
	}
	return w.carryOut(ctx, l, &c)
}
