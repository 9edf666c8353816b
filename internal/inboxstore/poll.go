package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
)

const (
	// PageSize is the most due rows that one poll reads, and the most that it lets through gates.
	PageSize = 1000
	// sweptKeys is how many keys with held rows a poll looks over, once a second.
	sweptKeys = 50
)

// Poll is what a running consumer needs to know about once a second.
type Poll struct {
	// Due lists keys whose oldest row may run now. The next one may after NextDue.
	Due     []Key
	NextDue time.Duration
	// More says that a page was full, so that the next poll will find more.
	More bool
	// Now is the database's time.
	Now time.Time
	// Paused lists the paused types in order. An empty one stands for the whole consumer.
	Paused []string
	// Intercepts has the identities that an operator wants parked, with the reasons.
	Intercepts map[identity.Parts]string
}

// PollCursor is where the last poll left off. Its zero value is the start.
type PollCursor struct {
	// TakingTurns has the stored types whose turn gates the caller keeps, and polls leave alone.
	TakingTurns []string

	dueAt  time.Time
	dueSeq int64
	// dueUntil is when the first page was read, and ends the last. Otherwise rows that
	// keep failing would fill page after page, and polls would never start over.
	dueUntil time.Time

	sweptTo Key
	sweptAt time.Time
}

// The statements that change waits_for find their rows first, and then lock them
// by ctid. They skip any that is locked, so a poll never waits for a handler.
const (
	// Nothing that a poll writes is worth a wait for the disk or the standby.
	pollStartSQL = `SELECT current_setting('transaction_read_only')::boolean, set_config('synchronous_commit', 'off', true), clock_timestamp(),
		ARRAY(SELECT type FROM {schema}.inbox_pause WHERE consumer = $1 ORDER BY type),
		(extract(epoch FROM least(now() + interval '1 hour', (SELECT retry_at FROM {schema}.inbox_aside
			WHERE consumer = $1 AND parked_at IS NULL AND waits_for IS NULL AND retry_at > now() ORDER BY retry_at LIMIT 1)) - now()) * 1e9)::bigint`

	// Lets rows through the gates that are no longer closed: those of pauses that have ended,
	// and the turn gates of types whose policy has gone. In a rolling update another instance
	// may still have that policy, so such a row is left to it for a minute.
	//
	// It jumps over the gates that the caller keeps. Their names begin with one of $3, which end in ", and # is the next character.
	openGatesSQL = `WITH RECURSIVE gate AS (
			SELECT '' COLLATE "C" AS name, NULL::text COLLATE "C" AS kept
			UNION ALL
			SELECT next.waits_for, (SELECT start FROM unnest($3::text[]) AS start WHERE starts_with(next.waits_for, start)) FROM gate, LATERAL (
				SELECT waits_for FROM {schema}.inbox_aside
				WHERE consumer = $1 AND waits_for <> 'key' AND parked_at IS NULL AND waits_for > coalesce(left(gate.kept, -1) || '#', gate.name)
				ORDER BY waits_for LIMIT 1) AS next
		)
		UPDATE {schema}.inbox_aside SET waits_for = NULL, own_gate = nullif(own_gate, waits_for), lease = NULL WHERE ctid = ANY (ARRAY(
			SELECT a.ctid FROM gate, LATERAL (
				SELECT ctid FROM {schema}.inbox_aside
				WHERE consumer = $1 AND waits_for <> 'key' AND parked_at IS NULL AND waits_for = gate.name
					AND retry_at <= now() - CASE WHEN starts_with(gate.name, '` + turnGates + `') THEN interval '1 minute' ELSE interval '0' END
				LIMIT $2 FOR UPDATE SKIP LOCKED
			) AS a
			WHERE gate.name <> '' AND gate.kept IS NULL
				AND gate.name <> ALL (ARRAY(SELECT '` + pauseGates + `' || type FROM {schema}.inbox_pause WHERE consumer = $1))
			LIMIT $2))`

	// A row can be left waiting for a key that has no older row: if it was stored or
	// marked while another transaction was deleting that row, the trigger did not see
	// it. This goes round the keys with held rows, a few at a time, to find such rows.
	sweepSQL = `WITH RECURSIVE swept AS (
			SELECT $2::text COLLATE "C" AS topic, $3::text COLLATE "C" AS key, 0 AS n
			UNION ALL
			SELECT next.topic, next.key, n + 1 FROM swept, LATERAL (
				SELECT a.topic, a.key FROM {schema}.inbox_aside AS a
				WHERE a.consumer = $1 AND a.waits_for = 'key' AND (a.topic, a.key) > (swept.topic, swept.key) ORDER BY a.topic, a.key LIMIT 1
			) AS next WHERE n < $4
		), released AS (
			UPDATE {schema}.inbox_aside SET waits_for = NULL WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}.inbox_aside WHERE ctid = ANY (ARRAY(
				SELECT oldest.ctid FROM swept, LATERAL (
					SELECT a.ctid, a.waits_for FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = ($1, swept.topic, swept.key) ORDER BY a.seq LIMIT 1
				) AS oldest WHERE oldest.waits_for = 'key'
			)) FOR UPDATE SKIP LOCKED))
		)
		SELECT coalesce(max(topic) FILTER (WHERE n = $4), ''), coalesce(max(key) FILTER (WHERE n = $4), '') FROM swept`

	// Reads a page of the rows that seem due, and marks those that are behind another.
	dueSQL = `WITH page AS MATERIALIZED (
			SELECT p.*, (SELECT true FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = ($1, p.topic, p.key) AND a.seq < p.seq
				ORDER BY a.seq DESC LIMIT 1) IS NOT NULL AS behind
			FROM (SELECT ctid AS place, topic, key, retry_at, seq FROM {schema}.inbox_aside
				WHERE consumer = $1 AND parked_at IS NULL AND waits_for IS NULL
					AND (retry_at, seq) > (coalesce(nullif($2::timestamptz, 'infinity'), '-infinity'), $3::bigint) AND retry_at <= least(now(), $5::timestamptz)
				ORDER BY retry_at, seq LIMIT $4) AS p
		), marked AS (
			UPDATE {schema}.inbox_aside SET waits_for = 'key' WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.inbox_aside WHERE ctid = ANY (ARRAY(SELECT place FROM page WHERE behind)) FOR UPDATE SKIP LOCKED))
		)
		SELECT topic, key, greatest(retry_at, 'epoch'), seq, behind, least(now(), $5) FROM page`

	interceptsSQL = `SELECT source, type, biz_id, occurrence, reason FROM {schema}.inbox_intercept WHERE consumer = $1`

	// For a message that was claimed before its intercept was read.
	lateInterceptsSQL = `WITH late AS (
			DELETE FROM {schema}.inbox_intercept AS x USING {schema}.inbox AS i
			WHERE x.consumer = $1 AND (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (x.biz_id, x.consumer, x.source, x.type, x.occurrence)
			RETURNING x.*
		)
		UPDATE {schema}.inbox_aside AS a SET parked_at = coalesce(a.parked_at, now()), reason = late.reason FROM late
		WHERE (a.biz_id, a.consumer, a.source, a.type, a.occurrence) = (late.biz_id, late.consumer, late.source, late.type, late.occurrence)`

	reportLimitsSQL = `INSERT INTO {schema}.inbox_limit AS l (consumer, setting, topic, key, expires_at)
		SELECT $1, *, now() + interval '5 seconds' FROM unnest($2::text[], $3::text[], $4::text[]) ORDER BY 2, 3, 4
		ON CONFLICT ON CONSTRAINT inbox_limit_pkey
		DO UPDATE SET expires_at = excluded.expires_at, since = CASE WHEN l.expires_at > now() THEN l.since ELSE now() END`

	dropExpiredLimitsSQL = `DELETE FROM {schema}.inbox_limit WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.inbox_limit WHERE consumer = $1 AND expires_at < now() FOR UPDATE SKIP LOCKED))`
)

