package sagastore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Operator reads the sagas of one database for package admin, and erases them.
type Operator struct{ operatordb.DB }

// Count is the sagas of one name, status and step. Package admin documents it as
// SagaCount, and converts it, so both have the same fields in the same order.
type Count struct {
	Database, Consumer, Name, Status, Step string

	Count, Stuck int64
	More         bool
	IdleSeconds  float64
}

// kinds jumps through an index from each consumer and name to the next.
func kinds(where string) string {
	return `
	WITH RECURSIVE kinds AS (
		(SELECT consumer, name FROM {schema}.saga WHERE ` + where + ` ORDER BY consumer, name LIMIT 1)
		UNION ALL
		SELECT next.* FROM kinds AS k, LATERAL (
			SELECT consumer, name FROM {schema}.saga WHERE ` + where + ` AND (consumer, name) > (k.consumer, k.name) ORDER BY consumer, name LIMIT 1) AS next
	)`
}

const isStuck = `coalesce(ended_at IS NULL AND stuck_at <= now(), false)`

// The stuck ones come first in the index, so a count that is cut short has them.
var opCountOpenSQL = kinds(`ended_at IS NULL`) + `
	SELECT consumer, name, status, step, count(*), count(*) FILTER (WHERE stuck),
		sum(count(*)) OVER (PARTITION BY consumer, name) > @most::bigint, extract(epoch FROM greatest(now() - min(stepped_at), '0'))::float8
	FROM kinds AS k, LATERAL (
		SELECT status, step, stepped_at, ` + isStuck + ` AS stuck FROM {schema}.saga
		WHERE ended_at IS NULL AND (consumer, name) = (k.consumer, k.name) ORDER BY stuck_at` + operatordb.OverMost + `) AS s
	GROUP BY consumer, name, status, step ORDER BY consumer, name, status, step`

var opCountEndedSQL = kinds(`ended_at IS NOT NULL`) + `
	SELECT consumer, name, wanted, '', count(*), 0::bigint, count(*) > @most::bigint, 0::float8
	FROM kinds AS k, unnest('{completed, failed}'::text[]) AS wanted, LATERAL (
		SELECT FROM {schema}.saga WHERE ended_at IS NOT NULL AND (consumer, name, status) = (k.consumer, k.name, wanted)` + operatordb.OverMost + `) AS s
	GROUP BY consumer, name, wanted ORDER BY consumer, name, wanted`

// CountOpen counts up to most of each name's sagas that have not ended.
func (o Operator) CountOpen(ctx context.Context, most int64) ([]Count, error) {
	return o.count(ctx, opCountOpenSQL, most)
}

// CountEnded counts up to most of each name's completed sagas, and as many failed ones.
func (o Operator) CountEnded(ctx context.Context, most int64) ([]Count, error) {
	return o.count(ctx, opCountEndedSQL, most)
}

func (o Operator) count(ctx context.Context, sql string, most int64) ([]Count, error) {
	return operatordb.Collect(ctx, o.AlongIndexes(), sql, pgx.NamedArgs{"most": most}, func(c *Count) []any {
		c.Database = o.Database
		return []any{&c.Consumer, &c.Name, &c.Status, &c.Step, &c.Count, &c.Stuck, &c.More, &c.IdleSeconds}
	})
}

// Selector chooses sagas. Package admin documents it as SagaSelector.
type Selector struct {
	ID, Name, Consumer, Tenant, Status, Step string

	Stuck   bool
	IdleFor time.Duration
}

// Saga is one as an operator sees it.
type Saga struct {
	Consumer, Name, Tenant, ID, Status, Step string

	StartedAt, SteppedAt, EndedAt time.Time
	IdleSeconds                   float64
	Stuck                         bool
	Version, Entries              int
	Pending                       Pending
	// State and History are read only for a Selector with an ID.
	State   []byte
	History []Entry
}

// The table is read through saga_pkey for an ID, and else through the index that goes with the status.
const opListSQL = `
	SELECT consumer, name, tenant, id, status, step, started_at, stepped_at, ended_at,
		CASE WHEN ended_at IS NULL THEN extract(epoch FROM greatest(now() - stepped_at, '0'))::float8 ELSE 0 END, ` + isStuck + `, version, entries,
		coalesce(pending, '{}'), CASE WHEN @id::text <> '' THEN state::text END, CASE WHEN @id <> '' THEN array_to_json(history) ELSE '[]' END
	FROM {schema}.saga
	WHERE (@id <> '' OR @ended::boolean AND ended_at IS NOT NULL OR NOT @ended AND ended_at IS NULL)
		AND (@id = '' OR id = @id) AND (@name::text = '' OR name = @name) AND (@consumer::text = '' OR consumer = @consumer)
		AND (@tenant::text = '' OR tenant = @tenant) AND (@status::text = '' OR status = @status) AND (@step::text = '' OR step = @step)
		AND (NOT @stuck::boolean OR ended_at IS NULL AND stuck_at <= now())
		AND (@idle::bigint = 0 OR ended_at IS NULL AND stepped_at <= now() - @idle * interval '1 microsecond')
	ORDER BY ended_at DESC, stepped_at, id LIMIT @limit::int`

// List returns up to limit of the chosen sagas: those that have been idle longest, or have ended last.
func (o Operator) List(ctx context.Context, sel Selector, limit int) ([]Saga, error) {
	args := pgx.NamedArgs{
		"id": sel.ID, "name": sel.Name, "consumer": sel.Consumer, "tenant": sel.Tenant, "status": sel.Status, "step": sel.Step,
		"ended": sel.Status != "" && Status(sel.Status).Ended(), "stuck": sel.Stuck, "idle": sel.IdleFor.Microseconds(), "limit": limit,
	}
	return operatordb.Collect(ctx, o.DB, opListSQL, args, func(s *Saga) []any {
		return []any{&s.Consumer, &s.Name, &s.Tenant, &s.ID, &s.Status, &s.Step, operatordb.Time(&s.StartedAt), operatordb.Time(&s.SteppedAt),
			operatordb.Time(&s.EndedAt), &s.IdleSeconds, &s.Stuck, &s.Version, &s.Entries, &s.Pending, &s.State, &s.History}
	})
}
