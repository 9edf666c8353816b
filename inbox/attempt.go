package inbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/lent"
)

// abandonAfter is how long a handler has to return once its context is done.
const abandonAfter = 500 * time.Millisecond

// handleAndCommit runs the handlers of jobs in the loan's transaction, and commits it.
func (w *worker) handleAndCommit(ctx context.Context, l *lent.Loan, jobs []*job) (f *failure) {
	attemptCtx, cancel := context.WithTimeout(ctx, w.timeout(&w.batch))
	defer cancel()
	a := w.newAttempt(attemptCtx, l, jobs)
	defer func() { a.spans.end(f) }()

	w.waiting.stop()
	out, err := detach.Call(attemptCtx, abandonAfter, func() (outcome, error) {
		defer l.Recall()
		return a.run(), nil
	})
	w.waiting.start()
	switch {
	case errors.Is(err, detach.ErrLeftRunning):
		l.Abandon()
		w.in.report.abandoned(ctx, jobs)
		return w.timedOut(ctx, &failure{err: errors.New("it ignored its context, and was left running without its transaction")})
	case err != nil:
		return &failure{err: fmt.Errorf("the handler did not return: %w", err)}
	case out.err != nil:
		f = &failure{err: out.err}
		if out.suspect != nobody {
			f.suspect = jobs[out.suspect]
		}
		if attemptCtx.Err() != nil {
			return w.timedOut(ctx, f)
		}
		if f.cause = causeOf(out.err, l); isStaleStatement(out.err) {
			l.Spoil() // pgx prepares a statement again only if it cached that itself
		}
		return f
	}

	if len(a.routes) > 1 {
		if f := w.checkSettings(ctx, l); f != nil {
			return f
		}
		if l.SettingsChanged() {
			w.stopSharing(ctx, true)
			return nil
		}
	}
	if err := w.commit(ctx, l); err != nil {
		f = &failure{err: fmt.Errorf("commit: %w", err), cause: causeOf(err, l)}
		if l.Closed() && f.cause != state.Outage {
			f.cause = state.Disconnect // whether it committed, the next claim will tell
		}
		return f
	}
	if l.SettingsChanged() && w.in.cfg.SharedTransaction > 1 && jobs[0].Item.route.many == nil && w.turn == nil {
		w.stopSharing(ctx, false)
	}
	w.batch.Committed()
	return nil
}

func (w *worker) checkSettings(ctx context.Context, l *lent.Loan) *failure {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return w.ownFailure(l.CheckSettings(ctx))
}

// stopSharing keeps one handler's settings, such as a tenant's search_path, from the next.
func (w *worker) stopSharing(ctx context.Context, rolledBack bool) {
	w.batch.ChangedSettings(rolledBack)
	w.run.warnOfSettings.Do(func() {
		w.in.report.log.WarnContext(ctx, "a handler changes its role or a setting, which would reach the next handler, so messages no longer share transactions (Config.SharedTransaction)")
	})
}

// timedOut tells a slow handler from a database that has gone silent.
func (w *worker) timedOut(ctx context.Context, f *failure) *failure {
	f.err = w.timeoutError(f.err)
	ctx, cancel := context.WithTimeout(ctx, statementTimeout/2)
	defer cancel()
	if pool := w.in.pool; pool.Stat().MaxConns() > 1 && pool.Ping(ctx) != nil {
		f.cause = state.Disconnect
	}
	return f
}

// timeoutError keeps its cause as text: Permanent around a cancelled query is still a timeout.
func (w *worker) timeoutError(cause error) error {
	timeout, setting := w.in.cfg.timeoutOf(w.batch.Jobs[0].Item.route.policy)
	return fmt.Errorf("%w %s (%s): %s", errTimeout, setting, timeout, describe(cause))
}

// attempt is the handlers' part of a transaction. It holds copies of all that
// it needs, since it may be left running after its worker has moved on.
type attempt struct {
	ctx        context.Context
	loan       *lent.Loan
	report     *reporter
	consumer   string
	middleware []Middleware
	messages   []Message
	routes     []*route // one for each message, or one batch handler for all
	spans      spans
}

// outcome is the first failure of an attempt, with the index of the message at fault.
type outcome struct {
	suspect int
	err     error
}

func (w *worker) newAttempt(ctx context.Context, l *lent.Loan, jobs []*job) *attempt {
	a := &attempt{ctx: ctx, loan: l, report: w.in.report, consumer: w.in.cfg.Consumer, middleware: w.run.middleware, messages: make([]Message, len(jobs))}
	for i, j := range jobs {
		a.messages[i] = handedOver(j)
	}
	if first := jobs[0].Item.route; first.many != nil {
		a.routes, a.spans = []*route{first}, spans{a.report.startSpan(ctx, a.messages)}
		return a
	}
	a.routes, a.spans = make([]*route, len(jobs)), make(spans, len(jobs))
	for i, j := range jobs {
		a.routes[i], a.spans[i] = j.Item.route, a.report.startSpan(ctx, a.messages[i:i+1])
	}
	return a
}

// run stops early if a handler changes a setting, which the caller must then check for.
func (a *attempt) run() outcome {
	for i := 0; i < len(a.routes) && !a.loan.SettingsChanged(); i++ {
		if err := a.ctx.Err(); err != nil {
			return outcome{nobody, err}
		}
		if out := a.runOne(i); out.err != nil {
			return a.blame(out)
		}
	}
	// Queued statements are the handlers' work, so they count towards their time.
	_ = a.loan.Flush(a.ctx)
	return a.blame(outcome{nobody, a.loan.Verdict()})
}

// blame puts the failure of a queued statement before out. The handler that met
// that error may not be the one that queued the statement.
func (a *attempt) blame(out outcome) outcome {
	if owner, err := a.loan.QueueFailure(); err != nil {
		return outcome{owner, err}
	}
	return out
}

func (a *attempt) runOne(i int) (out outcome) {
	r, ctx, messages := a.routes[i], a.spans[i], a.messages[i:i+1]
	out.suspect = i
	if r.many != nil {
		out.suspect, messages = nobody, a.messages
		ctx = batchContext(ctx, a.consumer, messages[0].Tenant)
	} else {
		ctx = handlerContext(ctx, a.consumer, &messages[0])
	}
	a.loan.StartQueueing(a.ctx, out.suspect)
	defer a.report.announce(ctx, messages)()
	defer func() {
		if cause := recover(); cause != nil {
			out.err = detach.Panicked(cause)
		}
	}()
	if out = r.callThrough(ctx, a.middleware, a.loan, messages, out.suspect); out.err == nil {
		out.err = a.loan.Verdict()
	}
	return out
}
