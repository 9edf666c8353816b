package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	maxListed = 10_000
	maxNote   = 1000
)

// side is the statements for the outbox or for an inbox. Each one that changes
// rows returns how many.
type side struct{ list, retry, discard, park string }

var outboxSide = side{
	list: `
		SELECT state, '', id, source, type, biz_id, occurrence, topic, key, created_at, reason, 0, parked_at, NULL::timestamptz,
			false, '', 0, ` + tombstoneSQL + `, octet_length(payload),
			CASE WHEN @bodies::boolean THEN ARRAY(
				SELECT convert_to(part, 'UTF8')
				FROM jsonb_each_text(CASE WHEN jsonb_typeof(headers) = 'object' THEN headers - '` + wire.Tombstone + `' ELSE '{}' END
					|| jsonb_strip_nulls(jsonb_build_object('content-type', nullif(content_type, '')))) AS h,
					unnest(ARRAY[h.key, coalesce(h.value, '')]) AS part) END,
			CASE WHEN @bodies::boolean AND NOT ` + tombstoneSQL + ` THEN payload END
		FROM (
			SELECT o.*, a.reason, a.parked_at, a.seq, ` + outboxStateSQL + ` AS state
			FROM {schema}.outbox_aside AS a JOIN {schema}.outbox AS o USING (position)
			WHERE ` + outboxChosenSQL + ` ORDER BY a.parked_at IS NULL, a.seq LIMIT @limit::int
		) AS chosen ORDER BY parked_at IS NULL, seq`,
	retry: `
		WITH changed AS (
			UPDATE {schema}.outbox_aside AS a SET parked_at = NULL FROM {schema}.outbox AS o
			WHERE o.position = a.position AND a.parked_at IS NOT NULL AND ` + outboxChosenSQL + ` RETURNING 1
		) SELECT count(*) FROM changed`,
	discard: `
		WITH gone AS (
			DELETE FROM {schema}.outbox_aside AS a USING {schema}.outbox AS o
			WHERE ` + discardableSQL + ` AND ` + passedSQL + `
			RETURNING o.position, o.id, o.biz_id, o.topic, o.key
		), recorded AS (
			INSERT INTO {schema}.outbox_discarded (position, id, biz_id, topic, key, discarded_by, reason)
			SELECT *, @by::text, @reason::text FROM gone ON CONFLICT DO NOTHING
		) SELECT count(*) FROM gone`,
	// A parked event is always the first of its key. Ending the term makes the
	// active relay start again from what is stored. Events that it has not passed
	// are taken only while no relay is active, because one may have sent them.
	park: `
		WITH fence AS (
			UPDATE {schema}.outbox_cursor SET term = term + 1 RETURNING lease_until < now() AS idle
		), changed AS (
			UPDATE {schema}.outbox_aside AS a SET parked_at = now(), reason = @reason FROM {schema}.outbox AS o
			WHERE EXISTS (SELECT FROM fence) AND o.position = a.position AND a.parked_at IS NULL AND ` + outboxChosenSQL + `
				AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = a.topic AND p.key = a.key AND p.seq < a.seq)
			RETURNING 1
		), added AS (
			INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at)
			SELECT position, topic, key, @reason, now() FROM {schema}.outbox AS o
			WHERE (SELECT idle FROM fence) AND ` + outboxChosenSQL + ` AND position IN (
					SELECT min(position) FROM {schema}.outbox AS o
					WHERE position > least((SELECT mark FROM {schema}.outbox_cursor), (SELECT min(first) - 1 FROM {schema}.outbox_gap))
						AND NOT ` + passedSQL + ` GROUP BY topic, key)
				AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = o.topic AND p.key = o.key)
			RETURNING 1
		) SELECT (SELECT count(*) FROM changed) + (SELECT count(*) FROM added)`,
}

const (
	lockCursorSQL  = `SELECT FROM {schema}.outbox_cursor FOR UPDATE`
	discardableSQL = `o.position = a.position AND (a.parked_at IS NOT NULL OR @waiting::boolean) AND ` + outboxChosenSQL
	unpassedSQL    = `SELECT count(*) FROM {schema}.outbox_aside AS a, {schema}.outbox AS o WHERE ` + discardableSQL + ` AND NOT ` + passedSQL
)

