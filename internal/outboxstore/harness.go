package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// This file is for pgoncetest, which stands in for the relay. Nothing here has a limit.

const allEventsSQL = `SELECT ` + wire.Columns + `, waiting_since FROM (
		SELECT position, id, created_at, source, topic, type, key, biz_id, occurrence, content_type, headers, payload,
			NULL::timestamptz AS waiting_since FROM {schema}.outbox WHERE position > $1::bigint
		UNION ALL
		SELECT seq, id, due_at, source, topic, type, key, biz_id, occurrence, content_type, headers, payload,
			scheduled_at FROM {schema}.outbox_scheduled WHERE $2::boolean
	) AS o WHERE ` + wire.NotBlank + ` ORDER BY waiting_since IS NOT NULL, position`

// Enqueued is an event in the log, or one that is scheduled.
type Enqueued struct {
	wire.Event
	// WaitingSince is set while it is scheduled. Time is then when it falls due.
	WaitingSince *time.Time
}

// AllEvents returns the log after a position and then, if asked, the scheduled events.
func (s *Store) AllEvents(ctx context.Context, after int64, scheduled bool) (all []Enqueued, err error) {
	var e Enqueued
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(allEventsSQL), after, scheduled), append(e.Fields(), &e.WaitingSince), func() { all, e = append(all, e), Enqueued{} })
	})
	return all, err
}

const (
	waitingSQL = `SELECT id, type, (least(greatest(extract(epoch FROM due_at - scheduled_at), 0), 9e9) * 1e9)::bigint
		FROM {schema}.outbox_scheduled ORDER BY due_at, seq`

	restartRecurringSQL = `UPDATE {schema}.outbox_recurring SET done_until = $2, next_at = $2 WHERE declared_at > $1`

	nextTickSQL = `SELECT type, next_at FROM {schema}.outbox_recurring WHERE problem = '' ORDER BY next_at, id LIMIT 1`

	invalidRecurringSQL = `SELECT format('recurring event %s of type %s never ticks: %s', to_json(biz_id), to_json(type), problem)
		FROM {schema}.outbox_recurring WHERE problem <> '' ORDER BY declared_at LIMIT 20`
)

// Waiting is a scheduled event. For is how long it had to wait when it was enqueued.
type Waiting struct {
	ID, Type string
	For      time.Duration
}

// Upcoming is what is not yet in the log.
type Upcoming struct {
	// ReadAt is the database's time.
	ReadAt time.Time
	// Scheduled has the soonest first.
	Scheduled []Waiting
	// TickAt is when ReleaseTicks next has something to do, if ever, and TickType for which type.
	TickAt   time.Time
	TickType string
	// Invalid describes recurring events whose ticks cannot be worked out.
	Invalid []string
}

// Upcoming reads by a test's clock, which shows now. So it first has the recurring
// events that were declared after lastRead, by the database's clock, start from now.
func (s *Store) Upcoming(ctx context.Context, lastRead, now time.Time) (u Upcoming, err error) {
	var (
		w       Waiting
		invalid string
	)
	err = s.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(`SELECT now()`), &u.ReadAt)
		if !lastRead.IsZero() {
			b.Queue(s.schema.SQL(restartRecurringSQL), lastRead, now)
		}
		session.ScanEach(b.Queue(s.schema.SQL(waitingSQL)), []any{&w.ID, &w.Type, (*int64)(&w.For)}, func() { u.Scheduled = append(u.Scheduled, w) })
		session.ScanEach(b.Queue(s.schema.SQL(nextTickSQL)), []any{&u.TickType, &u.TickAt}, func() {})
		session.ScanEach(b.Queue(s.schema.SQL(invalidRecurringSQL)), []any{&invalid}, func() { u.Invalid = append(u.Invalid, invalid) })
	})
	return u, err
}

const releaseChosenSQL = `
	WITH due AS (
		DELETE FROM {schema}.outbox_scheduled WHERE id = ANY ($1::text[]) OR (source, type, biz_id, occurrence) = ($2, $3, $4, $5) RETURNING *
	) ` + appendDueSQL

// ReleaseEarly moves scheduled events into the log, whatever their time: those with
// one of the IDs, and those with an identity, which may be zero.
func (s *Store) ReleaseEarly(ctx context.Context, ids []string, of identity.Parts) error {
	_, err := s.change(ctx, releaseChosenSQL, ids, of.Source, of.Type, of.BizID, of.Occurrence)
	return err
}
