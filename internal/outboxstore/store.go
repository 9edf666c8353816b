package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Deadlines turn a silent connection into an error.
const (
	leaseTimeout     = 5 * time.Second
	statementTimeout = 10 * time.Second
	auditStepTimeout = 2 * time.Minute
)

// Store is a reader's way into one outbox.
type Store struct {
	pool   *pgxpool.Pool
	schema schema.Name
	// These statements run for each poll, so they are put together only once.
	awaitPosition, awaitStandby, checkpoint string
	reading                                 *readStatements
	// takesTurns is set by inTurns.
	takesTurns bool
	// group is nil unless the store is in one. connections then has a value for each that it uses.
	group       *Group
	connections chan struct{}
}

// New does not connect.
func New(pool *pgxpool.Pool, name schema.Name) *Store {
	return &Store{
		pool: pool, schema: name,
		awaitPosition: name.SQL(awaitPositionSQL), reading: newReadStatements(name, readHeadSQL, `{schema}.outbox`),
		awaitStandby: name.SQL(awaitStandbySQL), checkpoint: name.SQL(checkpointSQL),
	}
}

// CheckSchema returns an error unless the schema is migrated.
func (s *Store) CheckSchema(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, leaseTimeout)
	defer cancel()
	return s.schema.Check(ctx, s.pool)
}

// Limit ends a batch of events at a count or at a size, whichever comes first.
// The event that crosses the size is still part of the batch.
type Limit struct{ Events, Bytes int }

// eventSize is the size of the row o. It needs no payload to be fetched, and agrees with wire.Event.Size.
const eventSize = `(octet_length(o.payload) + coalesce(octet_length(o.headers::text), 0))`

// PostgreSQL keeps the plan of a prepared statement. One that it made while a
// table was empty would scan the whole table for good, so leave it only the indexes.
const useIndexesSQL = session.OnlyIndexScans + `, set_config('jit', 'off', true)`

// read runs the queued statements on one snapshot.
func (s *Store) read(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return s.transact(ctx, timeout, `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`, queue)
}

// write runs the queued statements in one transaction.
func (s *Store) write(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return s.transact(ctx, timeout, `BEGIN ISOLATION LEVEL READ COMMITTED`, func(b *pgx.Batch) {
		if s.takesTurns {
			b.Queue(s.schema.SQL(takeTurnSQL))
		}
		queue(b)
	})
}

// transact sends a whole transaction in one round trip, so a client that freezes holds no lock.
// queue may be called again, if the transaction is rolled back and repeated.
func (s *Store) transact(ctx context.Context, timeout time.Duration, begin string, queue func(*pgx.Batch)) (err error) {
	if s.group != nil {
		err = s.outwaitLocks(ctx, timeout, func() error { return s.transactInTurn(ctx, timeout, begin, queue) })
	} else {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		err = s.pool.SendBatch(ctx, transaction(begin, queue)).Close()
	}
	session.LeaveIfReadOnly(s.pool, err)
	return s.schema.Explain(err)
}

// transaction returns the statements of one. begin is empty if it has begun already.
func transaction(begin string, queue func(*pgx.Batch)) *pgx.Batch {
	batch := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 10)} // Room for a whole poll.
	if begin != "" {
		batch.Queue(begin)
	}
	batch.Queue(session.Pin)
	batch.Queue(useIndexesSQL)
	queue(batch)
	batch.Queue(`COMMIT`)
	return batch
}

// change runs one statement, and returns how many rows it changed.
func (s *Store) change(ctx context.Context, statement string, args ...any) (rows int64, err error) {
	err = s.write(ctx, statementTimeout, func(b *pgx.Batch) {
		b.Queue(s.schema.SQL(statement), args...).Exec(func(tag pgconn.CommandTag) error {
			rows = tag.RowsAffected()
			return nil
		})
	})
	return rows, err
}