// Poll reads what operators have asked for and, if wantDue is set, the next page of
// due keys. It tells operators of the limits that are reached, for the next five
// seconds, and parks any intercepted message that is aside already.
//
// It fails on a read-only server, so that even an idle consumer goes looking for the primary.
func (c *Consumer) Poll(ctx context.Context, cursor *PollCursor, wantDue bool, reached []Limit) (Poll, error) {
	var (
		p      = Poll{Intercepts: map[identity.Parts]string{}}
		id     identity.Parts
		reason string
	)
	trip := indexedTrip()
	trip.Queue(c.schema.SQL(pollStartSQL), c.name).QueryRow(func(row pgx.Row) error {
		var readOnly bool
		if err := row.Scan(&readOnly, nil, &p.Now, &p.Paused, (*int64)(&p.NextDue)); err != nil || !readOnly {
			return err
		}
		return session.ErrReadOnly
	})
	session.ScanEach(trip.Queue(c.schema.SQL(interceptsSQL), c.name), []any{&id.Source, &id.Type, &id.BizID, &id.Occurrence, &reason},
		func() { p.Intercepts[id] = reason })
	next := *cursor
	if wantDue {
		c.queueDue(trip, &next, &p)
	}
	c.queueLimits(trip, reached)
	if err := c.send(ctx, trip); err != nil {
		return p, err
	}
	if *cursor = next; len(p.Intercepts) == 0 {
		return p, nil
	}
	trip = ownTrip()
	trip.Queue(c.schema.SQL(lateInterceptsSQL), c.name)
	return p, c.send(ctx, trip)
}

