package session

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrNotDurable says that a transaction has committed on the primary, but that a
// failover could still lose it.
var ErrNotDurable = errors.New("the commit's wait for the synchronous standby was cancelled, so a failover could lose it: bring the standby back")

// CommitSQL ends a transaction.
const CommitSQL = showWarnings + `; commit`

// PostgreSQL reports a cancelled wait for the standby only by a warning, which
// client_min_messages must therefore not hide.
const showWarnings = `SET LOCAL client_min_messages = warning`

// cleanupTimeout bounds a rollback or a cancellation, which outlive their context.
const cleanupTimeout = 2 * time.Second

// Commit commits the transaction that is open on conn, and returns nil only if
// it is durable. A pgx.Tx does not learn of this, so must not be used afterwards.
func Commit(ctx context.Context, conn *pgx.Conn) error {
	_, err := Send(ctx, conn, CommitSQL)
	return err
}

// Send runs statements without arguments, one of them CommitSQL, in one round
// trip. It returns the first value of each row that they yield.
func Send(ctx context.Context, conn *pgx.Conn, statements string) (values []string, err error) {
	if err := usable(conn); err != nil {
		return nil, err
	}
	conn.PgConn().Frontend().SendQuery(&pgproto3.Query{String: statements})
	return awaitCommit(ctx, conn, statements)
}

func usable(conn *pgx.Conn) error {
	if wire := conn.PgConn(); wire.IsClosed() || wire.IsBusy() {
		return errors.New("the connection is closed or has a query unfinished")
	}
	return nil
}

// awaitCommit reads the answer to statements, which are first in the connection's buffer.
func awaitCommit(ctx context.Context, conn *pgx.Conn, statements string) (values []string, failure error) {
	if tracer := configOf(conn).Tracer; tracer != nil && strings.Contains(statements, CommitSQL) {
		// The pool's owner sees a commit as pgx itself would show it.
		ctx = tracer.TraceQueryStart(ctx, conn, pgx.TraceQueryStartData{SQL: "commit"})
		defer func() {
			tracer.TraceQueryEnd(ctx, conn, pgx.TraceQueryEndData{CommandTag: pgconn.NewCommandTag("COMMIT"), Err: failure})
		}()
	}
	err := exchange(ctx, conn.PgConn(), func(message pgproto3.BackendMessage) {
		switch m := message.(type) {
		case *pgproto3.DataRow:
			values = append(values, string(m.Values[0]))
		case *pgproto3.CommandComplete:
			// That is how PostgreSQL answers the COMMIT of a transaction that has failed.
			if string(m.CommandTag) == "ROLLBACK" {
				failure = pgx.ErrTxCommitRollback
			}
		case *pgproto3.NoticeResponse:
			// The warning has no code of its own, and its text may be translated.
			if m.Routine == "SyncRepWaitForLSN" {
				failure = ErrNotDurable
			}
		case *pgproto3.ErrorResponse:
			failure = pgconn.ErrorResponseToPgError(m)
		}
	})
	if err != nil {
		return nil, err
	}
	return values, failure
}

// configOf keeps its answer with the connection, because Config makes a deep copy.
func configOf(conn *pgx.Conn) *pgx.ConnConfig {
	const key = "pgonce.config"
	kept := conn.PgConn().CustomData()
	if kept[key] == nil {
		kept[key] = conn.Config()
	}
	return kept[key].(*pgx.ConnConfig)
}

// Transact runs fn in a transaction at READ COMMITTED that begins with [Pin] and
// ends with [Commit]. If ctx has a deadline, a client that freezes holds its locks
// only a little longer than that.
func Transact(ctx context.Context, pool *pgxpool.Pool, fn func(pgx.Tx) error) (err error) {
	defer func() { LeaveIfReadOnly(pool, err) }()
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	defer Rollback(ctx, conn.Conn())

	var begin pgx.Batch
	begin.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	begin.Queue(Pin)
	if deadline, ok := ctx.Deadline(); ok {
		begin.Queue(`SELECT `+LimitIdle, min(time.Until(deadline)+cleanupTimeout, 24*time.Hour).Milliseconds())
	}
	results := conn.Conn().SendBatch(ctx, &begin)
	tx := results.Tx()
	if err := results.Close(); err != nil {
		return err
	}
	if err := fn(tx); err != nil {
		return err
	}
	return Commit(ctx, conn.Conn())
}

// Rollback ends the transaction that is open on conn, if there is one, even
// after ctx is done. Where that fails the pool closes the connection, to the
// same effect.
func Rollback(ctx context.Context, conn *pgx.Conn) {
	if wire := conn.PgConn(); wire.IsClosed() || wire.IsBusy() || wire.TxStatus() == 'I' {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	_, _ = conn.Exec(ctx, "rollback")
}
