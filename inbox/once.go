package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lent"
)

// Once runs fn unless id has been applied before, and reports whether it ran.
// It gives webhooks, jobs and hand-written consumers the inbox's guarantee, and
// needs no Run. The claim and fn's writes commit when the caller commits tx;
// until then, another Once with the same identity waits.
//
// If fn fails or panics, its writes and the claim are undone, even if the
// caller goes on to commit. fn's error is returned as it is. Where they cannot be
// undone alone, as when fn leaves rows open, all of tx is rolled back.
func (in *Inbox) Once(ctx context.Context, tx pgx.Tx, id Identity, fn func(context.Context, pgx.Tx) error) (applied bool, err error) {
	if tx == nil || fn == nil {
		return false, errNilOnce
	}
	exec := func(ctx context.Context, statement string, args ...any) (int64, error) {
		tag, err := tx.Exec(ctx, statement, args...)
		return tag.RowsAffected(), err
	}
	abort := func(ctx context.Context) { _ = tx.Conn().Close(ctx) }
	return in.once(ctx, id, exec, abort, func() error {
		terms := lent.On(tx.Conn())
		defer terms.Recall()
		if err := fn(ctx, terms.Lend(tx)); err != nil {
			return err
		}
		return terms.Verdict()
	})
}

// OnceSQL is Once for database/sql. fn gets tx itself, and must not end it.
func (in *Inbox) OnceSQL(ctx context.Context, tx *sql.Tx, id Identity, fn func(context.Context, *sql.Tx) error) (applied bool, err error) {
	if tx == nil || fn == nil {
		return false, errNilOnce
	}
	exec := func(ctx context.Context, statement string, args ...any) (int64, error) {
		result, err := tx.ExecContext(ctx, statement, args...)
		if err != nil {
			return 0, err
		}
		return result.RowsAffected()
	}
	return in.once(ctx, id, exec, func(context.Context) { _ = tx.Rollback() }, func() error { return fn(ctx, tx) })
}

var errNilOnce = errors.New("inbox: the transaction or the function is nil: pass both")

func (in *Inbox) once(ctx context.Context, id Identity, exec inboxstore.Exec, abort func(context.Context), fn func() error) (ran bool, err error) {
	for _, part := range [][2]string{{"Source", id.Source}, {"Type", id.Type}, {"BizID", id.BizID}} {
		if part[1] == "" {
			return false, fmt.Errorf("inbox: Identity.%s is empty: give a source, a type and a biz ID", part[0])
		}
	}
	if _, err := exec(ctx, "savepoint pgonce_once"); err != nil {
		return false, fmt.Errorf("inbox: claim: %w", err)
	}
	released := false
	defer func() {
		if released {
			return
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
		defer cancel()
		_, undoErr := exec(ctx, "rollback to savepoint pgonce_once; release savepoint pgonce_once")
		if errors.Is(undoErr, pgx.ErrTxClosed) { // The connection may be someone else's by now.
			err = errors.Join(err, fmt.Errorf("inbox: undo the claim: %w", undoErr))
		} else if undoErr != nil {
			// Behind rows that fn left open the transaction is sound, and could still commit.
			abort(ctx)
			err = errors.Join(err, fmt.Errorf("inbox: the claim could not be undone, so the whole transaction is: %w", undoErr))
		}
	}()

	claimed, err := in.store.ClaimIn(ctx, exec, id.stored())
	if err != nil {
		return false, fmt.Errorf("inbox: claim: %w", err)
	}
	if claimed {
		if err := fn(); err != nil {
			return false, err
		}
	}
	if _, err := exec(ctx, "release savepoint pgonce_once"); err != nil {
		return false, fmt.Errorf("inbox: keep the claim: %w", err)
	}
	released = true
	return claimed, nil
}
