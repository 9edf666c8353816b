package outboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Counts is the size of the backlog and the state of the cursor, from one snapshot.
type Counts struct {
	Pending, Scheduled, Parked, Held, Mark, Gaps int64
	OldestPendingSeconds, OldestGapSeconds       float64
	ActiveRelay                                  string
	// Estimated names the counts that are estimates, in lower case.
	Estimated []string
}

// An event may be set aside before the cursor has passed it. It counts as aside.
const opNotAsideSQL = `(o.position > (SELECT coalesce(max(position), 0) FROM {schema}.outbox_aside)
	OR NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position OFFSET 0))`

// A blank row has the topic ”, and a topic that is left alone is not for the relay to send.
const opUnsentSQL = `(` + opNotAsideSQL + `
	AND o.topic <> ALL (ARRAY(SELECT '' UNION ALL SELECT topic FROM {schema}.outbox_left_alone WHERE through IS NULL)))`

// Each part of the WITH counts up to @most rows, and says whether it was cut short.
// Only then does its estimate run. In the log, that takes every further position
// for an event, so it is too high by those that were rolled back.
var opOutboxStatusSQL = `
WITH first_gaps AS MATERIALIZED (
	SELECT * FROM {schema}.outbox_gap WHERE NOT ` + opWithoutRelaySQL + ` ORDER BY first` + operatordb.OverMost + `
), gaps AS (
	SELECT count(*) AS n, count(*) > @most::bigint AS cut, min(opened_at) AS oldest FROM first_gaps
), tail AS (
	SELECT count(*) FILTER (WHERE unread) AS n, count(*) > @most::bigint AS cut, min(created_at) FILTER (WHERE unread) AS oldest, max(position) AS reached
	FROM (SELECT position, created_at, ` + opUnsentSQL + ` AS unread FROM {schema}.outbox AS o
		WHERE NOT ` + opWithoutRelaySQL + ` AND position > (SELECT mark FROM {schema}.outbox_cursor) ORDER BY position` + operatordb.OverMost + `) AS o
), filled AS (
	SELECT count(*) FILTER (WHERE unread) AS n, count(*) > @most::bigint AS cut, min(created_at) FILTER (WHERE unread) AS oldest, max(position) AS reached
	FROM (SELECT o.position, o.created_at, ` + opUnsentSQL + ` AS unread FROM first_gaps AS g, LATERAL (
		SELECT position, created_at, topic FROM {schema}.outbox WHERE position BETWEEN g.first AND g.last OFFSET 0) AS o` + operatordb.OverMost + `) AS o
), aside AS (
	SELECT count(*) FILTER (WHERE state = 'pending') AS n, count(*) FILTER (WHERE state = 'held') AS held, count(*) > @most::bigint AS cut,
		min(position) FILTER (WHERE state = 'pending') AS first
	FROM (SELECT a.position, ` + opOutboxStateSQL + ` AS state FROM {schema}.outbox_aside AS a ORDER BY position` + operatordb.OverMost + `) AS a
), parked AS (
	SELECT count(*) AS n, count(*) > @most::bigint AS cut
	FROM (SELECT FROM {schema}.outbox_aside WHERE parked_at IS NOT NULL ORDER BY topic, key` + operatordb.OverMost + `) AS a
), due AS (
	SELECT count(*) AS n, count(*) > @most::bigint AS cut, min(greatest(due_at, scheduled_at)) AS oldest
	FROM (SELECT due_at, scheduled_at FROM {schema}.outbox_scheduled WHERE due_at <= now() ORDER BY due_at` + operatordb.OverMost + `) AS s
), scheduled AS (
	SELECT count(*) AS n, count(*) > @most::bigint AS cut
	FROM (SELECT FROM {schema}.outbox_scheduled WHERE due_at > now() ORDER BY due_at` + operatordb.OverMost + `) AS s
)
SELECT tail.n + CASE WHEN tail.cut THEN (SELECT max(position) FROM {schema}.outbox) - tail.reached ELSE 0 END
		+ filled.n + CASE WHEN filled.cut THEN (
			SELECT coalesce(sum(last - greatest(first - 1, filled.reached)), 0)::bigint FROM first_gaps WHERE last > filled.reached) ELSE 0 END
		+ ` + operatordb.OrEstimate("aside.n", "aside.cut", "outbox_aside", opOutboxStateSQL+` = 'pending'`) + `
		+ ` + operatordb.OrEstimate("due.n", "due.cut", "outbox_scheduled", `a.due_at <= now()`) + `,
	` + operatordb.OrEstimate("scheduled.n", "scheduled.cut", "outbox_scheduled", `a.due_at > now()`) + `,
	` + operatordb.OrEstimate("parked.n", "parked.cut", "outbox_aside", `a.parked_at IS NOT NULL`) + `,
	` + operatordb.OrEstimate("aside.held", "aside.cut", "outbox_aside", opOutboxStateSQL+` = 'held'`) + `,
	` + operatordb.OrEstimate("gaps.n", "gaps.cut", "outbox_gap", `true`) + `,
	array_remove(ARRAY[CASE WHEN tail.cut OR filled.cut OR gaps.cut OR aside.cut OR due.cut THEN 'pending' END,
		CASE WHEN scheduled.cut THEN 'scheduled' END, CASE WHEN parked.cut THEN 'parked' END,
		CASE WHEN aside.cut THEN 'held' END, CASE WHEN gaps.cut THEN 'gaps' END], NULL),
	greatest(extract(epoch FROM now() - least(tail.oldest, filled.oldest, due.oldest,
		(SELECT created_at FROM {schema}.outbox WHERE position = coalesce(aside.first, CASE WHEN aside.cut THEN (
			SELECT min(a.position) FROM ` + operatordb.Sample("outbox_aside") + ` WHERE ` + opOutboxStateSQL + ` = 'pending') END)))), 0)::float8,
	greatest(extract(epoch FROM now() - gaps.oldest), 0)::float8,
	CASE WHEN c.lease_until > now() THEN c.holder ELSE '' END, c.mark
FROM {schema}.outbox_cursor AS c, gaps, tail, filled, aside, parked, due, scheduled`

// Count counts up to most rows of each kind, and estimates where there are more.
func (o Operator) Count(ctx context.Context, most int64) (c Counts, err error) {
	err = o.DB.BoundedRow(ctx, opOutboxStatusSQL, pgx.NamedArgs{"most": most},
		&c.Pending, &c.Scheduled, &c.Parked, &c.Held, &c.Gaps, &c.Estimated, &c.OldestPendingSeconds, &c.OldestGapSeconds, &c.ActiveRelay, &c.Mark)
	return c, err
}
