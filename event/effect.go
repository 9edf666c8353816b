package event

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
)

// HandleEffect registers a call to another system for the event, as [inbox.HandleEffect]
// does: call runs with no transaction open, and may run more than once. commit gets
// its result, and takes effect once. commit may be nil.
//
// It is a function because a method cannot have a type parameter for the result.
func HandleEffect[T, R any](in *inbox.Inbox, kind Kind[T],
	call func(context.Context, inbox.Message, T) (R, error),
	commit func(context.Context, pgx.Tx, inbox.Message, T, R) error,
) {
	if !kind.canRegister(in, call != nil) {
		return
	}
	type called struct {
		value  T
		result R
	}
	inbox.HandleEffect(in, kind.typ, inbox.Raw,
		func(ctx context.Context, m inbox.Message, payload []byte) (c called, err error) {
			if c.value, err = kind.decode(&m, payload); err == nil {
				c.result, err = call(ctx, m, c.value)
			}
			return c, err
		},
		func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte, c called) error {
			if commit == nil {
				return nil
			}
			return commit(ctx, tx, m, c.value, c.result)
		})
}
