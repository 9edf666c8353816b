package outboxstore

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/recurrence"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/session"
)

var declareSQL = `
	SELECT {schema}.outbox_declare(jsonb_populate_record(NULL::{schema}.outbox_recurring,
		d || jsonb_build_object('payload', chr(92) || 'x' || encode(decode(d ->> 'payload', 'base64'), 'hex'))))
	FROM (SELECT ` + asText(1) + `::jsonb) AS given(d)`

// Declare stores a recurring event, in place of any with its source, type and biz ID.
func (p *Producer) Declare(ctx context.Context, exec Exec, e NewEvent, rule recurrence.Rule) error {
	d := struct {
		NewEvent
		Cron       string `json:"cron"`
		TimeZone   string `json:"time_zone"`
		Every      string `json:"every,omitempty"`
		SkipMissed bool   `json:"skip_missed"`
	}{NewEvent: e, Cron: rule.Cron, TimeZone: rule.TimeZone, SkipMissed: rule.SkipMissed}
	if rule.Every != 0 {
		d.Every = fmt.Sprintf("%d.%06d seconds", rule.Every/time.Second, rule.Every%time.Second/time.Microsecond)
	}
	encoded, err := json.Marshal(d)
	if err != nil {
		return err
	}
	_, err = exec(ctx, p.schema.SQL(declareSQL), encoded)
	return p.schema.Explain(err)
}

var stopRecurringSQL = `SELECT 1 WHERE {schema}.stop_recurring(` + asText(1) + `, ` + asText(2) + `, ` + asText(3) + `)`

// StopRecurring removes a recurring event, and reports whether there was one.
func (p *Producer) StopRecurring(ctx context.Context, exec Exec, source, eventType, bizID string) (found bool, err error) {
	rows, err := exec(ctx, p.schema.SQL(stopRecurringSQL), []byte(source), []byte(eventType), []byte(bizID))
	return rows > 0, p.schema.Explain(err)
}

// ruleColumns selects a recurrence.Rule, in ruleFields' order. Too long an interval
// is cut to one that fits, and is still refused.
const ruleColumns = `cron, time_zone, (least(coalesce(extract(epoch FROM every), 0), 1e9) * 1e9)::bigint, skip_missed`

func ruleFields(r *recurrence.Rule) []any {
	return []any{&r.Cron, &r.TimeZone, (*int64)(&r.Every), &r.SkipMissed}
}

// A locked row is being changed, perhaps in a long transaction, and must not take up the batch.
const dueRecurringSQL = `
	SELECT ` + ruleColumns + `, id, done_until, ` + eventSize + `, coalesce($1::timestamptz, now()) FROM {schema}.outbox_recurring AS o
	WHERE next_at <= coalesce($1::timestamptz, now()) ORDER BY next_at LIMIT $2::bigint FOR UPDATE SKIP LOCKED`

// A row is changed only if it is still as it was read. So of several instances that
// have worked out the same ticks, one enqueues them, and none does after a change.
const enqueueTicksSQL = `
	WITH unchanged AS MATERIALIZED (
		SELECT r.row, p.* FROM json_to_recordset($1::text::json)
			AS p(id text, was_done_until timestamptz, next_at timestamptz, problem text, ticks timestamptz[]),
		LATERAL (SELECT ctid AS row FROM {schema}.outbox_recurring WHERE id = p.id AND done_until = p.was_done_until FOR UPDATE SKIP LOCKED) AS r
	), moved AS (
		UPDATE {schema}.outbox_recurring AS r
		SET done_until = coalesce(u.ticks[cardinality(u.ticks)], r.done_until), next_at = u.next_at, problem = u.problem
		FROM unchanged AS u WHERE r.ctid = ANY (ARRAY(SELECT row FROM unchanged)) AND r.ctid = u.row
		RETURNING r.*, u.ticks
	), enqueued AS (
		INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
		SELECT {schema}.new_ulid(), source, topic, type, key, biz_id, {schema}.occurrence_of(tick, NULL), content_type, headers, payload
		FROM moved, unnest(ticks) AS tick ORDER BY tick, declared_at
	)
	SELECT count(*) FROM moved`

// retryInvalidAfter gives a newer relay, which may know more time zones, its turn.
const retryInvalidAfter = time.Minute

// tickPlan is what is to become of one recurring event. The tags match enqueueTicksSQL.
type tickPlan struct {
	ID           string      `json:"id"`
	WasDoneUntil time.Time   `json:"was_done_until"`
	NextAt       time.Time   `json:"next_at"`
	Problem      string      `json:"problem"`
	Ticks        []time.Time `json:"ticks"`

	rule  recurrence.Rule
	bytes int
}

// ReleaseTicks appends a batch of the ticks that are due to the log, and returns how
// many recurring events it has dealt with. now is zero for the database's clock. Any
// number of callers may run at once.
func (s *Store) ReleaseTicks(ctx context.Context, now time.Time, limit Limit) (recurring int64, err error) {
	var (
		due []tickPlan
		row tickPlan
	)
	err = s.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(dueRecurringSQL), zeronull.Timestamptz(now), limit.Events),
			append(ruleFields(&row.rule), &row.ID, &row.WasDoneUntil, &row.bytes, &now), func() { due = append(due, row) })
	})
	if err != nil || len(due) == 0 {
		return 0, err
	}
	plans, err := json.Marshal(planTicks(due, now.UTC(), limit))
	if err != nil {
		return 0, err
	}
	err = s.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(s.schema.SQL(enqueueTicksSQL), string(plans)), &recurring)
	})
	return recurring, err
}

// planTicks completes as many plans as the limit has room for. They share it evenly,
// so an event with many missed ticks does not hold up the others.
func planTicks(due []tickPlan, now time.Time, limit Limit) []tickPlan {
	schedules, bytes := map[recurrence.Rule]*recurrence.Schedule{}, 0
	for i := range due {
		if bytes >= limit.Bytes {
			return due[:i]
		}
		p := &due[i]
		p.WasDoneUntil = p.WasDoneUntil.UTC()
		if schedules[p.rule] == nil {
			var err error
			if schedules[p.rule], err = recurrence.Parse(p.rule); err != nil {
				p.Problem, p.NextAt = safe.Text(err.Error(), 500), now.Add(retryInvalidAfter)
				continue
			}
		}
		schedule, last := schedules[p.rule], p.WasDoneUntil
		share := max(1, min(limit.Events, limit.Bytes/max(p.bytes, 1))/len(due))
		if p.Ticks = schedule.Due(last, now, share); len(p.Ticks) > 0 {
			last = p.Ticks[len(p.Ticks)-1]
		}
		p.NextAt, bytes = schedule.Next(last), bytes+p.bytes*len(p.Ticks)
	}
	return due
}
