package lent

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/jackc/pgx/v5/stdlib"
)

// lentDriver shows database/sql one connection, already in the loan's
// transaction. It is its own connector and its own driver.Tx.
type lentDriver struct {
	*stdlib.Conn
	terms *Terms
}

// lendSQL returns a real *sql.Tx on conn, and the function that takes it back.
// That function waits for any statement in flight and closes open rows.
func lendSQL(conn *stdlib.Conn, t *Terms) (*sql.Tx, func(), error) {
	db := sql.OpenDB(lentDriver{conn, t})
	// No cancellation: database/sql would answer it with a Rollback of its own.
	tx, err := db.BeginTx(context.Background(), nil)
	if err != nil {
		_ = db.Close()
		return nil, nil, err
	}
	return tx, func() {
		_ = tx.Rollback()
		_ = db.Close()
	}, nil
}

func (d lentDriver) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (d lentDriver) Driver() driver.Driver                        { return stdlib.GetDefaultDriver() }
func (d lentDriver) ResetSession(context.Context) error           { return nil }
func (d lentDriver) Close() error                                 { return nil }

func (d lentDriver) BeginTx(context.Context, driver.TxOptions) (driver.Tx, error) { return d, nil }

func (d lentDriver) Commit() error { return d.terms.refuse() }

func (d lentDriver) Rollback() error {
	if d.terms.over.Load() {
		return nil
	}
	return d.terms.refuse()
}

func (d lentDriver) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	if err := d.terms.allow(query); err != nil {
		return nil, err
	}
	return d.Conn.PrepareContext(ctx, query)
}

func (d lentDriver) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if err := d.terms.allow(query); err != nil {
		return nil, err
	}
	return d.Conn.ExecContext(ctx, query, args)
}

func (d lentDriver) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	if err := d.terms.allow(query); err != nil {
		return nil, err
	}
	return d.Conn.QueryContext(ctx, query, args)
}
