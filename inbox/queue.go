package inbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
)

// Queue is tx.Exec for a statement whose result the handler does not need. It
// returns at once, and the statement runs before any later one of tx and before
// the commit. Queued statements share one round trip, and with
// Config.SharedTransaction so do those of many messages.
//
// If the statement fails, so does the attempt of the message that queued it, even
// in a savepoint. Byte slices among args are copied. Leave other slices, maps and
// pointers' values unchanged afterwards. As in a pgx.Batch, sql is one statement,
// and cannot use a table that another queued statement is yet to create.
//
// Where tx is not one that Handle or HandleBatch has lent, the statement runs at once.
func Queue(ctx context.Context, tx pgx.Tx, sql string, args ...any) error {
	return lent.Queue(ctx, tx, sql, args...)
}
