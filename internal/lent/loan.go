package lent

import (
	"context"
	"database/sql"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/pgonce/pgonce/internal/session"
)

// Loan is one connection of a pool, for the length of one transaction.
type Loan struct {
	*Terms
	// Tx is the handler's view of the transaction, once it has begun. SQL is the
	// same, if the loan is for database/sql.
	Tx  pgx.Tx
	SQL *sql.Tx

	kind   Kind
	pool   *pgxpool.Pool
	conn   *pgx.Conn
	tx     pgx.Tx // what Tx is a view of
	socket net.Conn
	before settings
	// durability is the session's value of synchronous_commit, which no handler may lower.
	durability string

	pooled    *pgxpool.Conn // nil for database/sql
	driver    *stdlib.Conn  // nil for pgx
	endSQL    func()
	unreserve func()

	// borrowedAt is when the connection left the pool, perhaps for an earlier loan.
	borrowedAt time.Time
	// idleLimit is the value of idle_in_transaction_session_timeout that Begin chose.
	idleLimit string
	// unread is set from Chain until Await.
	unread *session.Ahead
	// leftSettings says that the loan before this one has changed the session.
	leftSettings bool

	// gone says that the connection is no longer this loan's to release.
	gone, spoiled bool
}

// Kind says who will use a loan.
type Kind uint8

// A loan for a handler counts against the pool's budget: see [session.Reserve].
const (
	ForPgx Kind = iota
	ForSQL
	ForOurselves
)

// Borrow waits for a connection. The caller must Release it.
func Borrow(ctx context.Context, pool *pgxpool.Pool, kind Kind) (_ *Loan, err error) {
	l := &Loan{kind: kind, pool: pool, endSQL: func() {}, unreserve: func() {}}
	if kind != ForOurselves {
		if l.unreserve, err = session.Reserve(ctx, pool); err != nil {
			return nil, err
		}
	}
	if kind == ForSQL {
		err = l.connectSQL(ctx)
	} else if l.pooled, err = pool.Acquire(ctx); err == nil {
		l.conn, l.Terms = l.pooled.Conn(), On(l.pooled.Conn())
	}
	if err != nil {
		l.unreserve()
		return nil, err
	}
	l.socket, l.borrowedAt = l.conn.PgConn().Conn(), time.Now()
	return l, nil
}

func (l *Loan) connectSQL(ctx context.Context) error {
	conn, err := stdlib.GetPoolConnector(l.pool).Connect(ctx)
	if err != nil {
		return err
	}
	l.driver = conn.(*stdlib.Conn)
	l.conn, l.Terms = l.driver.Conn(), On(l.driver.Conn())
	tx, end, err := lendSQL(l.driver, l.Terms)
	if err != nil {
		_ = conn.Close()
		return err
	}
	l.SQL, l.endSQL = tx, sync.OnceFunc(end)
	return nil
}

const beginSQL = `SELECT current_setting('search_path'), current_setting('role'), current_setting('synchronous_commit'),
	coalesce(` + session.LimitIdle + `, current_setting('idle_in_transaction_session_timeout'))`

// Begin opens the transaction and runs our own statements in it, in one round
// trip. If we then stay silent for idleLimit, the server ends the transaction.
func (l *Loan) Begin(ctx context.Context, isolation pgx.TxIsoLevel, idleLimit time.Duration, statements *pgx.Batch) error {
	var trip pgx.Batch
	trip.BeginTx(pgx.TxOptions{IsoLevel: isolation})
	l.before = currentSettings(l.conn.PgConn(), "", "")
	session.Scan(trip.Queue(beginSQL, idleLimit.Milliseconds()), &l.before.searchPath, &l.before.role, &l.durability, &l.idleLimit)
	l.queueInUTF8(&trip, statements)
	results := l.conn.SendBatch(ctx, &trip)
	l.tx = results.Tx()
	l.Tx = l.Lend(l.tx)
	return l.checked(results.Close())
}

// Send runs more of our own statements, in one round trip.
func (l *Loan) Send(ctx context.Context, statements *pgx.Batch) error {
	var trip pgx.Batch
	l.queueInUTF8(&trip, statements)
	return l.checked(l.conn.SendBatch(ctx, &trip).Close())
}

// ForeignEncoding returns the session's client_encoding if it would garble Go's
// text, and otherwise "". See [session.Encoding].
func (l *Loan) ForeignEncoding() string {
	conn := l.conn.PgConn()
	if encoding := conn.ParameterStatus("client_encoding"); encoding != "UTF8" && conn.ParameterStatus("server_encoding") == "UTF8" {
		return encoding
	}
	return ""
}

// queueInUTF8 has statements run under the right encoding. The handler keeps
// the session's own, in which its tables' rows were written.
func (l *Loan) queueInUTF8(trip, statements *pgx.Batch) {
	const setEncoding = `SELECT set_config('client_encoding', $1, true)`
	if encoding := l.ForeignEncoding(); encoding != "" {
		trip.Queue(setEncoding, "UTF8")
		defer trip.Queue(setEncoding, encoding)
	}
	trip.QueuedQueries = append(trip.QueuedQueries, statements.QueuedQueries...)
}

// checked passes on the error of one of our own statements.
func (l *Loan) checked(err error) error {
	session.LeaveIfReadOnly(l.pool, err)
	return err
}

// Recall ends the handler's use of the connection. For database/sql it waits
// for a statement in flight, and closes open rows.
func (l *Loan) Recall() {
	l.Terms.Recall()
	l.endSQL()
}

// Closed reports whether the connection is lost.
func (l *Loan) Closed() bool { return l.conn.IsClosed() }

// Spoil has Release close the connection, so that nobody gets it again.
func (l *Loan) Spoil() { l.spoiled = true }

// Release rolls back what is not committed, and returns the connection.
func (l *Loan) Release(ctx context.Context) {
	if l.gone {
		return
	}
	if l.unread != nil {
		ctx, cancel := context.WithTimeout(ctx, unreadTimeout)
		defer cancel()
		_ = l.Await(ctx)
	}
	l.Recall()
	session.Rollback(ctx, l.conn)
	// pgx has not seen the transaction end, and would let a handle that was kept go on.
	if l.spoiled || l.largeObjects.Load() {
		_ = l.conn.Close(ctx)
	}
	if l.pooled != nil {
		l.pooled.Release()
	} else {
		_ = l.driver.Close()
	}
	l.unreserve()
}

// Abandon leaves the connection to a handler that will not return, and frees
// its place in the pool. Closing the socket is safe beside that handler, and
// makes the server roll back.
func (l *Loan) Abandon() {
	l.gone = true
	l.Terms.Recall()
	_ = l.socket.Close()
	if l.pooled != nil {
		l.pooled.Hijack()
		l.unreserve()
		return
	}
	go func() {
		l.Recall()
		_ = l.driver.Close()
		l.unreserve()
	}()
}
