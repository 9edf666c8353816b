package lent

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Why a handler that reported success has failed all the same.
var (
	ErrAborted    = errors.New("the handler returned nil after a statement failed: return that error, or use a savepoint (tx.Begin)")
	errConnClosed = errors.New("the connection closed during the handler")

	errEnded    = errors.New("the handler tried to end its transaction, which is only lent: leave Commit and Rollback to pgonce")
	errRowsOpen = errors.New("the handler left a query unfinished: close its rows or batch results")
)

type lentTx struct {
	pgx.Tx
	terms *Terms
	// savepoint is set on what Begin returns, which the handler may end.
	savepoint bool
}

// Terms is what all views of one lent transaction share.
type Terms struct {
	conn   *pgconn.PgConn
	over   atomic.Bool // the connection may be someone else's by now
	broken atomic.Bool // the handler tried to end the transaction

	// changed is set once a statement was seen to change a setting, and
	// changedForGood if that change would outlast the transaction.
	changed, changedForGood atomic.Bool
	// largeObjects is set if the handler has a handle that goes around these terms.
	largeObjects atomic.Bool
}

// On returns the terms for one transaction on conn.
func On(conn *pgx.Conn) *Terms { return &Terms{conn: conn.PgConn()} }

// Lend returns the handler's view of tx.
func (t *Terms) Lend(tx pgx.Tx) pgx.Tx { return &lentTx{Tx: tx, terms: t} }

// Recall ends the handler's use of the transaction.
func (t *Terms) Recall() { t.over.Store(true) }

// refuse records an attempt to end the transaction, and returns its error.
func (t *Terms) refuse() error {
	t.broken.Store(true)
	return errEnded
}

var endsTransaction = regexp.MustCompile(`(?i)^(commit|end|abort|rollback)(\s+(work|transaction))?(\s+and(\s+no)?\s+chain)?\s*(;|$)`)

// allow vets a statement. It catches the mistake of sending COMMIT as text, and
// is no parser: what slips through is noticed once the handler returns.
func (t *Terms) allow(sql string) error {
	if t.over.Load() {
		return pgx.ErrTxClosed
	}
	// Outside a transaction the statement would commit by itself, with no claim.
	if t.conn.TxStatus() == 'I' {
		return t.refuse()
	}
	sql = strings.TrimSpace(sql)
	if sql != "" && strings.IndexByte("cCeEaArR", sql[0]) >= 0 && endsTransaction.MatchString(sql) {
		return t.refuse()
	}
	if changes, forGood := changesSettings(sql); changes {
		t.changed.Store(true)
		if forGood {
			t.changedForGood.Store(true)
		}
	}
	return nil
}

// Verdict says why a handler that returned nil has failed all the same.
func (t *Terms) Verdict() error {
	conn := t.conn
	switch {
	case t.broken.Load():
		return errEnded
	case conn.IsClosed():
		return errConnClosed
	case conn.IsBusy():
		return errRowsOpen
	case conn.TxStatus() == 'E':
		return ErrAborted
	case conn.TxStatus() != 'T':
		return errEnded
	}
	return nil
}

func (tx *lentTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if err := tx.terms.allow(""); err != nil {
		return nil, err
	}
	nested, err := tx.Tx.Begin(ctx)
	if err != nil {
		return nil, err
	}
	return &lentTx{Tx: nested, terms: tx.terms, savepoint: true}, nil
}

func (tx *lentTx) Commit(ctx context.Context) error   { return tx.end(ctx, tx.Tx.Commit) }
func (tx *lentTx) Rollback(ctx context.Context) error { return tx.end(ctx, tx.Tx.Rollback) }

func (tx *lentTx) end(ctx context.Context, end func(context.Context) error) error {
	if err := tx.terms.allow(""); err != nil {
		return err
	}
	if !tx.savepoint {
		return tx.terms.refuse()
	}
	return end(ctx)
}

func (tx *lentTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if err := tx.terms.allow(sql); err != nil {
		return pgconn.CommandTag{}, err
	}
	return tx.Tx.Exec(ctx, sql, args...)
}

func (tx *lentTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if err := tx.terms.allow(sql); err != nil {
		return refusedRows{err: err}, err
	}
	return tx.Tx.Query(ctx, sql, args...)
}

func (tx *lentTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if err := tx.terms.allow(sql); err != nil {
		return refusedRows{err: err}
	}
	return tx.Tx.QueryRow(ctx, sql, args...)
}

func (tx *lentTx) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	for _, query := range batch.QueuedQueries {
		if err := tx.terms.allow(query.SQL); err != nil {
			return pgx.FailedBatchResults(batch, err)
		}
	}
	if err := tx.terms.allow(""); err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return tx.Tx.SendBatch(ctx, batch)
}

func (tx *lentTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	if err := tx.terms.allow(""); err != nil {
		return 0, err
	}
	return tx.Tx.CopyFrom(ctx, table, columns, rows)
}

func (tx *lentTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := tx.terms.allow(sql); err != nil {
		return nil, err
	}
	return tx.Tx.Prepare(ctx, name, sql)
}

func (tx *lentTx) LargeObjects() pgx.LargeObjects {
	tx.terms.largeObjects.Store(true)
	return tx.Tx.LargeObjects()
}

type refusedRows struct {
	pgx.Rows // nil; stands in for methods that mean nothing without a row
	err      error
}

func (refusedRows) Close()                                       {}
func (refusedRows) Next() bool                                   { return false }
func (refusedRows) CommandTag() pgconn.CommandTag                { return pgconn.CommandTag{} }
func (refusedRows) FieldDescriptions() []pgconn.FieldDescription { return nil }
func (r refusedRows) Err() error                                 { return r.err }
func (r refusedRows) Scan(...any) error                          { return r.err }
