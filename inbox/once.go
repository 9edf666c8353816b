package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/lent"
)

// Once runs fn unless id has been applied before, and reports whether it ran.
// It gives webhooks, jobs and hand-written consumers the inbox's guarantee, and
// needs no Run. The claim and fn's writes commit when the caller commits tx;
// until then, another Once with the same identity waits. Events that fn enqueues
// get id's tenant.
//
// If fn fails or panics, its writes and the claim are undone, even if the
// caller goes on to commit. fn's error is returned as it is. Where they cannot be
// undone alone, as when fn leaves rows open, all of tx is rolled back.
//
// Each call takes a savepoint, and a transaction with more than 64 slows down
// every query of the server. For more than a few identities use [Inbox.OnceMany].
func (in *Inbox) Once(ctx context.Context, tx pgx.Tx, id Identity, fn func(context.Context, pgx.Tx) error) (applied bool, err error) {
	if tx == nil || fn == nil {
		return false, errNilOnce
	}
	fresh, err := in.OnceMany(ctx, tx, []Identity{id}, func(ctx context.Context, tx pgx.Tx, _ []int) error { return fn(ctx, tx) })
	return len(fresh) > 0, err
}

// OnceMany is Once for any number of identities, with one savepoint and one claim
// for all. fn gets the indexes of those in ids that are new, in order, and is not
// called if there are none. Of equal identities only the first can be new. If fn
// fails, all the claims are undone. Otherwise those indexes are returned.
func (in *Inbox) OnceMany(ctx context.Context, tx pgx.Tx, ids []Identity, fn func(ctx context.Context, tx pgx.Tx, fresh []int) error) (applied []int, err error) {
	if tx == nil || fn == nil {
		return nil, errNilOnce
	}
	return in.once(ctx, ids, callerTx{
		exec: func(ctx context.Context, statement string, args ...any) (int64, error) {
			tag, err := tx.Exec(ctx, statement, args...)
			return tag.RowsAffected(), err
		},
		query: func(ctx context.Context, statement string, args ...any) (value string, err error) {
			err = tx.QueryRow(ctx, statement, args...).Scan(&value)
			return value, err
		},
		abort: func(ctx context.Context) { _ = tx.Conn().Close(ctx) },
	}, func(fresh []int) error {
		terms := lent.On(tx.Conn())
		defer terms.Recall()
		if err := fn(withTenantOf(ctx, ids), terms.Lend(tx), fresh); err != nil {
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
	fresh, err := in.OnceManySQL(ctx, tx, []Identity{id}, func(ctx context.Context, tx *sql.Tx, _ []int) error { return fn(ctx, tx) })
	return len(fresh) > 0, err
}

// OnceManySQL is OnceMany for database/sql. fn gets tx itself, and must not end it.
func (in *Inbox) OnceManySQL(ctx context.Context, tx *sql.Tx, ids []Identity, fn func(ctx context.Context, tx *sql.Tx, fresh []int) error) (applied []int, err error) {
	if tx == nil || fn == nil {
		return nil, errNilOnce
	}
	return in.once(ctx, ids, callerTx{
		exec: func(ctx context.Context, statement string, args ...any) (int64, error) {
			result, err := tx.ExecContext(ctx, statement, args...)
			if err != nil {
				return 0, err
			}
			return result.RowsAffected()
		},
		query: func(ctx context.Context, statement string, args ...any) (value string, err error) {
			err = tx.QueryRowContext(ctx, statement, args...).Scan(&value)
			return value, err
		},
		abort: func(context.Context) { _ = tx.Rollback() },
	}, func(fresh []int) error { return fn(withTenantOf(ctx, ids), tx, fresh) })
}

var errNilOnce = errors.New("inbox: the transaction or the function is nil: pass both")

// callerTx is what once needs of a transaction, whichever driver it is from.
type callerTx struct {
	exec  inboxstore.Exec
	query inboxstore.QueryText
	abort func(context.Context)
}

func (in *Inbox) once(ctx context.Context, ids []Identity, tx callerTx, fn func(fresh []int) error) (fresh []int, err error) {
	stored, err := storedIdentities(ids)
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	if _, err := tx.exec(ctx, "savepoint pgonce_once"); err != nil {
		return nil, fmt.Errorf("inbox: claim: %w", err)
	}
	released := false
	defer func() {
		if !released {
			if undoErr := tx.undo(ctx); undoErr != nil {
				err = errors.Join(err, undoErr)
			}
		}
	}()

	if fresh, err = in.store.ClaimIn(ctx, tx.exec, tx.query, stored); err != nil {
		return nil, fmt.Errorf("inbox: claim: %w", err)
	}
	if len(fresh) > 0 {
		if err := fn(fresh); err != nil {
			return nil, err
		}
	}
	if _, err := tx.exec(ctx, "release savepoint pgonce_once"); err != nil {
		return nil, fmt.Errorf("inbox: keep the claim: %w", err)
	}
	released = true
	return fresh, nil
}

func storedIdentities(ids []Identity) ([]identity.Parts, error) {
	stored := make([]identity.Parts, len(ids))
	for i, id := range ids {
		_, source := identity.UnfoldSource(id.Source)
		for _, part := range [][2]string{{"Source", source}, {"Type", id.Type}, {"BizID", id.BizID}} {
			if part[1] != "" {
				continue
			}
			which := "Identity"
			if len(ids) > 1 {
				which = fmt.Sprintf("ids[%d]", i)
			}
			return nil, fmt.Errorf("inbox: %s.%s is empty: give a source, a type and a biz ID", which, part[0])
		}
		stored[i] = id.stored()
	}
	return stored, nil
}

// undo takes back the claims and all that followed them.
func (tx callerTx) undo(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
	defer cancel()
	switch _, err := tx.exec(ctx, "rollback to savepoint pgonce_once; release savepoint pgonce_once"); {
	case err == nil:
		return nil
	case errors.Is(err, pgx.ErrTxClosed): // The connection may be someone else's by now.
		return fmt.Errorf("inbox: undo the claim: %w", err)
	default:
		// Behind rows that fn left open the transaction is sound, and could still commit.
		tx.abort(ctx)
		return fmt.Errorf("inbox: the claim could not be undone, so the whole transaction is: %w", err)
	}
}
