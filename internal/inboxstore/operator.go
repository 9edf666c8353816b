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

// The state of the inbox_aside row a. One that waits for a pause to end, for its first turn or
// for its busy key is held and not failing. So is one that is having its turn.
const opInboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
	WHEN starts_with(a.waits_for, '` + pauseGates + `') OR (a.deferred OR a.waits_for <> 'key') AND a.reason = ''
		OR a.lease IS NOT NULL AND a.retry_at > now() THEN 'held'
	WHEN EXISTS (SELECT FROM {schema}.inbox_aside AS p WHERE p.consumer = a.consumer AND p.topic = a.topic AND p.key = a.key
		AND p.seq < a.seq) THEN 'held'
	ELSE 'retrying' END`

// Registered is a consumer, as it described itself when it last started.
type Registered struct {
	Name string
	Description
}

// A consumer that only calls Once or claim has never described itself, and is known
// only by its claims. Each step of the recursion jumps along the index inbox_age to the
// name before, so the cost is one probe for each name. It goes backwards in order to
// land on a consumer's newest claim, and not among those that cleanup has deleted.
const opConsumersSQL = `
WITH RECURSIVE claiming (consumer) AS (
	(SELECT consumer FROM {schema}.inbox WHERE greatest(event_time, applied_at) IS NOT NULL ORDER BY consumer DESC LIMIT 1)
	UNION ALL
	SELECT next.consumer FROM claiming AS last, LATERAL (
		SELECT consumer FROM {schema}.inbox WHERE greatest(event_time, applied_at) IS NOT NULL AND consumer < last.consumer
		ORDER BY consumer DESC LIMIT 1) AS next
)
SELECT consumer, topics, handled, ignored, coalesce(retention, '-1 second') FROM {schema}.inbox_consumer
UNION ALL
(SELECT consumer, '{}', '{}', '{}', '-1 second' FROM claiming AS c
	WHERE NOT EXISTS (SELECT FROM {schema}.inbox_consumer AS r WHERE r.consumer = c.consumer OFFSET 0) LIMIT 100)
