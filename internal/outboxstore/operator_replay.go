package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/wire"
)

// opWindowRows bounds memory and the length of each transaction.
const opWindowRows = 10_000

// Window is the chosen events in one stretch of the log. It leaves out copies, so
// a replay of an event that was replayed before makes one more copy, in the original's order.
type Window struct {
	db   operatordb.DB
	args pgx.NamedArgs
	// Done is the share of the walk that lies behind once this window is dealt with.
	Done float64
}

const opInRangeSQL = `o.created_at >= coalesce(@since::timestamptz, '-infinity') AND o.created_at < coalesce(@until::timestamptz, 'infinity')
		AND ` + wire.NotBlank + ` AND ` + opOutboxChosenSQL

// Adding 0 stops the planner from walking the whole primary key for the first
// match, where the index on the time or the biz ID finds it.
const opBoundsSQL = `SELECT coalesce(min(o.position + 0) - 1, 0), coalesce(max(o.position + 0), 0) FROM {schema}.outbox AS o WHERE ` + opInRangeSQL

const opWindowEndSQL = `
	SELECT least(@last::bigint,
		(SELECT position FROM {schema}.outbox WHERE position > @after::bigint ORDER BY position OFFSET @window::int - 1 LIMIT 1))`

// Walk calls visit for each window that may hold a chosen event that was enqueued
// from since to before until. Either may be zero. It never meets the rows that are
// appended meanwhile.
func (o Operator) Walk(ctx context.Context, sel operatordb.Selector, since, until time.Time, visit func(Window) error) error {
	args := sel.Args(pgx.NamedArgs{"since": zeronull.Timestamptz(since), "until": zeronull.Timestamptz(until), "window": opWindowRows})
	var before, last int64
	if err := o.DB.Row(ctx, opBoundsSQL, args, &before, &last); err != nil {
		return err
	}
	for through := before; through < last; {
		args["after"], args["last"] = through, last
		if err := o.DB.Row(ctx, opWindowEndSQL, args, &through); err != nil {
			return err
		}
		args["through"] = through
		if err := visit(Window{o.DB, args, float64(through-before) / float64(last-before)}); err != nil {
			return err
		}
	}
	return nil
}

// Published is an event that has gone out, without its headers and payload.
type Published struct {
	operatordb.Message
	Position int64
}

const opPublishedEventsSQL = `
	SELECT o.* FROM (
		SELECT position, id, created_at, source, type, biz_id, occurrence, topic, key, octet_length(payload)
		FROM {schema}.outbox WHERE position > @after::bigint AND position <= @through::bigint OFFSET 0
	) AS o
	WHERE ` + opInRangeSQL + ` AND (@topics::text[] IS NULL OR o.topic = ANY (@topics))
		AND NOT ` + opCopySQL + ` AND ` + opPublishedSQL + ` ORDER BY o.position`

// Published returns, in order, the window's published events of some topics, or of all for nil.
func (w Window) Published(ctx context.Context, topics []string) ([]Published, error) {
	w.args["topics"] = topics
	return operatordb.Collect(ctx, w.db, opPublishedEventsSQL, w.args, func(e *Published) []any {
		return []any{&e.Position, &e.ID, operatordb.Time(&e.Time), &e.Source, &e.Type, &e.BizID, &e.Occurrence, &e.Topic, &e.Key, &e.Bytes}
	})
}

const opLastSentSQL = `
	SELECT (
		SELECT CASE WHEN bool_and(` + opPublishedSQL + `) THEN max(` + opPublishedAtSQL + `) END
		FROM {schema}.outbox AS o WHERE o.biz_id = e.biz_id AND o.id = e.id
			AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id))
	FROM unnest(@biz_ids::text[], @ids::text[]) WITH ORDINALITY AS e(biz_id, id, n) ORDER BY n`

// LastSent says when each event last went out. The time is zero while a copy of it is still to go.
func (o Operator) LastSent(ctx context.Context, events []Published) ([]time.Time, error) {
	var bizIDs, ids []string
	for _, e := range events {
		bizIDs, ids = append(bizIDs, e.BizID), append(ids, e.ID)
	}
	return operatordb.Collect(ctx, o.DB, opLastSentSQL, pgx.NamedArgs{"biz_ids": bizIDs, "ids": ids},
		func(t *time.Time) []any { return []any{operatordb.Time(t)} })
}

const opBodySQL = `
	SELECT coalesce(headers - '` + wire.Tombstone + `', '{}') || jsonb_strip_nulls(jsonb_build_object('content-type', nullif(content_type, ''))),
		` + opTombstoneSQL + `, CASE WHEN NOT ` + opTombstoneSQL + ` THEN payload END
	FROM {schema}.outbox WHERE position = @position::bigint`

// ReadBody fills in the event's Headers, Tombstone and Payload.
func (o Operator) ReadBody(ctx context.Context, e *Published) error {
	return o.DB.Row(ctx, opBodySQL, pgx.NamedArgs{"position": e.Position}, &e.Headers, &e.Tombstone, &e.Payload)
}

// A copy keeps the event's ID, identity and time. It takes its position after
// the sort, as PostgreSQL computes a column's default last.
const opAppendCopiesSQL = `
	WITH copied AS (
		INSERT INTO {schema}.outbox (created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
		SELECT created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
		FROM {schema}.outbox AS o WHERE position = ANY (@positions::bigint[]) AND ` + wire.NotBlank + ` ORDER BY position
		RETURNING 1
	) SELECT count(*) FROM copied`

// AppendCopies appends a copy of each event, in one transaction, and returns how many.
func (o Operator) AppendCopies(ctx context.Context, positions []int64) (int64, error) {
	return o.DB.Change(ctx, opAppendCopiesSQL, pgx.NamedArgs{"positions": positions})
}
