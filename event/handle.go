package event

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
)

// An inbox's decoder sees no headers, and so no version. That is why these
// register for the bytes, and decode them just before they call the handler.

// Handle registers fn for the event, as [inbox.Handle] does. The inbox's Run refuses
// a source that does not read the event's topic, since fn would then never run. fn
// gets every message of the type, whichever of the source's topics it came on.
func (k Kind[T]) Handle(in *inbox.Inbox, fn func(context.Context, pgx.Tx, inbox.Message, T) error) {
	if k.canRegister(in, fn != nil) {
		inbox.Handle(in, k.typ, inbox.Raw, decoding(k, fn))
	}
}

// HandleSQL is Handle for database/sql, as [inbox.HandleSQL] is.
func (k Kind[T]) HandleSQL(in *inbox.Inbox, fn func(context.Context, *sql.Tx, inbox.Message, T) error) {
	if k.canRegister(in, fn != nil) {
		inbox.HandleSQL(in, k.typ, inbox.Raw, decoding(k, fn))
	}
}

// HandleBatch is Handle for set-based SQL, as [inbox.HandleBatch] is. To enqueue
// a follow-up event, name the message that caused it with [inbox.CausedBy].
func (k Kind[T]) HandleBatch(in *inbox.Inbox, fn func(context.Context, pgx.Tx, []inbox.Message, []T) error) {
	if !k.canRegister(in, fn != nil) {
		return
	}
	inbox.HandleBatch(in, k.typ, inbox.Raw, func(ctx context.Context, tx pgx.Tx, messages []inbox.Message, payloads [][]byte) (err error) {
		values := make([]T, len(messages))
		for i := range messages {
			// The inbox halves a batch that fails, so only this message pays for the error.
			if values[i], err = k.decode(&messages[i], payloads[i]); err != nil {
				return err
			}
		}
		return fn(ctx, tx, messages, values)
	})
}

func decoding[T, Tx any](k Kind[T], fn func(context.Context, Tx, inbox.Message, T) error) func(context.Context, Tx, inbox.Message, []byte) error {
	return func(ctx context.Context, tx Tx, m inbox.Message, payload []byte) error {
		value, err := k.decode(&m, payload)
		if err != nil {
			return err
		}
		return fn(ctx, tx, m, value)
	}
}

// canRegister has the inbox's Run report what is wrong, if anything is.
func (k Kind[T]) canRegister(in *inbox.Inbox, hasHandler bool) bool {
	err := k.checkDeclaration()
	if err == nil && !hasHandler {
		err = errors.New("the handler is nil: pass one, or call Ignore")
	}
	if err != nil {
		in.ReportMistake(k.named(err))
		return false
	}
	in.RequireTopic(k.topic, fmt.Sprintf("event %.255q", k.typ))
	return true
}
