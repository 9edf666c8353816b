package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Consumer is one consumer's way into the tables.
type Consumer struct {
	pool   *pgxpool.Pool
	schema schema.Name
	name   string
	// These statements run for each message, so they are put together only once.
	claimOne, claimMany, firstClaims, epoch, once string
	checks                                        *checks
}

// NewConsumer does not connect.
func NewConsumer(pool *pgxpool.Pool, s schema.Name, name string) *Consumer {
	return &Consumer{
		pool: pool, schema: s, name: name,
		claimOne: s.SQL(claimOneSQL), claimMany: s.SQL(claimManySQL), checks: newChecks(s),
		firstClaims: s.SQL(firstClaimsSQL), epoch: s.SQL(epochSQL), once: s.SQL(onceSQL),
	}
}

// ownTrip starts a round trip that is a transaction by itself, so that a client
// that freezes holds no lock. Its statements are planned each time, since their
// best plans change as the tables grow.
func ownTrip() *pgx.Batch {
	var trip pgx.Batch
	trip.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	trip.Queue(session.Pin + `, set_config('plan_cache_mode', 'force_custom_plan', true)`)
	return &trip
}

// indexedTrip is an ownTrip whose statements read inbox_aside only in the order of
// its indexes. An incident fills that table faster than its statistics follow.
func indexedTrip() *pgx.Batch {
	trip := ownTrip()
	trip.Queue(session.OnlyIndexScans + `, set_config('enable_sort', 'off', true), set_config('jit', 'off', true)`)
	return trip
}

// send ends an ownTrip. It does not prove the commit durable, so nothing may be
// acknowledged on the strength of it.
func (c *Consumer) send(ctx context.Context, trip *pgx.Batch) error {
	trip.Queue(`COMMIT`)
	err := c.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		defer session.Rollback(ctx, conn.Conn())
		return conn.SendBatch(ctx, trip).Close()
	})
	session.LeaveIfReadOnly(c.pool, err)
	return c.schema.Explain(err)
}

// Description is what a consumer tells operators of itself.
type Description struct {
	Topics, Handled, Ignored []string
	// Retention is negative if claims stay for good.
	Retention time.Duration
}

// Two statements, since an upsert would wait for the row's readers even with nothing to change.
const (
	addConsumerSQL      = `INSERT INTO {schema}.inbox_consumer (consumer) VALUES ($1) ON CONFLICT DO NOTHING`
	describeConsumerSQL = `UPDATE {schema}.inbox_consumer AS c SET topics = $2, handled = $3, ignored = $4, retention = given.retention
		FROM (SELECT CASE WHEN $5::bigint > 0 THEN $5::bigint * interval '1 microsecond' END AS retention) AS given
		WHERE consumer = $1 AND (topics, handled, ignored, c.retention) IS DISTINCT FROM ($2::text[], $3::text[], $4::text[], given.retention)`
)

// Register checks that the schema is migrated, and stores d.
func (c *Consumer) Register(ctx context.Context, d Description) error {
	if err := c.schema.Check(ctx, c.pool); err != nil {
		return err
	}
	trip := ownTrip()
	trip.Queue(c.schema.SQL(addConsumerSQL), c.name)
	trip.Queue(c.schema.SQL(describeConsumerSQL), c.name, d.Topics, d.Handled, d.Ignored, d.Retention.Microseconds())
	return c.send(ctx, trip)
}

const epochSQL = `SELECT {schema}.inbox_epoch()`

// Epoch reads the number that changes whenever the database may have gone back.
func (c *Consumer) Epoch(ctx context.Context) (epoch int64, err error) {
	err = c.pool.QueryRow(ctx, c.epoch).Scan(&epoch)
	return epoch, err
}

// Key is what messages are ordered by.
type Key struct{ Topic, Key string }
