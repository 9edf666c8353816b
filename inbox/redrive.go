package inbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lent"
)

// loadRows reads the oldest rows of a Due job's key, which take its place in the batch.
func (w *worker) loadRows(ctx context.Context, due *job) *failure {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	bookmark, most := due.RowsWanted()
	after, _ := bookmark.(*inboxstore.Row)
	rows, messages, err := w.in.store.Oldest(ctx, inboxstore.Key{Topic: due.Key().Topic, Key: due.Key().Key}, after, most)
	if err != nil {
		return w.ownFailure(err)
	}
	if len(rows) == 0 {
		w.batch.Tell(due, state.RowGone{})
		return nil
	}
	jobs := make([]*job, len(rows))
	for i := range rows {
		jobs[i] = w.jobOfRow(&rows[i], &messages[i])
	}
	w.batch.Loaded(jobs, new(rows[len(rows)-1]))
	return nil
}

func (w *worker) jobOfRow(row *inboxstore.Row, stored *inboxstore.Message) *job {
	j := &job{}
	w.batch.Tell(j, state.RowRead{Attempts: row.Attempts, Failures: row.Tries, Forced: row.Forced})
	m := messageOf(identify.Event{
		Identity: stored.Identity, ID: stored.ID, Topic: stored.Topic, Key: stored.Key,
		Time: stored.Time, Headers: stored.Headers, Payload: stored.Payload,
	})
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
	j.Tenant = m.Tenant
	followPolicy(j)
	// A row that has yet to be claimed, or whose type is ignored, gets no class and so runs alone.
	if !unclaimed && j.Item.route != ignored {
		j.Class = w.run.classes[j.Item.route]
	}
	return j
}

// applyRows takes a batch of Loaded jobs' rows out of inbox_aside, and runs their
// handlers in the same transaction.
func (w *worker) applyRows(ctx context.Context) *failure {
	first, rows := w.batch.Jobs[0], make([]*inboxstore.Row, len(w.batch.Jobs))
	for i, j := range w.batch.Jobs {
		rows[i] = j.Item.row
	}
	var taken bool
	// A row with an identity has its claim already, and nothing is ahead of it.
	c := claimed{claims: make([]inboxstore.Claim, len(rows)), findings: make([]inboxstore.Finding, len(rows))}
	l, f := w.begin(ctx, first.Item.route.loanKind(), &c, func(l *lent.Loan, trip *pgx.Batch) {
		w.in.store.Take(trip, rows, &taken)
		if first.Item.unclaimed && first.Item.route != ignored {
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
		w.batch.Tell(first, state.RowGone{})
		return nil
	case first.Item.route == ignored:
		w.batch.Tell(first, state.Unwanted{})
	case !w.tellClaimed(&c):
		return nil
	case first.IfCommitted == state.Applied && first.Item.needsCall():
		// An effect that was parked without an identity gets here before its call, since it
		// might have been a duplicate. It is not, so the call comes next, and then this again.
		w.batch.Tell(first, state.RolledBack{})
		w.turn.provenNew = true
		return nil
	}
	return w.carryOut(ctx, l, &c)
}

// updateRow records why a row stays aside: it has failed, or must wait at a gate.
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
	if delay := j.Verdict.Delay; 0 < delay && delay < pollEvery {
		w.run.pollSoon()
	}
	return nil
}
