package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/session"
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

const opEndsSQL = `SELECT coalesce(min(position) - 1, 0), coalesce(max(position), 0) FROM {schema}.outbox`

// ends returns the position before the log's first row, and that of its last.
func (o Operator) ends(ctx context.Context) (before, last int64, err error) {
	err = o.DB.Row(ctx, opEndsSQL, nil, &before, &last)
	return before, last, err
}

// Bounds is like ends, for a stretch of the log that has all the chosen events.
// That is the whole log where no index helps, or where the time range holds more
// events than the role's statement_timeout lets one statement read.
func (o Operator) Bounds(ctx context.Context, sel operatordb.Selector, since, until time.Time) (before, last int64, err error) {
	if sel.BizID != "" || !since.IsZero() || !until.IsZero() {
		err = o.DB.Row(ctx, opBoundsSQL, rangeArgs(sel, since, until), &before, &last)
		if session.Code(err) != pgerrcode.QueryCanceled {
			return before, last, err
		}
	}
	return o.ends(ctx)
}

func rangeArgs(sel operatordb.Selector, since, until time.Time) pgx.NamedArgs {
	return sel.Args(pgx.NamedArgs{"since": zeronull.Timestamptz(since), "until": zeronull.Timestamptz(until)})
}

const opWindowEndSQL = `
	SELECT least(@last::bigint,
		(SELECT position FROM {schema}.outbox WHERE position > @after::bigint ORDER BY position OFFSET @window::int - 1 LIMIT 1))`

// Walk calls visit for each window that may hold a chosen event that was enqueued
// from since to before until. Either may be zero. It never meets the rows that are
// appended meanwhile.
func (o Operator) Walk(ctx context.Context, sel operatordb.Selector, since, until time.Time, visit func(Window) error) error {
	before, last, err := o.Bounds(ctx, sel, since, until)
	if err != nil {
		return err
	}
	return o.walk(ctx, rangeArgs(sel, since, until), before, last, visit)
}

// WalkFrom is Walk for all the chosen events after a position.
func (o Operator) WalkFrom(ctx context.Context, sel operatordb.Selector, before int64, visit func(Window) error) error {
	_, last, err := o.ends(ctx)
	if err != nil {
		return err
	}
	return o.walk(ctx, rangeArgs(sel, time.Time{}, time.Time{}), before, last, visit)
}

