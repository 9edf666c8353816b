package relay

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Deadlines turn a silent connection into an error.
const (
	leaseTimeout     = 5 * time.Second
	statementTimeout = 10 * time.Second
	auditTimeout     = 2 * time.Minute
)

// A plan that was cached while a table was empty scans all of it for good, so
// the relay leaves the planner nothing but the indexes.
const pinPlans = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true), set_config('jit', 'off', true)`

// With LIMIT as a parameter, PostgreSQL would plan each poll anew, to the same result.
const keepPlans = `SET LOCAL plan_cache_mode = force_generic_plan`

// database runs the relay's transactions. Each is sent whole, in one round
// trip, so a relay that freezes holds no lock.
type database struct {
	pool *pgxpool.Pool
	name schema.Name
	sql  *statements
}

func newDatabase(pool *pgxpool.Pool, name schema.Name) database {
	return database{pool, name, newStatements(name)}
}

func (d database) checkSchema(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, leaseTimeout)
	defer cancel()
	return d.name.Check(ctx, d.pool)
}

// read runs the queued statements on one snapshot.
func (d database) read(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return d.transact(ctx, timeout, `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`, queue)
}

// write runs the queued statements in one transaction.
func (d database) write(ctx context.Context, timeout time.Duration, queue func(*pgx.Batch)) error {
	return d.transact(ctx, timeout, `BEGIN ISOLATION LEVEL READ COMMITTED`, queue)
}

func (d database) transact(ctx context.Context, timeout time.Duration, begin string, queue func(*pgx.Batch)) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue(session.Pin)
	batch.Queue(pinPlans)
	queue(&batch)
	batch.Queue(`COMMIT`)
	err := d.pool.SendBatch(ctx, &batch).Close()
	session.LeaveIfReadOnly(d.pool, err)
	return d.name.Explain(err)
}

// scanRow has a query's only row scanned into targets.
func scanRow(query *pgx.QueuedQuery, targets ...any) {
	query.QueryRow(func(row pgx.Row) error { return row.Scan(targets...) })
}

// scanEach has each of a query's rows scanned into targets, then calls fn.
func scanEach(query *pgx.QueuedQuery, targets []any, fn func()) {
	query.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, targets, func() error { fn(); return nil })
		return err
	})
}
