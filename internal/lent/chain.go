package lent

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

const (
	// longestChain is how long a connection may stay away from its pool. Only there
	// is it retired or reset, and a pooler's other clients wait where we cannot see them.
	longestChain = 50 * time.Millisecond
	// unreadTimeout bounds Release's wait for the answers of a loan that nobody used.
	unreadTimeout = 2 * time.Second
)

// ErrSettingsLeft says that the previous handler has changed the session for good.
// The next transaction needs another connection.
var ErrSettingsLeft = errors.New("the previous handler has left its settings on the connection")

// MayChain reports whether Chain can take the place of Commit: the handler is not
// known to have touched the session, and neither the pool nor anyone else wants the connection.
func (l *Loan) MayChain() bool {
	return l.kind == ForPgx && !l.changed.Load() && !l.largeObjects.Load() && time.Since(l.borrowedAt) < longestChain &&
		session.CanSendAhead(l.conn) && !session.HasHooks(l.pool) && l.ForeignEncoding() == "" &&
		currentSettings(l.conn.PgConn(), l.before.searchPath, l.before.role) == l.before && !session.MayHaveWaiters(l.pool)
}

const beginChainedSQL = `SELECT current_setting('search_path'), current_setting('role'), set_config('idle_in_transaction_session_timeout', $1, true)`

// Chain is Commit and the next loan's Begin in one write. The error is the
// commit's. statements are as in [session.CommitAndSend].
//
// Unless next is nil it has taken over the connection, even if the commit has
// failed. The caller must Release it, and Await it before any other use.
func (l *Loan) Chain(ctx context.Context, statements *pgx.Batch) (next *Loan, err error) {
	next = new(*l)
	next.Terms = On(l.conn)
	next.Tx = next.Lend(l.tx) // pgx has not seen that transaction end

	trip := pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 2+statements.Len())}
	trip.Queue(`begin`)
	// Commit asks whether a function has changed the settings. Here the next
	// transaction does. Until it has its answer, the connection counts as spoiled.
	next.spoiled = true
	trip.Queue(beginChainedSQL, l.idleLimit).QueryRow(func(row pgx.Row) error {
		var searchPath, role string
		if err := row.Scan(&searchPath, &role, nil); err != nil {
			return err
		}
		next.spoiled = currentSettings(l.conn.PgConn(), searchPath, role) != l.before
		next.leftSettings = next.spoiled
		return nil
	})
	trip.QueuedQueries = append(trip.QueuedQueries, statements.QueuedQueries...)

	if missing := session.Unprepared(l.conn, l.durableSQL(), &trip); len(missing) > 0 {
		if err = l.Commit(ctx); err == nil && !l.spoiled {
			_ = session.Prepare(ctx, l.conn, missing) // If they are at fault, the next Begin says so.
		}
		return nil, err
	}
	if next.unread, err = session.CommitAndSend(ctx, l.conn, l.durableSQL(), &trip); next.unread == nil {
		return nil, err
	}
	l.gone = true
	return next, l.checked(err)
}

// Await waits for the statements with which Chain has opened this loan.
func (l *Loan) Await(ctx context.Context) error {
	err := l.unread.Read(ctx)
	if l.unread = nil; l.leftSettings {
		return ErrSettingsLeft // An error of our statements may be due to them, too.
	}
	return l.checked(err)
}
