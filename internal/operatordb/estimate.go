package operatordb

import (
	"context"
	"math"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// Status must answer as quickly at any size. So its statements count at most
// @most rows of a kind, and estimate the number where there are more.
const (
	// MostCounted is the usual @most.
	MostCounted int64 = 10_000
	// CountAll is the @most that makes every count exact.
	CountAll int64 = math.MaxInt64 - 1
)

// OverMost ends a query whose rows are counted. The one extra row tells a count
// that is exactly @most from one that was cut short.
const OverMost = ` LIMIT @most::bigint + 1`

// Sample is a FROM item, called a, for about 300 of a table's pages. They are
// always the same ones, so that an estimate holds still.
func Sample(table string) string {
	return `{schema}.` + table + ` AS a TABLESAMPLE SYSTEM (` + percentSampled(table) + `) REPEATABLE (0)`
}

func percentSampled(table string) string {
	return `(100 * 300.0 / greatest(pg_relation_size('{schema}.` + table + `') / current_setting('block_size')::int, 300))`
}

// Estimate is an expression for how many rows a of a table meet a condition, going
// by a Sample. It does not rely on the planner's statistics, which are out of date
// just when a table has grown suddenly.
func Estimate(table, condition string) string {
	return `(SELECT (count(*) * 100 / ` + percentSampled(table) + `)::bigint FROM ` + Sample(table) + ` WHERE ` + condition + `)`
}

// OrEstimate is the expression counted or, where the condition cut says that
// counting stopped early, an Estimate that is no lower.
func OrEstimate(counted, cut, table, condition string) string {
	return `greatest(` + counted + `, CASE WHEN ` + cut + ` THEN ` + Estimate(table, condition) + ` END)`
}

// BoundedRow is Row for a statement that must read no more than its LIMITs allow,
// whatever the statistics say. Under a LIMIT, the planner may scan a table in the hope of
// finding enough rows early, and then read all of it. A bitmap scan reads all its index entries first.
func (s DB) BoundedRow(ctx context.Context, sql string, args pgx.NamedArgs, into ...any) error {
	return s.transact(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, session.OnlyIndexScans); err != nil {
			return err
		}
		return tx.QueryRow(ctx, s.Schema.SQL(sql), args).Scan(into...)
	})
}