func (o Operator) walk(ctx context.Context, args pgx.NamedArgs, before, last int64, visit func(Window) error) error {
	args["window"] = opWindowRows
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

const opPublishedColumnsSQL = `position, id, created_at, source, type, biz_id, occurrence, topic, key, octet_length(payload)`

func (e *Published) fields() []any {
	return []any{&e.Position, &e.ID, operatordb.Time(&e.Time), &e.Source, &e.Type, &e.BizID, &e.Occurrence, &e.Topic, &e.Key, &e.Bytes}
}

// An event's later rows were appended by a replay or a repair. The rows of a biz ID
// are read once, however many events share it. IS TRUE has them hashed, not joined.
const opOriginalsSQL = `
	WITH chosen AS MATERIALIZED (
		SELECT o.* FROM (
			SELECT ` + opPublishedColumnsSQL + ` FROM {schema}.outbox WHERE position > @after::bigint AND position <= @through::bigint OFFSET 0
		) AS o WHERE ` + opInRangeSQL + ` AND (@topics::text[] IS NULL OR o.topic = ANY (@topics))
	)
	SELECT * FROM chosen AS o WHERE (id IN (
		SELECT e.id FROM (SELECT DISTINCT biz_id FROM chosen) AS b, LATERAL (
			SELECT id FROM {schema}.outbox WHERE biz_id = b.biz_id AND position + 0 <= @after::bigint OFFSET 0) AS e
	)) IS NOT TRUE AND (position IN (SELECT min(position) FROM chosen GROUP BY biz_id, id)) IS TRUE`

const opPublishedEventsSQL = opOriginalsSQL + ` AND ` + opPublishedSQL + ` ORDER BY position`

// Published returns, in order, the window's published events of some topics, or of all for nil.
func (w Window) Published(ctx context.Context, topics []string) ([]Published, error) {
	w.args["topics"] = topics
	return operatordb.Collect(ctx, w.db, opPublishedEventsSQL, w.args, (*Published).fields)
}

// Replayable is Published for all topics, and with the events that only readers get.
func (w Window) Replayable(ctx context.Context) ([]Published, error) {
	w.args["topics"] = []string(nil)
	return operatordb.Collect(ctx, w.db, opOriginalsSQL+` AND (`+opPublishedSQL+` OR `+opOnlyForReadersSQL+`) ORDER BY position`, w.args, (*Published).fields)
}

// Originals is Published, but with the events that are not known to have gone out.
// The relay records that a moment after a consumer may have applied them.
func (w Window) Originals(ctx context.Context, topics []string) ([]Published, error) {
	w.args["topics"] = topics
	return operatordb.Collect(ctx, w.db, opOriginalsSQL+` ORDER BY position`, w.args, (*Published).fields)
}

const opOldestSQL = `
	SELECT position, created_at FROM (SELECT * FROM {schema}.outbox AS o WHERE ` + wire.NotBlank + ` ORDER BY position LIMIT 10000) AS o
	WHERE ` + notSpared + ` ORDER BY position LIMIT 1`

// FirstKept returns the position and the time of the first row that retention has still
// to reach. The position is 1 if it has removed nothing, and 0 if that is not known.
func (o Operator) FirstKept(ctx context.Context) (position int64, at time.Time, err error) {
	err = o.DB.Row(ctx, opOldestSQL, nil, &position, operatordb.Time(&at))
	return position, at, err
}

const opEventsSQL = `SELECT ` + wire.Columns + ` FROM {schema}.outbox AS o WHERE position = ANY (@positions::bigint[]) AND ` + wire.NotBlank + ` ORDER BY position`

// ReadEvents passes the whole rows of events to each, in order and a few megabytes
// at a time. It leaves out those that are gone.
func (o Operator) ReadEvents(ctx context.Context, events []Published, each func([]wire.Event) error) error {
	for len(events) > 0 {
		var positions []int64
		for bytes := 0; len(events) > 0 && len(positions) < 500 && bytes < 4<<20; events = events[1:] {
			positions, bytes = append(positions, events[0].Position), bytes+events[0].Bytes
		}
		batch, err := operatordb.Collect(ctx, o.DB, opEventsSQL, pgx.NamedArgs{"positions": positions}, (*wire.Event).Fields)
		if err == nil {
			err = each(batch)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

const opLastSentSQL = `
	SELECT (
		SELECT CASE WHEN bool_and(` + opPublishedSQL + `) THEN max(` + opPublishedAtSQL + `) END
		FROM {schema}.outbox AS o WHERE o.biz_id = e.biz_id AND o.id = e.id
			AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id))
	FROM unnest(@biz_ids::text[], @ids::text[]) WITH ORDINALITY AS e(biz_id, id, n) ORDER BY n`

// LastSent says when each event last went out. The time is zero while a copy of it is still to go.
func (o Operator) LastSent(ctx context.Context, events []Published) ([]time.Time, error) {
	return operatordb.Collect(ctx, o.DB, opLastSentSQL, eventArgs(events), func(t *time.Time) []any { return []any{operatordb.Time(t)} })
}

const opLastPositionsSQL = `
	SELECT (SELECT coalesce(max(o.position + 0), 0) FROM {schema}.outbox AS o WHERE o.biz_id = e.biz_id AND o.id = e.id)
	FROM unnest(@biz_ids::text[], @ids::text[]) WITH ORDINALITY AS e(biz_id, id, n) ORDER BY n`

// LastPositions returns the position of each event's newest copy, or its own.
func (o Operator) LastPositions(ctx context.Context, events []Published) ([]int64, error) {
	return operatordb.Collect(ctx, o.DB, opLastPositionsSQL, eventArgs(events), func(position *int64) []any { return []any{position} })
}

func eventArgs(events []Published) pgx.NamedArgs {
	var bizIDs, ids []string
	for _, e := range events {
		bizIDs, ids = append(bizIDs, e.BizID), append(ids, e.ID)
	}
	return pgx.NamedArgs{"biz_ids": bizIDs, "ids": ids}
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
	return o.DB.Change(ctx, opAppendCopiesSQL, pgx.NamedArgs{"positions": positions}, operatordb.LockForCopying)
}
