package outboxstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// When the event was parked or else enqueued.
const opAsideSinceSQL = `coalesce(a.parked_at, o.created_at)`

// The row a of outbox_aside, with its event o, matches a Selector but for its Group.
const opFailureChosenSQL = `o.position = a.position AND ` + opOutboxChosenSQL + ` AND (@error::text = '' OR strpos(a.reason, @error) > 0)
	AND (@since::timestamptz IS NULL OR ` + opAsideSinceSQL + ` >= @since) AND (@until::timestamptz IS NULL OR ` + opAsideSinceSQL + ` < @until)`

const opInBatchSQL = operatordb.InBatch + ` AND ` + opFailureChosenSQL

const opEntriesSQL = `SELECT a.seq, o.type, a.reason, o.biz_id, ` + opAsideSinceSQL + ` FROM {schema}.outbox_aside AS a, {schema}.outbox AS o
	WHERE ` + opFailureChosenSQL + ` AND ` + operatordb.InSpan

// Entries returns a span of the chosen events that are aside.
func (o Operator) Entries(ctx context.Context, sel operatordb.Selector, span operatordb.Span) ([]operatordb.Entry, error) {
	return o.DB.Entries(ctx, opEntriesSQL, sel, span)
}

const opListSQL = `
	SELECT state, '', id, source, type, biz_id, occurrence, topic, key, created_at, reason, 0, parked_at, NULL::timestamptz,
		false, '', 0, ` + opTombstoneSQL + `, octet_length(payload),
		CASE WHEN @bodies::boolean THEN ARRAY(
			SELECT convert_to(part, 'UTF8')
			FROM jsonb_each_text(CASE WHEN jsonb_typeof(headers) = 'object' THEN headers - '` + wire.Tombstone + `' ELSE '{}' END
				|| jsonb_strip_nulls(jsonb_build_object('content-type', nullif(content_type, '')))) AS h,
				unnest(ARRAY[h.key, coalesce(h.value, '')]) AS part) END,
		CASE WHEN @bodies::boolean AND NOT ` + opTombstoneSQL + ` THEN payload END,
		false, coalesce(first_id, ''), coalesce(first_biz_id, ''), 0
	FROM (
		SELECT o.*, a.reason, a.parked_at, a.seq, ` + opOutboxStateSQL + ` AS state
		FROM {schema}.outbox_aside AS a, {schema}.outbox AS o WHERE ` + opInBatchSQL + ` ORDER BY a.seq OFFSET 0
	) AS chosen LEFT JOIN LATERAL (
		SELECT f.id, f.biz_id FROM {schema}.outbox AS f WHERE chosen.state = 'held' AND f.position = (
			SELECT p.position FROM {schema}.outbox_aside AS p WHERE (p.topic, p.key) = (chosen.topic, chosen.key) ORDER BY p.seq LIMIT 1)
		OFFSET 0
	) AS first(first_id, first_biz_id) ON true
	ORDER BY seq`

// List returns a batch of events.
func (o Operator) List(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, bodies bool) ([]operatordb.Message, error) {
	return o.DB.AlongIndexes().Messages(ctx, opListSQL, b.Args(sel, pgx.NamedArgs{"bodies": bodies}))
}

const opRetrySQL = `
	WITH changed AS (
		UPDATE {schema}.outbox_aside AS a SET parked_at = NULL FROM {schema}.outbox AS o
		WHERE a.parked_at IS NOT NULL AND ` + opInBatchSQL + ` RETURNING 1
	) SELECT count(*) FROM changed`

// Retry hands a batch of parked events back to the relay. Unlike an inbox's, it
// never needs force: consumers drop an event that is sent twice.
func (o Operator) Retry(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by string, _ bool) (int64, error) {
	return o.DB.AskedBy(by).AlongIndexes().Change(ctx, opRetrySQL, b.Args(sel, nil))
}

const opUnpassedSQL = `SELECT count(*) FROM {schema}.outbox_aside AS a, {schema}.outbox AS o WHERE ` + opInBatchSQL + ` AND NOT ` + opPassedSQL

