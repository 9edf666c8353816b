package admin

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
)

// store is pgonce's schema in one database.
type store struct {
	pool     *pgxpool.Pool
	schema   schema.Name
	database string
	// lock, if set, runs before each statement, which so sees what it waited for.
	lock string
}

func (s store) String() string { return fmt.Sprintf("database %s, schema %s", s.database, s.schema) }

// Every statement runs at READ COMMITTED whatever the server's default, so that
// it waits for a handler instead of failing. Compiling a plan would take longer
// than running it. A plan that is kept for any arguments cannot use an index for
// a Selector, whose fields are optional.
const beginSQL = `BEGIN ISOLATION LEVEL READ COMMITTED;
	SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL lock_timeout = '30s'`

// query runs one statement in a transaction of its own and calls each per row.
func (s store) query(ctx context.Context, sql string, args pgx.NamedArgs, each func(pgx.Rows) error) error {
	err := pgx.BeginTxFunc(ctx, s.pool, pgx.TxOptions{BeginQuery: beginSQL + "; " + s.schema.SQL(s.lock)}, func(tx pgx.Tx) error {
		rows, err := tx.Query(ctx, s.schema.SQL(sql), args)
		if err != nil {
			return err
		}
		defer rows.Close()
		for rows.Next() {
			if err := each(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	})
	if err == nil {
		return nil
	}
	const lockNotAvailable = "55P03"
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == lockNotAvailable {
		err = fmt.Errorf("a handler or a migration has held a lock for 30 s: try again, or stop it first: %w", err)
	}
	return fmt.Errorf("database %s: %w", s.database, s.schema.Explain(err))
}

// row runs a statement that returns at most one row.
func (s store) row(ctx context.Context, sql string, args pgx.NamedArgs, into ...any) error {
	return s.query(ctx, sql, args, func(rows pgx.Rows) error { return rows.Scan(into...) })
}

// change runs a statement that changes rows and returns how many.
func (s store) change(ctx context.Context, sql string, args pgx.NamedArgs) (n int64, err error) {
	err = s.row(ctx, sql, args, &n)
	return n, err
}

// collect returns a T per row. The result is never nil, so it is [] in JSON.
func collect[T any](ctx context.Context, s store, sql string, args pgx.NamedArgs, fields func(*T) []any) ([]T, error) {
	all := []T{}
	err := s.query(ctx, sql, args, func(rows pgx.Rows) error {
		var one T
		err := rows.Scan(fields(&one)...)
		all = append(all, one)
		return err
	})
	return all, err
}

// instant scans a timestamp in UTC, and NULL or infinity as the zero time.
type instant struct{ into *time.Time }

func (i instant) ScanTimestamptz(v pgtype.Timestamptz) error {
	*i.into = time.Time{}
	if v.Valid && v.InfinityModifier == pgtype.Finite {
		*i.into = v.Time.UTC()
	}
	return nil
}

// Conditions and expressions on the outbox row o. OFFSET 0 keeps a subquery a
// probe of an index: as a join, the planner may read the whole table.
const (
	// The relay has dealt with the row's position.
	passedSQL = `(o.position <= (SELECT mark FROM {schema}.outbox_cursor) AND o.position > coalesce(
		(SELECT g.last FROM {schema}.outbox_gap AS g WHERE g.first <= o.position ORDER BY g.first DESC LIMIT 1), 0))`

	publishedSQL = `(` + passedSQL + `
		AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position OFFSET 0)
		AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id OFFSET 0))`

	// Meaningful only where publishedSQL holds.
	publishedAtSQL = `coalesce(
		(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late AND p.position = o.position),
		(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late = false AND p.position >= o.position
			ORDER BY p.position LIMIT 1),
		o.created_at)`

	// The row was appended by a replay or a repair.
	copySQL = `EXISTS (SELECT FROM {schema}.outbox AS e WHERE e.biz_id = o.biz_id AND e.id = o.id AND e.position < o.position OFFSET 0)`

	// The state of the outbox_aside row a.
	outboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
		WHEN EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = a.topic AND p.key = a.key AND p.parked_at IS NOT NULL) THEN 'held'
		ELSE 'pending' END`

	// The state of the inbox_aside row a.
	inboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
		WHEN EXISTS (SELECT FROM {schema}.inbox_aside AS p WHERE p.consumer = a.consumer AND p.topic = a.topic AND p.key = a.key
			AND p.seq < a.seq) THEN 'held'
		ELSE 'retrying' END`
)

// The messages with the biz IDs @biz_ids that are aside or were discarded. Such a
// row usually says that its identity's claim is not applied. A mismatch does not:
// the claim belongs to the first payload.
//
// No column tells a mismatch from the first payload, and even their message IDs
// may be equal. But each parked mismatch is noted once, and came after the first.
// So where n are noted under an identity and a message ID, the newest n rows with
// those are the mismatches.
const unappliedSQL = `
	WITH stopped AS MATERIALIZED (
		SELECT 'aside' AS state, NULL::timestamptz AS discarded_at, unprovable AS may_be_mismatch, seq, biz_id, consumer, source, type, occurrence, message_id
		FROM {schema}.inbox_aside WHERE biz_id = ANY (@biz_ids::text[])
		UNION ALL
		SELECT 'discarded', discarded_at, true, seq, biz_id, consumer, source, type, occurrence, message_id
		FROM {schema}.inbox_discarded WHERE biz_id = ANY (@biz_ids::text[])
	), noted AS (
		SELECT biz_id, consumer, source, type, occurrence, message_id, count(*) AS n FROM {schema}.inbox_mismatch
		WHERE biz_id = ANY (ARRAY(SELECT DISTINCT biz_id FROM stopped WHERE may_be_mismatch)) AND parked
		GROUP BY biz_id, consumer, source, type, occurrence, message_id
	)
	SELECT state, discarded_at, biz_id, consumer, source, type, occurrence, message_id, may_be_mismatch
		AND coalesce(n, 0) >= row_number() OVER (PARTITION BY biz_id, consumer, source, type, occurrence, message_id ORDER BY seq DESC) AS mismatch
	FROM stopped LEFT JOIN noted USING (biz_id, consumer, source, type, occurrence, message_id)`
