package lent

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// lentTx is a handler's view of a pgx transaction.
type lentTx struct {
	pgx.Tx
	terms *Terms
	// savepoint is set on what Begin returns, which the handler may end.
	savepoint bool
}

func (tx *lentTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if err := tx.terms.admit(ctx, ""); err != nil {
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
	if err := tx.terms.admit(ctx, ""); err != nil {
		return err
	}
	if !tx.savepoint {
		return tx.terms.refuse()
	}
	return end(ctx)
}

func (tx *lentTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if err := tx.terms.admit(ctx, sql); err != nil {
		return pgconn.CommandTag{}, err
	}
	return tx.Tx.Exec(ctx, sql, args...)
}

func (tx *lentTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if err := tx.terms.admit(ctx, sql); err != nil {
		return refusedRows{err: err}, err
	}
	return tx.Tx.Query(ctx, sql, args...)
}

func (tx *lentTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if err := tx.terms.admit(ctx, sql); err != nil {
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
	if err := tx.terms.admit(ctx, ""); err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return tx.Tx.SendBatch(ctx, batch)
}

func (tx *lentTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	if err := tx.terms.admit(ctx, ""); err != nil {
		return 0, err
	}
	return tx.Tx.CopyFrom(ctx, table, columns, rows)
}

func (tx *lentTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := tx.terms.admit(ctx, sql); err != nil {
		return nil, err
	}
	return tx.Tx.Prepare(ctx, name, sql)
}

func (tx *lentTx) Conn() *pgx.Conn {
	tx.terms.stopQueueing()
	return tx.Tx.Conn()
}

func (tx *lentTx) LargeObjects() pgx.LargeObjects {
	tx.terms.stopQueueing()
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
