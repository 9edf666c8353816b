package lent

import (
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

	queue queue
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

var endsTransaction = regexp.MustCompile(`(?is)^` + comments + `(?:commit|end|abort|rollback)(\s+(work|transaction))?(\s+and(\s+no)?\s+chain)?\s*(;|$)`)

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
	if sql != "" && strings.IndexByte("cCeEaArR-/", sql[0]) >= 0 && endsTransaction.MatchString(sql) {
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
	case t.queue.failure != nil:
		return t.queue.failure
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
