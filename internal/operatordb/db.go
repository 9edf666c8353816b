// Package operatordb is what the Operator types of inboxstore and outboxstore
// share: the way that an operator's statement runs, and the rows that both return.
package operatordb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// DB is pgonce's schema in one database.
type DB struct {
	Pool   *pgxpool.Pool
	Schema schema.Name
	// Database names it in results and errors.
	Database string

	alongIndexes bool
	operator     *string
}

// New does not connect.
func New(pool *pgxpool.Pool, name schema.Name) DB {
	return DB{Pool: pool, Schema: name, Database: pool.Config().ConnConfig.Database}
}

func (s DB) String() string { return fmt.Sprintf("database %s, schema %s", s.Database, s.Schema) }

// standbyTimeout bounds the wait of a commit for the synchronous standby.
const standbyTimeout = 15 * time.Second

var errUnconfirmed = errors.New("the commit is not confirmed, and a failover could undo what it changed: " +
	"check that the synchronous standby is up, then run this again")

// Compiling a plan would take longer than running it. A plan that is kept for any
// arguments cannot use an index for a Selector, whose fields are optional. The
// first value says whether the server takes no writes.
const prepareSQL = `
	SELECT current_setting('transaction_read_only')::boolean,
		set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true),
		CASE WHEN current_setting('lock_timeout')::interval NOT BETWEEN interval '1 millisecond' AND interval '30 seconds'
			THEN set_config('lock_timeout', '30s', true) END`

const awaitStandbySQL = `SELECT {schema}.await_standby()`

// transact runs fn in a transaction of its own. That is at READ COMMITTED, so a
// statement waits for a handler instead of failing.
//
// A connection may lead to an old primary, which would refuse a change and give
// stale answers for as long as it runs. Then fn runs on a new connection instead.
func (s DB) transact(ctx context.Context, fn func(pgx.Tx) error) error {
	run := func(firstTry bool) error {
		ctx, giveUp := context.WithCancel(ctx)
		defer giveUp()
		var overdue *time.Timer
		err := session.Transact(ctx, s.Pool, func(tx pgx.Tx) error {
			var readOnly bool
			if err := tx.QueryRow(ctx, prepareSQL).Scan(&readOnly, nil, nil, nil); err != nil {
				return err
			}
			if readOnly && firstTry && wouldNotConnect(ctx, tx.Conn()) {
				return session.ErrReadOnly
			}
			if s.alongIndexes {
				if _, err := tx.Exec(ctx, alongIndexesSQL); err != nil {
					return err
				}
			}
			if s.operator != nil {
				if _, err := tx.Exec(ctx, nameOperatorSQL, *s.operator); err != nil {
					return err
				}
			}
			if err := fn(tx); err != nil {
				return err
			}
			overdue = time.AfterFunc(standbyTimeout, giveUp)
			return nil
		})
		if overdue != nil && !overdue.Stop() && err != nil {
			return fmt.Errorf("no answer to a commit within %s: %w", standbyTimeout, errUnconfirmed)
		}
		return err
	}
	err := run(true)
	if errors.Is(err, session.ErrReadOnly) || session.Code(err) == pgerrcode.ReadOnlySQLTransaction {
		err = run(false)
	}
	return s.explain(ctx, err)
}

// wouldNotConnect reports whether the URL's target_session_attrs rule out the
// server of conn by now. Without them, a read-only server may be a replica that
// was chosen on purpose.
func wouldNotConnect(ctx context.Context, conn *pgx.Conn) bool {
	validate := conn.Config().ValidateConnect
	return validate != nil && validate(ctx, conn.PgConn()) != nil
}

// explain adds the database and the remedy to an error.
func (s DB) explain(ctx context.Context, err error) error {
	switch code := session.Code(err); {
	case err == nil:
		return nil
	case errors.Is(err, session.ErrNotDurable):
		err = errUnconfirmed
	case code == pgerrcode.LockNotAvailable:
		err = fmt.Errorf("a handler or a migration holds a lock: try again, or stop it first: %w", err)
	case code == pgerrcode.ReadOnlySQLTransaction:
		err = fmt.Errorf("the server is read-only: connect to the primary, or list every host in the URL and add target_session_attrs=read-write: %w", err)
	case code == pgerrcode.UndefinedFunction:
		err = cmp.Or(s.Schema.Check(ctx, s.Pool), err)
	}
	return fmt.Errorf("database %s: %w", s.Database, s.Schema.Explain(err))
}

// Collect runs one statement that only reads, and returns a T per row, scanned
// into its fields. The result is never nil, so it is [] in JSON. It never waits
// for a standby, so that an operator can look while that is away.
func Collect[T any](ctx context.Context, s DB, sql string, args pgx.NamedArgs, fields func(*T) []any) (all []T, err error) {
	err = s.transact(ctx, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, s.Schema.SQL(sql), args)
		all, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (one T, err error) {
			err = row.Scan(fields(&one)...)
			return one, err
		})
		return err
	})
	return all, err
}

// Texts is Collect for a statement with one column of text.
func (s DB) Texts(ctx context.Context, sql string, args pgx.NamedArgs) ([]string, error) {
	return Collect(ctx, s, sql, args, func(text *string) []any { return []any{text} })
}

// Row is Collect for a statement that returns at most one row.
func (s DB) Row(ctx context.Context, sql string, args pgx.NamedArgs, into ...any) error {
	_, err := Collect(ctx, s, sql, args, func(*struct{}) []any { return into })
	return err
}

// Now reads the database's clock, which stamps its events and claims.
func (s DB) Now(ctx context.Context) (now time.Time, err error) {
	err = s.Row(ctx, `SELECT now()`, nil, &now)
	return now, err
}

// Change runs a statement that changes rows, and returns how many once the
// synchronous standby has them.
//
// It waits even where the count is 0. An earlier try may have committed and then
// failed to reach the standby, and "nothing left to do" would pass for done.
//
// Any locks are statements that run first. sql then sees what they waited for.
func (s DB) Change(ctx context.Context, sql string, args pgx.NamedArgs, locks ...string) (n int64, err error) {
	err = s.transact(ctx, func(tx pgx.Tx) error {
		for _, lock := range locks {
			if _, err := tx.Exec(ctx, s.Schema.SQL(lock)); err != nil {
				return err
			}
		}
		if err := tx.QueryRow(ctx, s.Schema.SQL(sql), args).Scan(&n); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, s.Schema.SQL(awaitStandbySQL))
		return err
	})
	if err != nil {
		return 0, err
	}
	return n, nil
}

// Time scans a timestamp in UTC, and NULL or infinity as the zero time.
func Time(into *time.Time) pgtype.TimestamptzScanner { return instant{into} }

type instant struct{ into *time.Time }

func (i instant) ScanTimestamptz(v pgtype.Timestamptz) error {
	*i.into = time.Time{}
	if v.Valid && v.InfinityModifier == pgtype.Finite {
		*i.into = v.Time.UTC()
	}
	return nil
}
