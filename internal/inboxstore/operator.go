package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Operator is the way into the tables for status and for an operator's commands.
// It covers every consumer of a schema.
type Operator struct{ DB operatordb.DB }

// The state of the inbox_aside row a.
const opInboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
	WHEN EXISTS (SELECT FROM {schema}.inbox_aside AS p WHERE p.consumer = a.consumer AND p.topic = a.topic AND p.key = a.key
		AND p.seq < a.seq) THEN 'held'
	ELSE 'retrying' END`

// Registered is a consumer, as it described itself when it last started.
type Registered struct {
	Name string
	Description
}

const opConsumersSQL = `SELECT consumer, topics, handled, ignored, coalesce(retention, '-1 second') FROM {schema}.inbox_consumer ORDER BY consumer`

// Consumers lists the consumers that have ever run, by name.
func (o Operator) Consumers(ctx context.Context) ([]Registered, error) {
	return operatordb.Collect(ctx, o.DB, opConsumersSQL, nil, func(c *Registered) []any {
		return []any{&c.Name, &c.Topics, &c.Handled, &c.Ignored, &c.Retention}
	})
}

// Counts is how many messages a consumer has aside, and when it last took a new one.
type Counts struct {
	Parked, Retrying, Held int64
	LastClaim              time.Time
}

// The index has the later of a claim's two times, so a message dated in the
// future stays on top of it. The second probe looks below such messages.
const opInboxStatusSQL = `
SELECT (SELECT count(*) FROM (SELECT FROM {schema}.inbox_aside
		WHERE consumer = @consumer AND parked_at IS NOT NULL LIMIT @most::bigint) AS p),
	count(*) FILTER (WHERE state = 'retrying'), count(*) FILTER (WHERE state = 'held'),
	(SELECT max(i.applied_at) FROM (VALUES ('infinity'), (now())) AS upto(latest), LATERAL (
		SELECT applied_at FROM {schema}.inbox WHERE consumer = @consumer AND greatest(event_time, applied_at) <= upto.latest
		ORDER BY greatest(event_time, applied_at) DESC LIMIT 1) AS i)
FROM (SELECT ` + opInboxStateSQL + ` AS state FROM {schema}.inbox_aside AS a WHERE consumer = @consumer LIMIT @most::bigint) AS a`

// Count counts a consumer's messages that are aside. most limits the rows that each count reads.
func (o Operator) Count(ctx context.Context, consumer string, most int64) (c Counts, err error) {
	err = o.DB.Row(ctx, opInboxStatusSQL, pgx.NamedArgs{"consumer": consumer, "most": most},
		&c.Parked, &c.Retrying, &c.Held, operatordb.Time(&c.LastClaim))
	return c, err
}
