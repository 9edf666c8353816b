package admin

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

// Status is the state of the outbox and of its consumers. The first four
// counts come from one snapshot, and no event is in two of them.
type Status struct {
	// Pending events are due and not yet published: the backlog.
	Pending int64 `json:"pending"`
	// Scheduled events are not yet due.
	Scheduled int64 `json:"scheduled"`
	// Parked events wait for an operator.
	Parked int64 `json:"parked"`
	// Held events wait behind a parked event of their key.
	Held int64 `json:"held"`
	// OldestPendingSeconds is how long the oldest pending event has been due.
	// A replayed event counts from when it was first enqueued.
	OldestPendingSeconds float64 `json:"oldest_pending_seconds"`

	// ActiveRelay names the holder of the lease, and is empty if nobody holds it.
	ActiveRelay string `json:"active_relay"`
	// Mark is the highest position that the relay has dealt with.
	Mark int64 `json:"mark"`

	// Gaps counts the ranges of positions below Mark that are not yet seen.
	// They delay no other event.
	Gaps             int64   `json:"gaps"`
	OldestGapSeconds float64 `json:"oldest_gap_seconds"`
	// GapHolders are up to ten transactions that keep gaps open.
	GapHolders []Transaction `json:"gap_holders"`

	Consumers []ConsumerStatus `json:"consumers"`

	// Anomalies wait for an operator to deal with them and clear them.
	Anomalies []AnomalyGroup `json:"anomalies"`
}

// Transaction is an open transaction. PostgreSQL shows the State and Seconds of
// another role's only to members of pg_read_all_stats.
type Transaction struct {
	// PID is 0 for a prepared transaction.
	PID         int     `json:"pid"`
	Database    string  `json:"database"`
	User        string  `json:"user"`
	Application string  `json:"application"`
	State       string  `json:"state"`
	Seconds     float64 `json:"seconds"`
	// Enqueued says that it has written to this outbox. Any other transaction
	// only delays the proof that a gap will never fill.
	Enqueued bool `json:"enqueued"`
}

// ConsumerStatus is the state of one inbox.
type ConsumerStatus struct {
	Name     string   `json:"name"`
	Database string   `json:"database"`
	Topics   []string `json:"topics"`
	// Parked messages wait for an operator, Retrying ones for their next
	// attempt, and Held ones behind either.
	Parked   int64 `json:"parked"`
	Retrying int64 `json:"retrying"`
	Held     int64 `json:"held"`
	// LastClaim is when the consumer last took a new message.
	LastClaim time.Time `json:"last_claim,omitzero"`
	// Lag counts the messages at the broker that are not yet acknowledged, and
	// LagSeconds is the age of the oldest. Where LagUnknown gives a reason, both are 0.
	Lag        int64   `json:"lag"`
	LagSeconds float64 `json:"lag_seconds"`
	LagUnknown string  `json:"lag_unknown,omitempty"`
}

// An event may be set aside before the cursor has passed it. It counts as aside.
const outboxStatusSQL = `
WITH unread AS (
	SELECT count(*) AS n, min(o.created_at) AS oldest
	FROM (
		(SELECT position, created_at FROM {schema}.outbox
			WHERE position > (SELECT mark FROM {schema}.outbox_cursor) ORDER BY position LIMIT @most::bigint)
		UNION ALL
		(SELECT f.* FROM {schema}.outbox_gap AS g, LATERAL (
			SELECT position, created_at FROM {schema}.outbox WHERE position BETWEEN g.first AND g.last OFFSET 0) AS f
			LIMIT @most::bigint)
	) AS o
	WHERE NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position)
), aside AS (
	SELECT count(*) FILTER (WHERE state = 'held') AS held, count(*) FILTER (WHERE state = 'pending') AS n,
		min(position) FILTER (WHERE state = 'pending') AS first
	FROM (SELECT a.position, ` + outboxStateSQL + ` AS state FROM {schema}.outbox_aside AS a LIMIT @most::bigint) AS a
), due AS (
	SELECT count(*) AS n, min(greatest(due_at, scheduled_at)) AS oldest
	FROM (SELECT due_at, scheduled_at FROM {schema}.outbox_scheduled WHERE due_at <= now() LIMIT @most::bigint) AS s
), gaps AS (
	SELECT count(*) AS n, min(opened_at) AS oldest FROM (SELECT opened_at FROM {schema}.outbox_gap LIMIT @most::bigint) AS g
)
SELECT unread.n + aside.n + due.n,
	(SELECT count(*) FROM (SELECT FROM {schema}.outbox_scheduled WHERE due_at > now() LIMIT @most::bigint) AS s),
	(SELECT count(*) FROM (SELECT FROM {schema}.outbox_aside WHERE parked_at IS NOT NULL LIMIT @most::bigint) AS a),
	aside.held,
	greatest(extract(epoch FROM now() - least(unread.oldest, due.oldest,
		(SELECT created_at FROM {schema}.outbox WHERE position = aside.first))), 0)::float8,
	CASE WHEN c.lease_until > now() THEN c.holder ELSE '' END, c.mark,
	gaps.n, greatest(extract(epoch FROM now() - gaps.oldest), 0)::float8
FROM {schema}.outbox_cursor AS c, unread, aside, due, gaps`

