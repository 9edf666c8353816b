package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/wire"
)

// These bound memory and the length of each transaction: how many rows of the
// log one statement covers, and after how many bytes of payload a copy commits.
const (
	window    = 10_000
	copyBytes = 16 << 20
)

// ReplayOptions chooses published events to send again.
type ReplayOptions struct {
	// Selector narrows the events. Its Consumer stays empty: every consumer of
	// a topic gets the replay.
	Selector
	// Since and Until bound the time at which the events were enqueued; Until
	// is exclusive. Either may be zero.
	Since, Until time.Time
	// DryRun changes nothing.
	DryRun bool
	// Progress, if set, is told the share of the work that is done, from 0 to 1.
	Progress func(done float64)
}

// The originals of the chosen events, within one window. A replay of an event
// that has been replayed before makes one more copy, in the original's order.
const (
	inRangeSQL = `o.created_at >= coalesce(@since::timestamptz, '-infinity') AND o.created_at < coalesce(@until::timestamptz, 'infinity')
		AND ` + wire.NotBlank + ` AND ` + outboxChosenSQL
	originalsSQL = `FROM (
			SELECT position, id, created_at, source, type, biz_id, occurrence, topic, key, octet_length(payload) AS bytes
			FROM {schema}.outbox WHERE position > @after::bigint AND position <= @through::bigint OFFSET 0
		) AS o WHERE ` + inRangeSQL + ` AND NOT ` + copySQL
	replayableSQL = `SELECT o.position, o.bytes ` + originalsSQL + ` AND ` + publishedSQL + ` ORDER BY o.position`
)

// Adding 0 stops the planner from walking the whole primary key for the first
// match, where the index on the time or the biz ID finds it.
const boundsSQL = `SELECT coalesce(min(o.position + 0) - 1, 0), coalesce(max(o.position + 0), 0) FROM {schema}.outbox AS o WHERE ` + inRangeSQL

const windowEndSQL = `
	SELECT least(@last::bigint,
		(SELECT position FROM {schema}.outbox WHERE position > @after::bigint ORDER BY position OFFSET @window::int - 1 LIMIT 1))`

// A copy keeps the event's ID, identity and time. It takes its position after
// the sort, as PostgreSQL computes a column's default last.
const appendCopiesSQL = `
	WITH copied AS (
		INSERT INTO {schema}.outbox (created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
		SELECT created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
		FROM {schema}.outbox AS o WHERE position = ANY (@positions::bigint[]) AND ` + wire.NotBlank + ` ORDER BY position
		RETURNING 1
	) SELECT count(*) FROM copied`

// Replay appends a copy of each chosen event to the outbox, in the original
// order, for the active relay to send, and returns how many. It takes only
// events that have been published and that retention has kept. After an error
// the count says how far it got; running it again is harmless.
//
// A copy has the event's ID, identity and time, so a consumer skips what it has
// claimed. For one that has not, Replay sets aside the promise of order: the
// copy arrives after newer events of its key.
func (a *Admin) Replay(ctx context.Context, r ReplayOptions) (replayed int64, err error) {
	if r.Consumer != "" {
		return 0, invalid("a replay goes to every consumer of its topics: leave the consumer out, or reconcile that consumer with repair")
	}
	if r.Since.IsZero() && r.Until.IsZero() {
		if err := r.deliberate(); err != nil {
			return 0, err
		}
	}
	err = a.walk(ctx, r, func(args pgx.NamedArgs) error {
		events, err := collect(ctx, a.own, replayableSQL, args, func(e *event) []any { return []any{&e.position, &e.Bytes} })
		if err != nil {
			return err
		}
		n := int64(len(events))
		if !r.DryRun {
			n, err = a.appendCopies(ctx, events)
		}
		replayed += n
		return err
	})
	return replayed, err
}

// walk calls visit with the arguments of originalsSQL, for each window that may
// hold a chosen event. It never meets the rows that are appended meanwhile.
func (a *Admin) walk(ctx context.Context, r ReplayOptions, visit func(pgx.NamedArgs) error) error {
	if !r.Until.IsZero() && !r.Since.Before(r.Until) {
		return invalid("the time range is empty: since (%s) must be before until (%s)", r.Since.Format(time.RFC3339), r.Until.Format(time.RFC3339))
	}
	args, err := r.args()
	if err != nil {
		return err
	}
	args["since"], args["until"], args["window"] = orNull(r.Since), orNull(r.Until), window
	var before, last int64
	if err := a.own.row(ctx, boundsSQL, args, &before, &last); err != nil {
		return err
	}
	for through := before; through < last; {
		args["after"], args["last"] = through, last
		if err := a.own.row(ctx, windowEndSQL, args, &through); err != nil {
			return err
		}
		args["through"] = through
		if err := visit(args); err != nil {
			return err
		}
		if r.Progress != nil {
			r.Progress(float64(through-before) / float64(last-before))
		}
	}
	return nil
}

func orNull(t time.Time) any {
	if t.IsZero() {
		return nil
	}
	return t
}

func (a *Admin) appendCopies(ctx context.Context, events []event) (copied int64, err error) {
	for len(events) > 0 {
		// A copy has an old time, so below the mark it would pass for published.
		if faults, err := sequenceFaults(ctx, a.own, false); err != nil {
			return copied, err
		} else if len(faults) > 0 {
			return copied, fmt.Errorf("%s: %s", faults[0].Detail, faults[0].Fix)
		}
		var positions []int64
		for bytes := 0; len(events) > 0 && bytes < copyBytes; events = events[1:] {
			positions, bytes = append(positions, events[0].position), bytes+events[0].Bytes
		}
		n, err := a.own.change(ctx, appendCopiesSQL, pgx.NamedArgs{"positions": positions})
		if err != nil {
			return copied, err
		}
		copied += n
	}
	return copied, nil
}