var inboxSide = side{
	list: `
		SELECT state, consumer, message_id, source, type, biz_id, occurrence, topic, key, event_time, reason, attempts, parked_at,
			CASE WHEN state = 'retrying' THEN retry_at END, unprovable, origin,
			coalesce(seq, 0), seq IS NOT NULL AND payload IS NULL, coalesce(octet_length(payload), 0),
			CASE WHEN @bodies::boolean THEN headers END, CASE WHEN @bodies::boolean THEN payload END
		FROM (
			(SELECT ` + inboxStateSQL + ` AS state, consumer, message_id, source, type, biz_id, occurrence, topic, key, event_time,
				reason, attempts, parked_at, retry_at, unprovable AND NOT forced AS unprovable, origin, headers, payload, seq
			FROM {schema}.inbox_aside AS a WHERE ` + inboxChosenSQL + ` ORDER BY parked_at IS NULL, seq LIMIT @limit::int)
			UNION ALL
			SELECT 'intercepted', consumer, '', source, type, biz_id, occurrence, '', '', NULL, reason, 0, NULL, NULL, false, '', NULL, NULL, NULL
			FROM {schema}.inbox_intercept AS a WHERE ` + interceptChosenSQL + `
		) AS chosen ORDER BY parked_at IS NULL, seq LIMIT @limit::int`,
	retry: `
		WITH changed AS (
			UPDATE {schema}.inbox_aside AS a SET parked_at = NULL, attempts = 0, retry_at = now(), forced = forced OR @force::boolean
			WHERE ` + inboxChosenSQL + ` AND (NOT unprovable OR forced OR @force::boolean) AND ` + inboxStateSQL + ` <> 'held'
			RETURNING 1
		), withdrawn AS (
			DELETE FROM {schema}.inbox_intercept AS a WHERE ` + interceptChosenSQL + ` RETURNING 1
		) SELECT (SELECT count(*) FROM changed) + (SELECT count(*) FROM withdrawn)`,
	// Only the claim keeps a redelivery out, so one that was deleted is made anew.
	// For a mismatch it gets that payload's hash: the first payload, should it come
	// again, is then reported as a mismatch and not dropped as a duplicate.
	discard: `
		WITH gone AS (
			DELETE FROM {schema}.inbox_aside AS a WHERE (parked_at IS NOT NULL OR @waiting::boolean) AND ` + inboxChosenSQL + `
			RETURNING seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, event_time, unprovable,
				clock_timestamp() AS discarded_at
		), recorded AS (
			INSERT INTO {schema}.inbox_discarded
				(seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, failure, discarded_by, reason, discarded_at)
			SELECT seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, @by::text, @reason::text, discarded_at FROM gone
		), claimed AS (
			INSERT INTO {schema}.inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, applied_at, payload_hash)
			SELECT biz_id, consumer, source, type, occurrence, message_id, coalesce(event_time, discarded_at), discarded_at,
				(SELECT m.payload_hash FROM {schema}.inbox_mismatch AS m WHERE g.unprovable AND m.parked
					AND (m.biz_id, m.consumer, m.source, m.type, m.occurrence, m.message_id)
						= (g.biz_id, g.consumer, g.source, g.type, g.occurrence, g.message_id) LIMIT 1)
			FROM (SELECT DISTINCT ON (biz_id, source, type, occurrence) * FROM gone ORDER BY biz_id, source, type, occurrence, seq) AS g
			ON CONFLICT DO NOTHING
		) SELECT count(*) FROM gone`,
	// A held message is parked only by name: it is stopped already.
	park: `
		WITH changed AS (
			UPDATE {schema}.inbox_aside AS a SET parked_at = now(), reason = @reason
			WHERE ` + inboxChosenSQL + ` AND parked_at IS NULL AND (@id <> '' OR @biz_id <> '' OR @seq <> 0 OR ` + inboxStateSQL + ` = 'retrying')
			RETURNING 1
		) SELECT count(*) FROM changed`,
}

const interceptSQL = `
	WITH added AS (
		INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id, occurrence, reason)
		SELECT @consumer::text, @source::text, @type::text, @biz_id::text, @occurrence::text, @reason::text
		WHERE NOT EXISTS (SELECT FROM {schema}.inbox
			WHERE (biz_id, consumer, source, type, occurrence) = (@biz_id, @consumer, @source, @type, @occurrence))
			AND NOT EXISTS (SELECT FROM {schema}.inbox_aside
				WHERE (biz_id, consumer, source, type, occurrence) = (@biz_id, @consumer, @source, @type, @occurrence))
		ON CONFLICT ON CONSTRAINT inbox_intercept_pkey DO UPDATE SET reason = excluded.reason
		RETURNING 1
	) SELECT count(*) FROM added`

// choice is a Selector, resolved to a database and its statements.
type choice struct {
	store
	side
	args pgx.NamedArgs
}

func (a *Admin) choose(ctx context.Context, sel Selector, justLooks bool) (choice, error) {
	args, err := sel.args()
	if err != nil || sel.Consumer == "" {
		return choice{a.own, outboxSide, args}, err
	}
	c, err := a.consumer(ctx, sel.Consumer, justLooks)
	args["consumer"] = c.name
	return choice{c.store, inboxSide, args}, err
}

func (a *Admin) chooseToChange(ctx context.Context, sel Selector) (choice, error) {
	if err := sel.deliberate(); err != nil {
		return choice{}, err
	}
	return a.choose(ctx, sel, false)
}

func checkLimit(limit int) error {
	if limit < 1 || limit > maxListed {
		return invalid("limit %d is out of range: give 1 to %d", limit, maxListed)
	}
	return nil
}

// Parked lists up to limit (at most 10,000) of the chosen messages that are set
// aside, without their payloads: the parked ones first, each group oldest first.
func (a *Admin) Parked(ctx context.Context, sel Selector, limit int) ([]Message, error) {
	if err := checkLimit(limit); err != nil {
		return nil, err
	}
	return a.list(ctx, sel, limit, false)
}

