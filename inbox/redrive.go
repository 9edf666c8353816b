package inbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lent"
)

// loadRow reads the oldest row of a Due job's key into the job.
func (w *worker) loadRow(ctx context.Context, j *job) *failure {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	row, stored, err := w.in.store.Head(ctx, inboxstore.Key{Topic: j.Key().Topic, Key: j.Key().Key})
	if err != nil {
		return w.ownFailure(err)
	}
	if row == nil {
		w.batch.Tell(j, state.RowGone{})
		return nil
	}
	w.batch.Tell(j, state.RowRead{Attempts: row.Attempts, Forced: row.Forced})

	m := Message{
		Identity: Identity(stored.Identity), ID: stored.ID, Topic: stored.Topic, Key: stored.Key,
		Time: stored.Time, Headers: stored.Headers, Payload: stored.Payload,
	}
	unclaimed := false
	if m.Source == "" {
		// It was parked for want of an identity, which Config.Identify may give it by now.
		rec := Record{Topic: m.Topic, Key: m.Key, Headers: m.Headers, Payload: m.Payload, Time: m.Time, Origin: stored.Origin}
		if m.Key == m.BizID {
			rec.Key = ""
		}
		if identified, err := read(rec, w.in.cfg.Identify); err != nil {
			w.batch.Tell(j, state.Unusable{Reason: describe(err)})
		} else {
			m, unclaimed = identified, true
		}
	}
	j.Item = item{Message: m, stored: m.stored(), origin: stored.Origin, route: w.run.routes.ofMessage(&m), row: row, unclaimed: unclaimed}
	return nil
}

// applyRow takes a Loaded job's row out of inbox_aside, and runs its handler in
// the same transaction.
func (w *worker) applyRow(ctx context.Context, j *job) *failure {
	var taken bool
	// A row with an identity has its claim already, and nothing is ahead of it.
	c := claimed{claims: make([]inboxstore.Claim, 1), findings: make([]inboxstore.Finding, 1)}
	l, f := w.begin(ctx, j.Item.route.loanKind(), &c, func(l *lent.Loan, trip *pgx.Batch) {
		w.in.store.Take(trip, j.Item.row, &taken)
		if j.Item.unclaimed && j.Item.route != ignored {
			w.claim(&w.batch, l, trip, &c)
		}
	})
	if f != nil {
		return f
	}
	defer l.Release(ctx)
	c.findings[0].RowsAhead = 0 // the key's other rows are behind this one
	switch {
	case !taken:
		w.batch.Tell(j, state.RowGone{})
		return nil
	case j.Item.route == ignored:
		w.batch.Tell(j, state.Unwanted{})
	case !w.tellClaimed(&c):
		return nil
	}
	return w.carryOut(ctx, l, &c)
}

// updateRow records the failure of a row that stays aside.
func (w *worker) updateRow(ctx context.Context, j *job) *failure {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	updated, err := w.in.store.Update(ctx, j.Item.row, status(j))
	if err != nil {
		return w.ownFailure(err)
	}
	if updated {
		w.batch.Committed()
	} else {
		w.batch.Tell(j, state.RowGone{})
	}
	if j.Verdict.Delay < pollEvery {
		w.run.pollSoon()
	}
	return nil
}