ORDER BY consumer`

// Consumers lists the consumers that have ever run, by name. Of those that only
// claim it lists 100, in case a program has a name for each of its tenants.
func (o Operator) Consumers(ctx context.Context) ([]Registered, error) {
	return operatordb.Collect(ctx, o.DB.AlongIndexes(), opConsumersSQL, nil, func(c *Registered) []any {
		return []any{&c.Name, &c.Topics, &c.Handled, &c.Ignored, &c.Retention}
	})
}

// Counts is how many messages a consumer has aside and since when, and when it last took a new one.
type Counts struct {
	Parked, Retrying, Held int64
	// Estimated names the counts that are estimates, in lower case.
	Estimated                             []string
	ParkedSince, LastClaim, Now           time.Time
	OldestRetryingSeconds, OverdueSeconds float64
	UnfinishedReprocessSeconds            float64
}

const opDueSQL = `greatest(a.retry_at, CASE WHEN a.waits_for <> 'key' THEN (
	SELECT greatest(g.probe_at, CASE WHEN g.next_at > now() + interval '1 second' THEN g.next_at END)
	FROM {schema}.inbox_gate AS g WHERE (g.consumer, g.gate) = (a.consumer, a.waits_for)) END) AS retry_at`

// The gates of the consumer's types that are paused.
const opClosedByPauseSQL = `ARRAY(SELECT '` + pauseGates + `' || type FROM {schema}.inbox_pause WHERE consumer = @consumer)`

// Each part of the WITH reads up to @most rows, the oldest first. A message that keeps
// failing may be newer than a million held ones, so failing has an index of its own.
//
// A held row that no other row holds has its turn: outside a pause, it is due. At a gate
// that is no sooner than an open breaker's next probe, or the next start at a slow rate.
//
// The index of claims has the later of their two times, so a message dated in the
// future stays on top of it. The second probe looks below such messages.
var opInboxStatusSQL = `
WITH parked AS (
	SELECT count(*) AS n, count(*) > @most::bigint AS cut, min(parked_at) AS since
	FROM (SELECT parked_at FROM {schema}.inbox_aside
		WHERE consumer = @consumer AND seq > 0 AND parked_at IS NOT NULL ORDER BY seq` + operatordb.OverMost + `) AS a
), waiting AS (
	SELECT count(*) FILTER (WHERE state = 'retrying') AS retrying, count(*) FILTER (WHERE state = 'held') AS held,
		count(*) > @most::bigint AS cut, min(retry_at) FILTER (WHERE state = 'retrying' OR its_turn) AS due
	FROM (SELECT ` + opDueSQL + `, waits_for <> 'key' AND waits_for <> ALL (` + opClosedByPauseSQL + `) OR deferred AND waits_for IS NULL AS its_turn,
			` + opInboxStateSQL + ` AS state FROM {schema}.inbox_aside AS a
		WHERE consumer = @consumer AND seq > 0 AND parked_at IS NULL ORDER BY seq` + operatordb.OverMost + `) AS a
), failing AS (
	SELECT count(*) AS n, min(since) FILTER (WHERE NOT unstarted) AS since, min(since) FILTER (WHERE unstarted) AS unstarted_since, min(retry_at) AS due
	FROM (SELECT ` + opDueSQL + `, coalesce(restarted_at, stored_at) AS since, ` + opWaitingHeadSQL + ` AS unstarted,
			` + opInboxStateSQL + ` AS state FROM {schema}.inbox_aside AS a
		WHERE consumer = @consumer AND seq > 0 AND parked_at IS NULL AND reason <> '' ORDER BY seq` + operatordb.OverMost + `) AS a
	WHERE state = 'retrying'
)
SELECT ` + operatordb.OrEstimate("parked.n", "parked.cut", "inbox_aside", `a.consumer = @consumer AND a.parked_at IS NOT NULL`) + `,
	` + operatordb.OrEstimate("waiting.retrying, failing.n", "waiting.cut", "inbox_aside", `a.consumer = @consumer AND `+opInboxStateSQL+` = 'retrying'`) + `,
	` + operatordb.OrEstimate("waiting.held", "waiting.cut", "inbox_aside", `a.consumer = @consumer AND `+opInboxStateSQL+` = 'held'`) + `,
	CASE WHEN parked.cut THEN '{parked}'::text[] ELSE '{}' END || CASE WHEN waiting.cut THEN '{retrying, held}'::text[] ELSE '{}' END,
	parked.since,
	(SELECT max(i.applied_at) FROM (VALUES ('infinity'), (now())) AS upto(latest), LATERAL (
		SELECT applied_at FROM {schema}.inbox WHERE consumer = @consumer AND greatest(event_time, applied_at) <= upto.latest
		ORDER BY greatest(event_time, applied_at) DESC LIMIT 1) AS i),
	now(), greatest(extract(epoch FROM now() - failing.since), 0)::float8,
	extract(epoch FROM now() - least(waiting.due, failing.due, now()))::float8,
	greatest(extract(epoch FROM now() - failing.unstarted_since), 0)::float8
FROM parked, waiting, failing`

// Count counts up to most of a consumer's messages of each kind, and estimates where there are more.
func (o Operator) Count(ctx context.Context, consumer string, most int64) (c Counts, err error) {
	err = o.DB.AlongIndexes().Row(ctx, opInboxStatusSQL, pgx.NamedArgs{"consumer": consumer, "most": most},
		&c.Parked, &c.Retrying, &c.Held, &c.Estimated, operatordb.Time(&c.ParkedSince), operatordb.Time(&c.LastClaim), operatordb.Time(&c.Now),
		&c.OldestRetryingSeconds, &c.OverdueSeconds, &c.UnfinishedReprocessSeconds)
	return c, err
}

const opReadsAnOutboxSQL = `SELECT EXISTS (SELECT FROM {schema}.inbox_cursor WHERE consumer = @consumer::text AND lease_until > now())`

// ReadsAnOutbox reports whether the consumer is reading an outbox itself just now.
func (o Operator) ReadsAnOutbox(ctx context.Context, consumer string) (reads bool, err error) {
	err = o.DB.Row(ctx, opReadsAnOutboxSQL, pgx.NamedArgs{"consumer": consumer}, &reads)
	return reads, err
}
