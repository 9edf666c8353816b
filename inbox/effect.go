package inbox

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/lent"
)

// HandleEffect registers a handler that calls another system. call runs with no
// transaction open and no connection held. commit then gets its result, and what
// commit writes and enqueues through tx takes effect once. commit may be nil.
//
// call may run more than once for a message: after it or commit has failed, and after
// a crash or a failover. So give the other system m.IdempotencyKey. The next message
// of a key is called only when this one's result has committed, on whichever instance.
//
// Errors, [Permanent] and [RetryAfter] mean what they do for [Handle]. Without a
// [Policy], an instance has up to 768 calls of a type in flight.
func HandleEffect[T, R any](in *Inbox, typ string, decode func([]byte) (T, error),
	call func(context.Context, Message, T) (R, error),
	commit func(context.Context, pgx.Tx, Message, T, R) error,
) {
	in.register(typ, decode != nil && call != nil, &route{
		takesNil: payload.IsPointer[T](),
		effect: func(ctx context.Context, m *Message) (commitResult, error) {
			value, err := decodeMessage(decode, m)
			if err != nil {
				return nil, err
			}
			result, err := call(ctx, *m, value)
			return func(ctx context.Context, tx pgx.Tx, m Message) error {
				if commit == nil {
					return nil
				}
				return commit(ctx, tx, m, value, result)
			}, err
		},
		one: func(ctx context.Context, l *lent.Loan, m *Message) error { return m.called(ctx, l.Tx, *m) },
	})
}

// commitResult is an effect's commit function, with the result of one call bound to it.
type commitResult func(context.Context, pgx.Tx, Message) error

// needsCall reports whether the job is an effect whose call has yet to succeed.
func (it *item) needsCall() bool { return it.route.effect != nil && it.called == nil }

// callEffect makes the call of a leased job. If that succeeds the job stays Loaded, and
// keeps its result through any number of conflicts and outages until it commits.
func (w *worker) callEffect(ctx context.Context, j *job) *failure {
	// A call must end before its lease does. If PostgreSQL was slow to give that, the row lines up again.
	if time.Since(w.turn.askedAt) > leaseMargin-2*abandonAfter {
		w.batch.Tell(j, state.NotYet{Gate: w.turn.ask.Gate})
		return nil
	}
	callCtx, cancel := context.WithTimeout(ctx, w.timeout(&w.batch))
	defer cancel()
	m, call, report := handedOver(j), j.Item.route.effect, w.in.report
	spanCtx := report.startSpan(callCtx, []Message{m})
	returned := make(chan struct{})
	called, err := detach.Call(callCtx, abandonAfter, func() (commitResult, error) {
		defer close(returned)
		defer report.announce(spanCtx, []Message{m})()
		ctx := handlerContext(spanCtx, w.in.cfg.Consumer, &m)
		handling.From(ctx).BeforeCommit = true
		return call(ctx, &m)
	})
	var f *failure
	switch {
	case err == nil:
		j.Item.called = called
	case errors.Is(err, detach.ErrLeftRunning):
		w.turn.keeper.leaveRunning(w.turn, returned)
		report.log.ErrorContext(ctx, "an effect's call ignores its context, and is left running; it may arrive late", naming(&j.Item.Message)...)
		f = &failure{err: w.timeoutError(errors.New("it ignored its context, and was left running"))}
	case callCtx.Err() != nil:
		f = &failure{err: w.timeoutError(err)}
	default:
		f = &failure{err: err}
	}
	spans{spanCtx}.end(f)
	return f
}
