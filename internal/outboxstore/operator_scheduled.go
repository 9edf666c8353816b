package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Slot is a scheduled event's place in the order in which they fall due. Its zero value lies before them all.
type Slot struct {
	DueAt time.Time
	Seq   int64
}

const opListScheduledSQL = `
	SELECT due_at, seq, id, source, type, biz_id, occurrence, topic, key, scheduled_at, ` + opTombstoneSQL + `, octet_length(payload)
	FROM {schema}.outbox_scheduled AS o
	WHERE (@after_seq::bigint = 0 OR (due_at, seq) > (@after_due::timestamptz, @after_seq)) AND ` + opOutboxChosenSQL + `
		AND (@since::timestamptz IS NULL OR due_at >= @since) AND (@until::timestamptz IS NULL OR due_at < @until)
	ORDER BY due_at, seq LIMIT @limit::int`

// ScheduledEvent is an event that waits for its time.
type ScheduledEvent struct {
	Slot    Slot
	Message operatordb.Message
}

// Scheduled returns the next limit of the chosen events that are scheduled, soonest first.
func (o Operator) Scheduled(ctx context.Context, sel operatordb.Selector, after Slot, limit int) ([]ScheduledEvent, error) {
	db := o.DB
	if sel.BizID == "" { // A biz ID has an index of its own, and few rows to sort.
		db = db.AlongIndexes()
	}
	args := sel.Args(pgx.NamedArgs{"after_due": after.DueAt.UTC(), "after_seq": after.Seq, "limit": limit})
	return operatordb.Collect(ctx, db, opListScheduledSQL, args, func(e *ScheduledEvent) []any {
		m := &e.Message
		return []any{operatordb.Time(&e.Slot.DueAt), &e.Slot.Seq, &m.ID, &m.Source, &m.Type, &m.BizID, &m.Occurrence, &m.Topic, &m.Key,
			operatordb.Time(&m.Time), &m.Tombstone, &m.Bytes}
	})
}

// A row that the relay is releasing is locked. This waits for it, and then finds it gone.
const opCancelScheduledSQL = `
	WITH gone AS (
		DELETE FROM {schema}.outbox_scheduled AS s USING unnest(@due_times::timestamptz[], @seqs::bigint[]) AS chosen(due_at, seq)
		WHERE (s.due_at, s.seq) = (chosen.due_at, chosen.seq)
		RETURNING 1
	) SELECT count(*) FROM gone`

// CancelScheduled deletes those of one result of Scheduled that are still waiting.
func (o Operator) CancelScheduled(ctx context.Context, events []ScheduledEvent) (int64, error) {
	dueTimes, seqs := make([]time.Time, len(events)), make([]int64, len(events))
	for i, e := range events {
		dueTimes[i], seqs[i] = e.Slot.DueAt, e.Slot.Seq
	}
	return o.DB.AlongIndexes().Change(ctx, opCancelScheduledSQL, pgx.NamedArgs{"due_times": dueTimes, "seqs": seqs})
}
