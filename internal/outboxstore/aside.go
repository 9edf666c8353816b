package outboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// This and asideKeysSQL jump through an index from one value to the next, where
// DISTINCT would read every row.
const asideTopicsSQL = `
	WITH RECURSIVE found(topic) AS (
		(SELECT topic FROM {schema}.outbox_aside ORDER BY topic LIMIT 1)
		UNION ALL
		SELECT (SELECT topic FROM {schema}.outbox_aside WHERE topic > found.topic ORDER BY topic LIMIT 1)
		FROM found WHERE topic IS NOT NULL
	)
	SELECT topic FROM found WHERE topic IS NOT NULL`

// AsideTopics lists the topics that have events set aside.
func (s *Store) AsideTopics(ctx context.Context) (topics []string, err error) {
	var topic string
	_, err = s.readPrimary(ctx, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(asideTopicsSQL)), []any{&topic}, func() { topics = append(topics, topic) })
	})
	return topics, err
}

const asideKeysSQL = `
	WITH RECURSIVE found(key) AS (
		(SELECT key FROM {schema}.outbox_aside WHERE topic = $1 ORDER BY key LIMIT 1)
		UNION ALL
		SELECT (SELECT key FROM {schema}.outbox_aside WHERE topic = $1 AND key > found.key ORDER BY key LIMIT 1)
		FROM found WHERE key IS NOT NULL
	)
	SELECT key FROM found WHERE key IS NOT NULL LIMIT $2::bigint`

// AsideKeys lists up to limit keys of a topic that have events set aside. A
// failover cannot bring back the events of a key that it leaves out.
func (s *Store) AsideKeys(ctx context.Context, topic string, limit int) (keys []string, err error) {
	var key string
	err = s.readDurable(ctx, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(asideKeysSQL), topic, limit), []any{&key}, func() { keys = append(keys, key) })
	})
	return keys, err
}

// The scan is bounded on both sides. Otherwise, for a key without rows, it would run
// on through the dead index entries of other keys until it found a live one.
//
// Only the index by key has this order, so with noSortSQL the planner has no other
// choice. With = for BETWEEN, the index by topic would have it too, and stale
// statistics could have all of a topic's rows read for each key.
const firstAsideSQL = `
	SELECT k.key, a.parked_at IS NOT NULL FROM unnest($2::text[]) AS k(key), LATERAL (
		SELECT parked_at FROM {schema}.outbox_aside AS a
		WHERE a.topic = $1::text AND a.key BETWEEN k.key AND k.key ORDER BY a.key, a.seq LIMIT 1
	) AS a`

const noSortSQL = `SELECT set_config('enable_sort', 'off', true)`

// FirstAside returns those of a topic's keys that have events set aside, each with
// whether its first is parked. A failover cannot bring back those of another key.
func (s *Store) FirstAside(ctx context.Context, topic string, keys []string) (map[string]bool, error) {
	found := map[string]bool{}
	var key string
	var parked bool
	return found, s.readDurable(ctx, func(b *pgx.Batch) {
		b.Queue(noSortSQL)
		session.ScanEach(b.Queue(s.schema.SQL(firstAsideSQL), topic, keys), []any{&key, &parked}, func() { found[key] = parked })
	})
}

// The term is checked but not locked, so that finding nothing writes nothing. A term
// that begins during this statement needs none of the rows that it sees: each term
// starts with a pass over all that is set aside.
const takeUnparkedSQL = `
	WITH taken AS (
		DELETE FROM {schema}.outbox_unparked
		WHERE EXISTS (SELECT FROM {schema}.outbox_cursor WHERE holder = $1 AND term = $2) RETURNING topic
	)
	SELECT DISTINCT topic FROM taken`

// TakeUnparked lists the topics in which parked events were retried or discarded since the last call.
func (l *Lease) TakeUnparked(ctx context.Context) (topics []string, err error) {
	var topic string
	err = l.store.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(l.store.schema.SQL(takeUnparkedSQL), l.holder, l.Term), []any{&topic}, func() { topics = append(topics, topic) })
	})
	return topics, err
}

// A row is free to go if its key's oldest row is on this page and is not parked.
// An oldest row on an earlier page has failed there, and must not be overtaken.
// Comparing rows, not columns, leaves the planner one index for each step.
const asidePageSQL = `
	WITH page AS MATERIALIZED (
		SELECT seq, position, key FROM {schema}.outbox_aside
		WHERE (topic, seq) > ($1::text, $2::bigint) AND topic <= $1::text ORDER BY topic, seq LIMIT $3::bigint
	), keys AS MATERIALIZED (
		SELECT key, array_agg(seq) AS seqs, array_agg(position) AS positions, (
			SELECT a.seq > $2::bigint AND a.parked_at IS NULL FROM {schema}.outbox_aside AS a
			WHERE (a.topic, a.key) >= ($1::text, page.key) ORDER BY a.topic, a.key, a.seq LIMIT 1
		) AS free
		FROM page GROUP BY key
	)
	SELECT r.seq, r.position, CASE WHEN free THEN key ELSE '' END, free,
		coalesce((SELECT ` + eventSize + ` FROM {schema}.outbox AS o WHERE free AND o.position = r.position), 0)
	FROM keys, unnest(seqs, positions) AS r(seq, position) ORDER BY r.seq`