const opDiscardSQL = `
	WITH gone AS (
		DELETE FROM {schema}.outbox_aside AS a USING {schema}.outbox AS o
		WHERE ` + opInBatchSQL + ` AND ` + opPassedSQL + `
		RETURNING o.position, o.id, o.biz_id, o.topic, o.key
	), recorded AS (
		INSERT INTO {schema}.outbox_discarded (position, id, biz_id, topic, key, discarded_by, reason)
		SELECT *, @by::text, @reason::text FROM gone ON CONFLICT DO NOTHING
	) SELECT count(*) FROM gone`

// Discard gives up a batch of events.
//
// It first waits for the stored cursor to pass them, which a running relay does
// within a moment. Until then, a relay that starts would read a discarded event
// again and send it.
func (o Operator) Discard(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by, reason string) (int64, error) {
	db, args := o.DB.AlongIndexes(), b.Args(sel, pgx.NamedArgs{"by": by, "reason": reason})
	for deadline := time.Now().Add(5 * time.Second); ; {
		var ahead int64
		switch err := db.Row(ctx, opUnpassedSQL, args, &ahead); {
		case err != nil:
			return 0, err
		case ahead == 0:
			return db.Change(ctx, opDiscardSQL, args)
		case time.Now().After(deadline):
			return 0, fmt.Errorf("%d of the events cannot be discarded yet, because the cursor has not passed them: let a relay run, then discard again", ahead)
		case !pace.Sleep(ctx, 100*time.Millisecond):
			return 0, ctx.Err()
		}
	}
}

const opLockCursorSQL = `SELECT FROM {schema}.outbox_cursor FOR UPDATE`

// A parked event is always the first of its key. Ending the term makes the
// active relay start again from what is stored. Events that it has not passed
// are taken only while no relay is active, because one may have sent them.
const opParkSQL = `
	WITH fence AS (
		UPDATE {schema}.outbox_cursor SET term = term + 1 RETURNING lease_until < now() AS idle
	), changed AS (
		UPDATE {schema}.outbox_aside AS a SET parked_at = now(), reason = @reason FROM {schema}.outbox AS o
		WHERE EXISTS (SELECT FROM fence) AND o.position = a.position AND a.parked_at IS NULL AND ` + opOutboxChosenSQL + `
			AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = a.topic AND p.key = a.key AND p.seq < a.seq)
		RETURNING 1
	), added AS (
		INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at)
		SELECT position, topic, key, @reason, now() FROM {schema}.outbox AS o
		WHERE (SELECT idle FROM fence) AND ` + opOutboxChosenSQL + ` AND position IN (
				SELECT min(position) FROM {schema}.outbox AS o
				WHERE position > least((SELECT mark FROM {schema}.outbox_cursor), (SELECT min(first) - 1 FROM {schema}.outbox_gap))
					AND NOT ` + opPassedSQL + ` GROUP BY topic, key)
			AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = o.topic AND p.key = o.key)
		RETURNING 1
	) SELECT (SELECT count(*) FROM changed) + (SELECT count(*) FROM added)`

// Park parks those of the chosen events that are the first unpublished one of their key.
func (o Operator) Park(ctx context.Context, sel operatordb.Selector, reason string) (int64, error) {
	return o.DB.Change(ctx, opParkSQL, sel.Args(pgx.NamedArgs{"reason": reason}), opLockCursorSQL)
}

const opParkedSinceSQL = `
	SELECT min(parked_at) FROM (SELECT parked_at FROM {schema}.outbox_aside WHERE seq > 0 AND parked_at IS NOT NULL ORDER BY seq LIMIT 1000) AS a`

// ParkedSince returns when the first of the oldest parked events was parked.
func (o Operator) ParkedSince(ctx context.Context) (since time.Time, err error) {
	err = o.DB.AlongIndexes().Row(ctx, opParkedSinceSQL, nil, operatordb.Time(&since))
	return since, err
}
