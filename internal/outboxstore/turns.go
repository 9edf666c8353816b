package outboxstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/session"
)

// The stores of a Group take turns at its connections, first come first served. Two
// rules keep one outbox from holding up the rest: it has at most connectionsPerOutbox
// at a time, and it keeps none while it waits for a lock.
const connectionsPerOutbox = 2

// The second setting bounds the locks of a client that freezes before it has sent the rest.
const limitLockWaitSQL = `SET LOCAL lock_timeout = '20ms'; SET LOCAL idle_in_transaction_session_timeout = '10s'`

// takeTurn waits until the store may use a connection. Call done once that is back
// in the pool. A store that is in no group never waits.
func (s *Store) takeTurn(ctx context.Context) (done func(), err error) {
	if s.group == nil {
		return func() {}, nil
	}
	return pace.Enter(ctx, s.connections, s.group.connections)
}

// takeAuditTurn is takeTurn for an audit that has proved long. Such ones get only half of the connections.
func (s *Store) takeAuditTurn(ctx context.Context) (done func(), err error) {
	if s.group == nil {
		return func() {}, nil
	}
	return pace.Enter(ctx, s.group.audits, s.connections, s.group.connections)
}

// outwaitLocks runs a transaction. In a group that gives up on a lock at once, so it
// is tried again after a pause, for up to timeout.
func (s *Store) outwaitLocks(ctx context.Context, timeout time.Duration, transaction func() error) error {
	pause := pace.Backoff(20*time.Millisecond, time.Second)
	for began := time.Now(); ; {
		err := transaction()
		if s.group == nil || !IsLocked(err) {
			return err
		}
		if time.Since(began) > timeout || !pace.Sleep(ctx, pause.NextBackOff()) {
			return Locked(err)
		}
	}
}

// IsLocked reports whether a statement has given up on a lock.
func IsLocked(err error) bool { return session.Code(err) == pgerrcode.LockNotAvailable }

// Locked adds the remedy to the error of a statement that has given up on a lock.
func Locked(err error) error {
	return fmt.Errorf("another transaction keeps the outbox locked: let it finish, or end it: %w", err)
}

// transactInTurn is transact for a store in a group.
func (s *Store) transactInTurn(ctx context.Context, timeout time.Duration, begin string, queue func(*pgx.Batch)) error {
	done, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		defer session.Rollback(ctx, conn.Conn())
		// This needs a round trip of its own. pgx prepares a batch's statements
		// before it runs the first, and preparing one takes its locks.
		if _, err := conn.Exec(ctx, begin+"; "+limitLockWaitSQL); err != nil {
			return err
		}
		return conn.SendBatch(ctx, transaction("", queue)).Close()
	})
}