// Show returns the first message that Parked would list, with its Headers and Payload.
func (a *Admin) Show(ctx context.Context, sel Selector) (m Message, found bool, err error) {
	first, err := a.list(ctx, sel, 1, true)
	if err != nil || len(first) == 0 {
		return Message{}, false, err
	}
	return first[0], true, nil
}

func (a *Admin) list(ctx context.Context, sel Selector, limit int, bodies bool) ([]Message, error) {
	c, err := a.choose(ctx, sel, true)
	if err != nil {
		return nil, err
	}
	c.args["limit"], c.args["bodies"] = limit, bodies
	messages := []Message{}
	err = c.query(ctx, c.list, c.args, func(rows pgx.Rows) error {
		var m Message
		var headers [][]byte
		err := rows.Scan(&m.State, &m.Consumer, &m.ID, &m.Source, &m.Type, &m.BizID, &m.Occurrence, &m.Topic, &m.Key, instant{&m.Time},
			&m.Reason, &m.Attempts, instant{&m.ParkedAt}, instant{&m.RetryAt}, &m.Unprovable, &m.Origin,
			&m.Seq, &m.Tombstone, &m.Bytes, &headers, &m.Payload)
		if len(headers) > 0 {
			m.Headers = map[string]string{}
		}
		for ; len(headers) >= 2; headers = headers[2:] {
			m.Headers[string(headers[0])] = string(headers[1])
		}
		messages = append(messages, m)
		return err
	})
	return messages, err
}

// RetryOptions says how far a retry may go.
type RetryOptions struct {
	// Force also takes the Unprovable messages, which sets aside the promise that
	// they are applied only once.
	Force bool
}

// Retry gives the chosen parked messages a fresh start, and returns how many.
// Each runs in its key's order, and then the ones held behind it. In an inbox it
// also cuts short the wait of retrying messages and withdraws interceptions.
func (a *Admin) Retry(ctx context.Context, sel Selector, r RetryOptions) (int64, error) {
	c, err := a.chooseToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	c.args["force"] = r.Force
	return c.change(ctx, c.retry, c.args)
}

// DiscardOptions is the decision to give messages up. It is kept with the time.
type DiscardOptions struct {
	// By and Reason are required.
	By, Reason string
	// Waiting also takes the held, pending and retrying messages that are
	// chosen. Without it they are taken only by their ID or Seq.
	Waiting bool
}

// Discard gives up the chosen parked messages for good, and returns how many.
// The ones held behind them then go ahead.
//
// It sets aside the promise that every committed event is delivered. In an inbox
// it leaves a claim, even where that had been deleted, so a replay of the message is
// a duplicate. In the outbox, an event that is not parked may be on its way to the
// broker already.
func (a *Admin) Discard(ctx context.Context, sel Selector, d DiscardOptions) (int64, error) {
	by, reason := note(d.By), note(d.Reason)
	if by == "" || reason == "" {
		return 0, invalid("a discard is recorded: say who discards and give a reason")
	}
	c, err := a.chooseToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	c.args["by"], c.args["reason"], c.args["waiting"] = by, reason, d.Waiting || sel.ID != "" || sel.Seq != 0
	if sel.Consumer == "" {
		if err := c.awaitCursor(ctx); err != nil {
			return 0, err
		}
	}
	return c.change(ctx, c.discard, c.args)
}

// awaitCursor waits for the stored cursor to pass the chosen events, which a
// running relay does within a moment. Until then, a relay that starts would read
// a discarded event again and send it.
func (c choice) awaitCursor(ctx context.Context) error {
	for deadline := time.Now().Add(5 * time.Second); ; {
		var ahead int64
		if err := c.row(ctx, unpassedSQL, c.args, &ahead); err != nil || ahead == 0 {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("nothing is discarded, because the cursor has not passed %d of the events: let a relay run, then discard again", ahead)
		}
		if !pace.Sleep(ctx, 100*time.Millisecond) {
			return ctx.Err()
		}
	}
}

// Park stops the chosen messages until they are retried or discarded, and
// returns how many. It takes those that Parked lists as pending or retrying. In
// the outbox it takes only the first unpublished event of a key, and while no
// relay is active also one that Parked does not list.
//
// For a message that crashes its consumer, give the Consumer, Source, Type,
// BizID and any Occurrence, as the consumer's log has them. Unless it is applied
// already, it is then parked on arrival, before its decoder or handler runs.
func (a *Admin) Park(ctx context.Context, sel Selector, reason string) (int64, error) {
	c, err := a.chooseToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	c.args["reason"] = strings.TrimSuffix("parked by an operator: "+note(reason), ": ")
	if sel.Consumer == "" {
		c.lock = lockCursorSQL
	}
	n, err := c.change(ctx, c.park, c.args)
	if err != nil || n > 0 || sel.Consumer == "" || sel.Seq != 0 || sel.Source == "" || sel.Type == "" || sel.BizID == "" {
		return n, err
	}
	return c.change(ctx, interceptSQL, c.args)
}

func note(text string) string { return safe.Text(strings.TrimSpace(text), maxNote) }
