package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/recurrence"
)

// A selector may name an occurrence, which a recurring event does not have.
const opChosenRecurringSQL = `(SELECT *, ''::text AS occurrence FROM {schema}.outbox_recurring) AS o WHERE ` + opOutboxChosenSQL

const opListRecurringSQL = `
	SELECT ` + ruleColumns + `, id, source, type, biz_id, topic, key, declared_at, done_until, problem
	FROM ` + opChosenRecurringSQL + ` AND id > @after::text ORDER BY id LIMIT @limit::int`

// Recurring is a row of outbox_recurring, without its headers and payload.
type Recurring struct {
	Rule                                recurrence.Rule
	ID, Source, Type, BizID, Topic, Key string
	DeclaredAt, DoneUntil               time.Time
	Problem                             string
}

// Recurring returns the next limit of the chosen recurring events, in the order of their IDs.
func (o Operator) Recurring(ctx context.Context, sel operatordb.Selector, afterID string, limit int) ([]Recurring, error) {
	return operatordb.Collect(ctx, o.DB, opListRecurringSQL, sel.Args(pgx.NamedArgs{"after": afterID, "limit": limit}), func(r *Recurring) []any {
		return append(ruleFields(&r.Rule), &r.ID, &r.Source, &r.Type, &r.BizID, &r.Topic, &r.Key,
			operatordb.Time(&r.DeclaredAt), operatordb.Time(&r.DoneUntil), &r.Problem)
	})
}

const opStopRecurringSQL = `
	WITH gone AS (DELETE FROM {schema}.outbox_recurring WHERE id = ANY (@ids::text[]) RETURNING 1) SELECT count(*) FROM gone`

// StopRecurring deletes the recurring events that still have these IDs.
func (o Operator) StopRecurring(ctx context.Context, ids []string) (int64, error) {
	return o.DB.Change(ctx, opStopRecurringSQL, pgx.NamedArgs{"ids": ids})
}

// RecurringCounts converts to admin.RecurringStatus.
type RecurringCounts struct {
	Events, Invalid int64
	Problem         string
	OverdueSeconds  float64
}

const opCountRecurringSQL = `
	SELECT (SELECT count(*) FROM (SELECT FROM {schema}.outbox_recurring LIMIT @most::bigint) AS r),
		(SELECT count(*) FROM (SELECT FROM {schema}.outbox_recurring WHERE problem <> '' ORDER BY declared_at LIMIT @most::bigint) AS r),
		coalesce((SELECT problem FROM {schema}.outbox_recurring WHERE problem <> '' ORDER BY declared_at LIMIT 1), ''),
		greatest(extract(epoch FROM now() - (SELECT min(next_at) FROM {schema}.outbox_recurring)), 0)::float8`

// CountRecurring counts up to most.
func (o Operator) CountRecurring(ctx context.Context, most int64) (c RecurringCounts, err error) {
	err = o.DB.Row(ctx, opCountRecurringSQL, pgx.NamedArgs{"most": most}, &c.Events, &c.Invalid, &c.Problem, &c.OverdueSeconds)
	return c, err
}
