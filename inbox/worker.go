package inbox

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/pace"
)

// statementTimeout bounds each of the inbox's own waits for PostgreSQL.
const statementTimeout = 10 * time.Second

// worker runs one transaction at a time. It does the I/O that its batch's state
// calls for, and tells the batch what happened. Package state decides what follows.
type worker struct {
	run   *run
	in    *Inbox
	batch batch
	// next is a batch that was taken during the commit of this one. Either may
	// have had its transaction opened already: see chain.go.
	next               batch
	opened, nextOpened *opened
	nextTakenAt        time.Time
	// waiting times its wait for PostgreSQL, for Ready.
	waiting *stopwatch
	// turn is set for a worker that runs one leased row, and takes nothing from the dispatcher.
	turn *turn
}

// work takes batches until the dispatcher stops. Its statements and handlers run
// under drain, which outlives ctx.
func (w *worker) work(ctx, drain context.Context) {
	outage := pace.Backoff(100*time.Millisecond, 2*time.Second)
	for w.advance() {
		f := w.takeStep(drain)
		if w.run.gatekeeper != nil {
			w.run.gatekeeper.notice(w.batch.Jobs)
		}
		w.run.dispatcher.giveBack(&w.batch)
		if f != nil || ctx.Err() != nil || w.nextIsStale() {
			w.giveUpNext(drain)
		}

		if f != nil && f.cause.IsOutage() {
			pace.Sleep(ctx, outage.NextBackOff())
		} else {
			outage.Reset()
			w.run.health.workSucceeded()
		}
	}
}

// takeStep is step, with all that follows from its result but for the wait.
func (w *worker) takeStep(ctx context.Context) *failure {
	began := time.Now()
	w.waiting.start()
	f := w.step(ctx)
	w.opened.rollBack(ctx) // if the step had no use for it
	w.opened = nil
	w.waiting.stop()
	if f != nil && ctx.Err() == nil {
		w.failed(ctx, f, time.Since(began))
	}
	w.reportCaps()
	w.in.report.batch(ctx, w.batch.Jobs, began)
	w.run.parked.add(ctx, w.batch.Jobs)
	return f
}

// step takes the batch one step further, in one transaction.
func (w *worker) step(ctx context.Context) *failure {
	first := w.batch.Jobs[0]
	// A leased row was checked when its turn began. Once it has been called, its result must commit.
	if mayRun := first.State == state.Queued || first.State == state.Loaded; mayRun && w.turn == nil {
		if p := first.Item.route.policy; p != nil && w.expire(p.expiredBefore(w.run.databaseTime())) {
			return nil
		}
	}
	switch first.State {
	case state.Failing:
		return w.setAside(ctx, first)
	case state.Due:
		return w.loadRows(ctx, first)
	case state.Loaded:
		if w.turn.isCalling(first) {
			return w.callEffect(ctx, first)
		}
		return w.applyRows(ctx)
	case state.FailingAgain:
		return w.updateRow(ctx, first)
	default:
		return w.apply(ctx)
	}
}

func (w *worker) failed(ctx context.Context, f *failure, took time.Duration) {
	if f.cause.IsOutage() {
		w.run.health.workFailed(f.err)
	}
	first := w.batch.Jobs[0]
	triesBefore, event := first.Tries, f.event(chance())
	if w.turn != nil {
		w.turn.askBreaker(ctx, first, &event)
	}
	w.batch.Failed(event, f.suspect, errors.Is(f.err, errTimeout))
	if len(w.batch.Jobs) > 1 {
		w.in.report.rolledBack(ctx, len(w.batch.Jobs), f.err)
	} else if first.Tries > triesBefore && !first.Verdict.Park {
		w.in.report.retry(ctx, first, f.err, took)
	}
}

// timeout is how long a batch's handlers have. They have one policy, as in expire.
func (w *worker) timeout(b *batch) time.Duration {
	timeout, _ := w.in.cfg.timeoutOf(b.Jobs[0].Item.route.policy)
	return timeout
}

func chance() state.Chance { return state.Chance(rand.Float64()) }

// begin borrows a connection and opens a transaction with the statements that
// first adds to its round trip. If one is a claim, c gets its findings.
// The caller releases the loan.
func (w *worker) begin(ctx context.Context, kind lent.Kind, c *claimed, first func(*lent.Loan, *pgx.Batch)) (*lent.Loan, *failure) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	l, err := lent.Borrow(ctx, w.in.pool, kind)
	if err != nil {
		return nil, w.ownFailure(err)
	}
	var isolation pgx.TxIsoLevel // handlers get the session's default
	if kind == lent.ForOurselves {
		isolation = pgx.ReadCommitted
	}
	var trip pgx.Batch
	first(l, &trip)
	// The idle limit outlasts any handler that may still commit.
	if f := w.finishBegin(ctx, l, c, l.Begin(ctx, isolation, w.timeout(&w.batch)+5*time.Second, &trip)); f != nil {
		return nil, f
	}
	return l, nil
}

// finishBegin follows a transaction's first round trip, whose error is err. It
// completes the claim, or releases the loan.
func (w *worker) finishBegin(ctx context.Context, l *lent.Loan, c *claimed, err error) *failure {
	if err == nil && c.pending != nil {
		c.findings, err = c.pending.Finish(func(trip *pgx.Batch) error { return l.Send(ctx, trip) })
	}
	if err != nil {
		if isStaleStatement(err) {
			l.Spoil()
		}
		l.Release(ctx)
	}
	return w.ownFailure(err)
}

// send runs more of the inbox's own statements, if there are any.
func (w *worker) send(ctx context.Context, l *lent.Loan, trip *pgx.Batch) *failure {
	if trip.Len() == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return w.ownFailure(l.Send(ctx, trip))
}