func (c *Consumer) queueDue(trip *pgx.Batch, cursor *PollCursor, p *Poll) {
	kept := []string{}
	for _, typ := range cursor.TakingTurns {
		kept = append(kept, TurnGate(typ, ""))
	}
	trip.Queue(c.schema.SQL(openGatesSQL), c.name, PageSize, kept).Exec(func(tag pgconn.CommandTag) error {
		p.More = tag.RowsAffected() >= PageSize
		return nil
	})
	if time.Since(cursor.sweptAt) >= time.Second {
		cursor.sweptAt = time.Now()
		session.Scan(trip.Queue(c.schema.SQL(sweepSQL), c.name, cursor.sweptTo.Topic, cursor.sweptTo.Key, sweptKeys), &cursor.sweptTo.Topic, &cursor.sweptTo.Key)
	}

	var (
		key          Key
		dueAt, until time.Time
		seq          int64
		behind       bool
		read         int
	)
	due := trip.Queue(c.schema.SQL(dueSQL), c.name, timeOrInfinity(cursor.dueAt), cursor.dueSeq, PageSize, timeOrInfinity(cursor.dueUntil))
	// Only a full page is followed by another. After any other, polls start over.
	cursor.dueAt, cursor.dueSeq, cursor.dueUntil = time.Time{}, 0, time.Time{}
	session.ScanEach(due, []any{&key.Topic, &key.Key, &dueAt, &seq, &behind, &until}, func() {
		if !behind {
			p.Due = append(p.Due, key)
		}
		if read++; read == PageSize {
			cursor.dueAt, cursor.dueSeq, cursor.dueUntil, p.More = dueAt, seq, until, true
		}
	})
}

func (c *Consumer) queueLimits(trip *pgx.Batch, reached []Limit) {
	if len(reached) == 0 {
		return
	}
	var settings, topics, keys []string
	for _, l := range reached {
		settings, topics, keys = append(settings, l.Setting), append(topics, l.Topic), append(keys, l.Key)
	}
	trip.Queue(c.schema.SQL(reportLimitsSQL), c.name, settings, topics, keys)
	trip.Queue(c.schema.SQL(dropExpiredLimitsSQL), c.name)
}
