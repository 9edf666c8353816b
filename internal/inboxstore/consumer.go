package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Consumer is one consumer's way into the tables.
type Consumer struct {
	pool   *pgxpool.Pool
	schema schema.Name
	name   string
	// These statements run for each message, so they are put together only once.
	claimOne, claimMany, isClear, isClearAndEpoch, obstacles, firstClaims, claimEpoch, epoch, once string
}

// NewConsumer does not connect.
func NewConsumer(pool *pgxpool.Pool, s schema.Name, name string) *Consumer {
	return &Consumer{
		pool: pool, schema: s, name: name,
		claimOne: s.SQL(claimOneSQL), claimMany: s.SQL(claimManySQL), isClear: s.SQL(isClearSQL), isClearAndEpoch: s.SQL(isClearAndEpochSQL), obstacles: s.SQL(obstaclesSQL),
		firstClaims: s.SQL(firstClaimsSQL), claimEpoch: s.SQL(claimEpochSQL), epoch: s.SQL(epochSQL), once: s.SQL(onceSQL),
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

// scan has a statement's one row read into values.
func scan(statement *pgx.QueuedQuery, values ...any) {
	statement.QueryRow(func(row pgx.Row) error { return row.Scan(values...) })
}

// forEachRow has each row of a statement read into values, and then calls each.
func forEachRow(statement *pgx.QueuedQuery, values []any, each func()) {
	statement.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, values, func() error {
			each()
			return nil
		})
		return err
	})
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

// Poll is what a running consumer needs to know about once a second.
type Poll struct {
	// FailingKeys counts the keys that have rows aside.
	FailingKeys int
	// Due lists those whose oldest row may run now. The next one may after NextDue.
	Due     []Key
	NextDue time.Duration
	// Intercepts has the identities that an operator wants parked, with the reasons.
	Intercepts map[identity.Parts]string
}

const (
	dueSQL = `SELECT current_setting('transaction_read_only')::boolean, count(*),
			array_agg(topic) FILTER (WHERE parked_at IS NULL AND retry_at <= now()),
			array_agg(key) FILTER (WHERE parked_at IS NULL AND retry_at <= now()),
			(extract(epoch FROM least(min(retry_at) FILTER (WHERE parked_at IS NULL AND retry_at > now()), now() + interval '1 hour') - now()) * 1e9)::bigint
		FROM {schema}.inbox_heads($1)`

	interceptsSQL = `SELECT source, type, biz_id, occurrence, reason FROM {schema}.inbox_intercept WHERE consumer = $1`

	// For a message that was claimed before its intercept was read.
	lateInterceptsSQL = `WITH late AS (
			DELETE FROM {schema}.inbox_intercept AS x USING {schema}.inbox AS i
			WHERE x.consumer = $1 AND (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (x.biz_id, x.consumer, x.source, x.type, x.occurrence)
			RETURNING x.*
		)
		UPDATE {schema}.inbox_aside AS a SET parked_at = coalesce(a.parked_at, now()), reason = late.reason FROM late
		WHERE (a.biz_id, a.consumer, a.source, a.type, a.occurrence) = (late.biz_id, late.consumer, late.source, late.type, late.occurrence)`
)

// Poll also parks any intercepted message that is aside already. It fails on a
// read-only server, so that even an idle consumer goes looking for the primary.
func (c *Consumer) Poll(ctx context.Context) (Poll, error) {
	var (
		p            = Poll{Intercepts: map[identity.Parts]string{}}
		id           identity.Parts
		reason       string
		topics, keys []string
	)
	trip := ownTrip()
	forEachRow(trip.Queue(c.schema.SQL(interceptsSQL), c.name), []any{&id.Source, &id.Type, &id.BizID, &id.Occurrence, &reason},
		func() { p.Intercepts[id] = reason })
	trip.Queue(c.schema.SQL(dueSQL), c.name).QueryRow(func(row pgx.Row) error {
		var readOnly bool
		if err := row.Scan(&readOnly, &p.FailingKeys, &topics, &keys, (*int64)(&p.NextDue)); err != nil || !readOnly {
			return err
		}
		return session.ErrReadOnly
	})
	if err := c.send(ctx, trip); err != nil {
		return p, err
	}
	for i := range keys {
		p.Due = append(p.Due, Key{topics[i], keys[i]})
	}
	if len(p.Intercepts) == 0 {
		return p, nil
	}
	trip = ownTrip()
	trip.Queue(c.schema.SQL(lateInterceptsSQL), c.name)
	return p, c.send(ctx, trip)
}
