package inbox

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
)

// Middleware runs around each call of a handler, inside its transaction, and so
// never for a duplicate. messages has one message, or a batch handler's batch,
// which is of one tenant; do not change them. tx is the handler's transaction,
// also where the handler sees that through database/sql. Of an effect, only the
// commit function is wrapped.
//
// next decodes the payloads and runs the handler. Call it once, with ctx or a
// context made from it, or else return an error. Middleware may replace the
// handler's error, as with [Permanent], but cannot skip a message or turn a
// failure into success: either is a failed attempt.
type Middleware func(ctx context.Context, tx pgx.Tx, messages []Message, next func(context.Context) error) error

// Use adds middleware for every handler, whether that is registered earlier or
// later. The first one added is the outermost. Call it before Run, which reports
// any mistake.
func (in *Inbox) Use(middleware ...Middleware) {
	in.setUp("middleware was added", func() error {
		if slices.ContainsFunc(middleware, func(m Middleware) bool { return m == nil }) {
			return errors.New("a middleware is nil: pass a function to Use")
		}
		in.middleware = append(in.middleware, middleware...)
		return nil
	})
}

var (
	errHandlerSkipped = errors.New("a middleware returned nil, but the handler did not run to its end: return what next returns, or an error")
	errHandlerTwice   = errors.New("a middleware called next twice, which would apply the message twice: return the error, and the inbox retries")
)

// call runs a route's handler. own is the index of the message that a handler of one message gets.
func (r *route) call(ctx context.Context, l *lent.Loan, messages []Message, own int) outcome {
	if r.many == nil {
		return outcome{own, r.one(ctx, l, &messages[0])}
	}
	suspect, err := r.many(ctx, l, messages)
	return outcome{suspect, err}
}

// callThrough is call, inside a chain of middleware.
func (r *route) callThrough(ctx context.Context, chain []Middleware, l *lent.Loan, messages []Message, own int) outcome {
	if len(chain) == 0 || r == unhandled {
		return r.call(ctx, l, messages, own)
	}
	// Atomic, because a middleware may call next on a goroutine that it does not wait for.
	var calls atomic.Int32
	var inner atomic.Pointer[outcome]
	err := chain[0](ctx, l.Tx, messages, func(ctx context.Context) error {
		if calls.Add(1) > 1 {
			return errHandlerTwice
		}
		// database/sql goes around the queue, and would overtake what middleware has queued.
		if r.viaSQL {
			if err := l.Flush(ctx); err != nil {
				return err
			}
		}
		out := r.callThrough(ctx, chain[1:], l, messages, own)
		inner.Store(&out)
		return out.err
	})
	out := outcome{own, errHandlerSkipped}
	if returned := inner.Load(); returned != nil {
		out = *returned
	}
	if calls.Load() > 1 {
		out.err = errHandlerTwice
	} else if err != nil {
		out.err = err
	}
	return out
}
