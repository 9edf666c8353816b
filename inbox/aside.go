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
	if j.Refused() && w.run.tooManyKeys.Load() {
		w.batch.Tell(j, state.TooManyKeys{Now: time.Now(), Chance: chance()})
		return nil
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
		var trip pgx.Batch
		var otherKeys int
		if c.findings[0].RowsAhead == 0 {
			w.in.store.CountFailingKeys(&trip, &otherKeys)
		}
		w.in.store.SetAside(&trip, j.Item.toStore(), status(j))
		w.in.store.DropIntercept(&trip, j.Item.stored)
		if f := w.send(ctx, l, &trip); f != nil {
			return f
		}
		if otherKeys >= w.in.cfg.MaxFailingKeys {
			w.run.tooManyKeys.Store(true)
			w.batch.Tell(j, state.TooManyKeys{Now: time.Now(), Chance: chance()})
			return nil
		}
	}
	defer w.run.pollSoon()
	return w.carryOut(ctx, l, &c)
}