// AsideRow is an event's row in outbox_aside.
type AsideRow struct {
	Seq, Position int64
	Key           string
}

// AsidePage is a stretch of a topic's rows in outbox_aside.
type AsidePage struct {
	// Free lists the events that may be sent, in order.
	Free []AsideRow
	// Next is where the next page begins, unless this is the Last.
	Next int64
	Last bool
}

// ReadAside returns the page that begins at from, which is 0 for the first.
// The page that begins with a certain row is the one from its Seq less 1.
//
// An operator's retry or discard frees events. If they were sent and a failover
// then undid the discard, they would have overtaken a parked event. So ReadAside
// returns only once the synchronous standby has what it read.
func (s *Store) ReadAside(ctx context.Context, topic string, from int64, limit Limit) (AsidePage, error) {
	page := AsidePage{Next: from}
	var row AsideRow
	var free bool
	var size, bytes, rows int
	err := s.readDurable(ctx, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(asidePageSQL), topic, from, limit.Events), []any{&row.Seq, &row.Position, &row.Key, &free, &size}, func() {
			if bytes >= limit.Bytes {
				return
			}
			page.Next, bytes, rows = row.Seq, bytes+size, rows+1
			if free {
				page.Free = append(page.Free, row)
			}
		})
	})
	page.Last = rows < limit.Events && bytes < limit.Bytes
	return page, err
}

const eventsAtSQL = `
	SELECT ` + wire.Columns + ` FROM {schema}.outbox AS o WHERE o.position = ANY ($1::bigint[])`

// EventsAt passes the events at some positions to each, in any order. each must
// copy what its argument points to.
func (s *Store) EventsAt(ctx context.Context, positions []int64, each func(*wire.Event)) error {
	var row wire.Event
	_, err := s.readPrimary(ctx, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(eventsAtSQL), positions), row.Fields(), func() { each(&row) })
	})
	return err
}

// A relay that crashes between this write and its next checkpoint leaves an event
// that is set aside and will be read again. Hence ON CONFLICT.
const setAsideSQL = `
	WITH ` + inTerm + `, added AS (
		INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at)
		SELECT position, $3::text, key, reason, CASE WHEN reason <> '' THEN now() END
		FROM unnest($4::bigint[], $5::text[], $6::text[]) WITH ORDINALITY AS e(position, key, reason, n)
		WHERE EXISTS (SELECT FROM in_term) ORDER BY n
		ON CONFLICT (position) DO NOTHING RETURNING seq
	)
	SELECT EXISTS (SELECT FROM in_term), coalesce((SELECT min(seq) - 1 FROM added), 0)`

// SetAside adds events to outbox_aside, in order. Each has a position, a key and
// a reason, and is parked unless its reason is empty. It returns where a page begins
// that has the first new row, or 0 if all the events were there already.
func (l *Lease) SetAside(ctx context.Context, topic string, positions []int64, keys, reasons []string) (from int64, err error) {
	var held bool
	err = l.store.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(l.store.schema.SQL(setAsideSQL), l.holder, l.Term, topic, positions, keys, reasons), &held, &from)
	})
	if err == nil && !held {
		return 0, ErrLeaseLost
	}
	return from, err
}

const settleAsideSQL = `
	WITH ` + inTerm + `, sent AS (
		DELETE FROM {schema}.outbox_aside WHERE position = ANY ($3::bigint[]) AND EXISTS (SELECT FROM in_term)
		RETURNING position
	), published AS (
		INSERT INTO {schema}.outbox_published (position, late) SELECT position, true FROM sent
		ON CONFLICT (late, position) DO UPDATE SET published_at = excluded.published_at
	), parked AS (
		UPDATE {schema}.outbox_aside
		SET parked_at = now(), reason = ($5::text[])[array_position($4::bigint[], position)]
		WHERE position = ANY ($4::bigint[]) AND EXISTS (SELECT FROM in_term)
	)
	SELECT EXISTS (SELECT FROM in_term)`

// SettleAside removes from outbox_aside the events that are done, and parks those
// that were rejected, each for its reason.
func (l *Lease) SettleAside(ctx context.Context, done, rejected []int64, reasons []string) error {
	// A nil slice would be sent as NULL.
	return l.writeInTerm(ctx, settleAsideSQL, append([]int64{}, done...), append([]int64{}, rejected...), append([]string{}, reasons...))
}
