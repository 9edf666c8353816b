package machine

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// Outcome says what a move did. None is an error, and only Applied writes.
type Outcome string

// The outcomes of a move.
const (
	Applied      Outcome = "applied"
	AlreadyThere Outcome = "already there"
	NotAllowed   Outcome = "not allowed"
	NoSuchRow    Outcome = "no such row"
)

// Result is the answer to a move.
type Result struct {
	Outcome Outcome
	// From is the status that the move found. It is empty for no row and for NULL.
	From string
}

var errNoTx = errors.New("machine: the transaction is nil: pass the one that the move belongs to")

// Move sets the status of the row with this ID, if a declared transition leads
// there from its present one. Whatever the outcome, the row stays locked until
// tx ends, so events enqueued after the move are in order. Taking that lock is a
// write, so the commit waits until a synchronous standby has the status it found.
//
// A target that no transition leads to is an error, and leaves tx usable.
func (m *Machine) Move(ctx context.Context, tx pgx.Tx, id any, to string) (Result, error) {
	if tx == nil {
		return Result{}, errNoTx
	}
	return m.move(id, to, func(query string, args []any) pgx.Row { return tx.QueryRow(ctx, query, args...) })
}

// MoveSQL is Move for database/sql.
func (m *Machine) MoveSQL(ctx context.Context, tx *sql.Tx, id any, to string) (Result, error) {
	if tx == nil {
		return Result{}, errNoTx
	}
	return m.move(id, to, func(query string, args []any) pgx.Row { return tx.QueryRowContext(ctx, query, args...) })
}

func (m *Machine) move(id any, to string, queryRow func(string, []any) pgx.Row) (Result, error) {
	s, ok := m.moves[to]
	if !ok {
		return Result{}, fmt.Errorf("machine: no transition of %q leads to %.80q: declare one, or use one of %q",
			m.table, to, slices.Sorted(maps.Keys(m.moves)))
	}
	var from string
	var found, moved bool
	err := queryRow(s.sql, append([]any{id}, s.args...)).Scan(&from, &found, &moved)
	switch {
	case err != nil:
		return Result{}, fmt.Errorf("machine: move a row of %q to %q: %w%s", m.table, to, err, m.advice(err))
	case moved:
		return Result{Applied, from}, nil
	case !found:
		return Result{Outcome: NoSuchRow}, nil
	case from == to:
		return Result{AlreadyThere, from}, nil
	case slices.Contains(s.from, from):
		return Result{}, fmt.Errorf("machine: move a row of %q to %q: the update was skipped: look for a trigger that returns NULL", m.table, to)
	}
	return Result{NotAllowed, from}, nil
}

// advice names the setting that a server's error points at, if any.
func (m *Machine) advice(err error) string {
	switch code := session.Code(err); {
	case code == pgerrcode.CardinalityViolation:
		return ": Config.IDColumn must be unique"
	case code == pgerrcode.UndefinedColumn:
		return ": check Config.IDColumn and Config.StatusColumn, letter case included"
	case code == pgerrcode.UndefinedFunction && m.history:
		return ": check the ID's type, and run `relay migrate` for the history's function"
	case code != pgerrcode.UndefinedTable:
		return ""
	case m.history:
		return ": check Config.Table and Config.TableSchema, and run `relay migrate` for the history's table"
	}
	return ": check Config.Table and Config.TableSchema, letter case included"
}
