package inbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/lent"
)

// opened is a transaction that was begun, with its batch's claim, behind the
// commit of the batch before.
type opened struct {
	loan *lent.Loan // nil if there is none
	claimed
}

// commit commits the worker's batch. If a message is waiting that no other worker
// is free to take, it takes that too, and sends its claim behind the commit. That
// saves one of a message's three round trips. It never waits for a message.
func (w *worker) commit(ctx context.Context, l *lent.Loan) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	w.nextTakenAt = time.Now()
	if len(w.batch.Jobs) > 1 || w.turn != nil || !l.MayChain() || !w.run.dispatcher.takeIfNoneIdle(&w.next) || !w.nextIsChainable() {
		return l.Commit(ctx)
	}
	var trip pgx.Batch
	w.nextOpened = &opened{}
	w.claim(&w.next, l, &trip, &w.nextOpened.claimed)
	next, err := l.Chain(ctx, &trip)
	w.nextOpened.loan = next
	return err
}

// nextIsChainable reports whether the next batch is one message from the source, with one
// identity and a handler for pgx. Larger batches share their round trips anyway. It
// inherits this transaction's idle limit, so it must have the same timeout.
func (w *worker) nextIsChainable() bool {
	j := w.next.Jobs[0]
	return len(w.next.Jobs) == 1 && j.State == state.Queued && j.Item.route.loanKind() == lent.ForPgx && j.Item.formerly.Source == "" &&
		w.timeout(&w.next) == w.timeout(&w.batch)
}

// beginClaimed opens a transaction that has claimed the worker's batch, unless commit has done so.
func (w *worker) beginClaimed(ctx context.Context) (*lent.Loan, *claimed, *failure) {
	if o := w.opened; o != nil && o.loan != nil {
		w.opened = nil
		ctx, cancel := context.WithTimeout(ctx, statementTimeout)
		defer cancel()
		err := o.loan.Await(ctx)
		if f := w.finishBegin(ctx, o.loan, &o.claimed, err); f == nil {
			return o.loan, &o.claimed, nil
		} else if !errors.Is(err, lent.ErrSettingsLeft) {
			return nil, nil, f
		}
	}
	c := new(claimed)
	l, f := w.begin(ctx, w.batch.Jobs[0].Item.route.loanKind(), c, func(l *lent.Loan, trip *pgx.Batch) { w.claim(&w.batch, l, trip, c) })
	return l, c, f
}

// advance makes the batch that commit took the worker's own, or else waits for
// one. It returns false once the dispatcher has stopped.
func (w *worker) advance() bool {
	if len(w.next.Jobs) == 0 {
		return w.run.dispatcher.take(&w.batch)
	}
	w.batch, w.next = w.next, batch{Jobs: w.batch.Jobs[:0]}
	w.opened, w.nextOpened = w.nextOpened, nil
	return true
}

// nextIsStale reports whether the batch that commit took may no longer be one that
// the dispatcher would hand out. A rebalance or, during a slow commit, a pause has missed it.
func (w *worker) nextIsStale() bool {
	return slices.ContainsFunc(w.next.Jobs, (*job).Revoked) || time.Since(w.nextTakenAt) > pollEvery/2
}

// giveUpNext returns the batch that commit took, as it was.
func (w *worker) giveUpNext(ctx context.Context) {
	if len(w.next.Jobs) > 0 {
		w.nextOpened.rollBack(ctx)
		w.run.dispatcher.giveBack(&w.next)
		w.next.Jobs, w.nextOpened = w.next.Jobs[:0], nil
	}
}

func (o *opened) rollBack(ctx context.Context) {
	if o != nil && o.loan != nil {
		o.loan.Release(ctx)
	}
}