// A writer of the outbox holds a lock on it until it ends, and every role may
// see locks. The statements' text is left out: it may hold secrets.
const gapHoldersSQL = `
WITH writers AS (
	SELECT pid FROM pg_locks WHERE mode = 'RowExclusiveLock' AND relation = '{schema}.outbox'::regclass
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)
SELECT coalesce(pid, 0), coalesce(s.datname::text, ''), coalesce(s.usename::text, ''), coalesce(s.application_name, ''),
	coalesce(s.state, ''), greatest(extract(epoch FROM now() - s.xact_start), 0)::float8, w.enqueued IS NOT NULL
FROM (SELECT *, true AS enqueued FROM writers) AS w
FULL JOIN (SELECT * FROM pg_stat_activity WHERE backend_xid IS NOT NULL) AS s USING (pid)
WHERE s.xact_start IS NULL OR s.xact_start <= (SELECT max(opened_at) FROM {schema}.outbox_gap)
ORDER BY w.enqueued NULLS LAST, age(s.backend_xid) DESC
LIMIT 10`

// The index has the later of a claim's two times, so a message dated in the
// future stays on top of it. The second probe looks below such messages.
const inboxStatusSQL = `
SELECT (SELECT count(*) FROM (SELECT FROM {schema}.inbox_aside
		WHERE consumer = @consumer AND parked_at IS NOT NULL LIMIT @most::bigint) AS p),
	count(*) FILTER (WHERE state = 'retrying'), count(*) FILTER (WHERE state = 'held'),
	(SELECT max(i.applied_at) FROM (VALUES ('infinity'), (now())) AS upto(latest), LATERAL (
		SELECT applied_at FROM {schema}.inbox WHERE consumer = @consumer AND greatest(event_time, applied_at) <= upto.latest
		ORDER BY greatest(event_time, applied_at) DESC LIMIT 1) AS i)
FROM (SELECT ` + inboxStateSQL + ` AS state FROM {schema}.inbox_aside AS a WHERE consumer = @consumer LIMIT @most::bigint) AS a`

// Status counts all but mismatches exactly, so it takes longer as the backlog
// grows. Published events cost nothing.
//
// A broker that does not answer is no error: see
// ConsumerStatus.LagUnknown. Where a consumer's database cannot be read, the rest
// comes with an error that matches [ErrPartial].
func (a *Admin) Status(ctx context.Context) (Status, error) {
	s, _, err := a.readStatus(ctx, math.MaxInt64, true)
	a.addLags(ctx, s.Consumers)
	return s, err
}

// databaseStatus is what Doctor needs: no anomalies, and nothing from the broker.
func (a *Admin) databaseStatus(ctx context.Context, most int64) (Status, time.Duration, error) {
	return a.readStatus(ctx, most, false)
}

// readStatus stops each count at most rows. It also returns how long the
// counts took, without the wait for consumers' databases that did not answer.
func (a *Admin) readStatus(ctx context.Context, most int64, withAnomalies bool) (s Status, cost time.Duration, err error) {
	began := time.Now()
	s = Status{GapHolders: []Transaction{}, Consumers: []ConsumerStatus{}, Anomalies: []AnomalyGroup{}}
	err = a.own.row(ctx, outboxStatusSQL, pgx.NamedArgs{"most": most},
		&s.Pending, &s.Scheduled, &s.Parked, &s.Held, &s.OldestPendingSeconds, &s.ActiveRelay, &s.Mark, &s.Gaps, &s.OldestGapSeconds)
	if err == nil && s.Gaps > 0 {
		s.GapHolders, err = collect(ctx, a.own, gapHoldersSQL, nil, func(t *Transaction) []any {
			return []any{&t.PID, &t.Database, &t.User, &t.Application, &t.State, &t.Seconds, &t.Enqueued}
		})
	}
	if err != nil {
		return Status{}, time.Since(began), err
	}
	type inboxes struct {
		statuses  []ConsumerStatus
		anomalies []AnomalyGroup
		finished  time.Time
	}
	databases, err := gather(ctx, a, func(ctx context.Context, db store, consumers []consumer) (inboxes, error) {
		statuses, err := inboxStatuses(ctx, consumers, most)
		var anomalies []AnomalyGroup
		if err == nil && withAnomalies {
			anomalies, err = a.anomalyGroups(ctx, db)
		}
		return inboxes{statuses, anomalies, time.Now()}, err
	})
	if failed(err) {
		return Status{}, time.Since(began), err
	}
	for _, d := range databases {
		s.Consumers, cost = append(s.Consumers, d.statuses...), max(cost, d.finished.Sub(began))
		s.Anomalies = append(s.Anomalies, d.anomalies...)
	}
	return s, cost, err
}

func inboxStatuses(ctx context.Context, consumers []consumer, most int64) ([]ConsumerStatus, error) {
	statuses := make([]ConsumerStatus, len(consumers))
	for i, c := range consumers {
		one := &statuses[i]
		one.Name, one.Database, one.Topics = c.name, c.database, c.topics
		args := pgx.NamedArgs{"consumer": c.name, "most": most}
		if err := c.row(ctx, inboxStatusSQL, args, &one.Parked, &one.Retrying, &one.Held, instant{&one.LastClaim}); err != nil {
			return nil, err
		}
	}
	return statuses, nil
}

func (a *Admin) addLags(ctx context.Context, consumers []ConsumerStatus) {
	var asking sync.WaitGroup
	for i := range consumers {
		asking.Go(func() { a.addLag(ctx, &consumers[i]) })
	}
	asking.Wait()
}

func (a *Admin) addLag(ctx context.Context, c *ConsumerStatus) {
	if a.kafka == nil {
		c.LagUnknown = "no broker is given"
		return
	}
	lags, err := a.lags(ctx, c.Name, c.Topics)
	if err != nil {
		c.LagUnknown = err.Error()
		return
	}
	for _, l := range lags {
		c.Lag += l.messages
		c.LagSeconds = max(c.LagSeconds, l.age.Seconds())
	}
}
