package inboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/session"
)

// Row names a row of inbox_aside as it was when Oldest read it.
type Row struct {
	Attempts int
	// Forced says that an operator accepts the risk of applying it twice.
	Forced bool

	key Key
	// nextSeq is that of the key's next row, or 0.
	seq, nextSeq int64
	// After a failover that loses commits, seq may name another message, or an
	// older row of the key may be back. So a Row holds for one epoch only.
	epoch int64
}

const (
	// The oldest rows are chosen before it is asked whether they may run. The last
	// one that is returned may take the payloads past a mebibyte.
	//
	// The search starts at row $5 only if that is still there. Otherwise the key may
	// have had no rows for a moment, in which a reprocess can store some with lower numbers.
	oldestSQL = `SELECT seq, next_seq, attempts, forced, event_time, origin, exact, headers, payload FROM (
			SELECT *, bool_and(parked_at IS NULL AND retry_at <= now()) OVER so_far AS due, sum(bytes) OVER so_far - bytes AS bytes_before,
				coalesce(lead(seq) OVER so_far, 0) AS next_seq
			FROM (SELECT *, coalesce(octet_length(payload), 0) + pg_column_size(headers) AS bytes FROM {schema}.inbox_aside
				WHERE (consumer, topic, key) = ($1, $2, $3) AND seq >= coalesce(
					(SELECT seq FROM {schema}.inbox_aside WHERE (consumer, topic, key, seq) = ($1, $2, $3, $5) AND (SELECT {schema}.inbox_epoch()) = $4), 0)
				ORDER BY seq LIMIT $6::bigint + 1) AS oldest
			WINDOW so_far AS (ORDER BY seq)
		) AS judged WHERE due AND bytes_before < 1 << 20 ORDER BY seq LIMIT $6::bigint`

	takeSQL = `SELECT {schema}.inbox_epoch() = $6 AND {schema}.inbox_take_rows($1, $2, $3, $4, $5)`

	unchangedRow = ` WHERE (consumer, topic, key, seq) = ($1, $2, $3, $4) AND attempts = $5 AND parked_at IS NULL AND (SELECT {schema}.inbox_epoch()) = $6`

	updateSQL = `UPDATE {schema}.inbox_aside
		SET attempts = $7, reason = $8, unprovable = unprovable OR $9::boolean, waits_for = NULL, deferred = NULL,
			parked_at = CASE WHEN $10::boolean THEN now() END, retry_at = now() + $11::bigint * interval '1 microsecond'` + unchangedRow

	gateSQL = `UPDATE {schema}.inbox_aside SET waits_for = $7` + unchangedRow
)

// Oldest reads up to most of a key's oldest rows, as far as they may run now.
//
// after, if not nil, is a row that the caller has taken, like all before it. The
// search then starts behind it, and not among the index's entries for deleted rows.
func (c *Consumer) Oldest(ctx context.Context, key Key, after *Row, most int) (rows []Row, messages []Message, err error) {
	if after == nil {
		after = &Row{}
	}
	var (
		row            = Row{key: key}
		m              Message
		eventTime      pgtype.Timestamptz
		exact, headers [][]byte
	)
	trip := indexedTrip()
	session.Scan(trip.Queue(c.epoch), &row.epoch)
	session.ScanEach(trip.Queue(c.schema.SQL(oldestSQL), c.name, key.Topic, key.Key, after.epoch, after.nextSeq, most),
		[]any{&row.seq, &row.nextSeq, &row.Attempts, &row.Forced, &eventTime, &m.Origin, &exact, &headers, &m.Payload}, func() {
			for i, part := range m.exactParts() {
				if i < len(exact) {
					*part = string(exact[i])
				}
			}
			m.Headers, m.Time = headerMap(headers), eventTime.Time.UTC()
			rows, messages, m = append(rows, row), append(messages, m), Message{}
		})
	return rows, messages, c.send(ctx, trip)
}

// headerMap reads inbox_aside.headers, in which names and values alternate.
func headerMap(stored [][]byte) map[string]string {
	headers := make(map[string]string, len(stored)/2)
	for i := 0; i+1 < len(stored); i += 2 {
		headers[string(stored[i])] = string(stored[i+1])
	}
	return headers
}

// Take deletes a key's oldest rows, for the caller to apply in the same transaction.
// taken is false if one has changed, someone else has it, or a reprocess has stored an
// older one. The caller must then roll back, and must not try later rows instead.
func (c *Consumer) Take(trip *pgx.Batch, rows []*Row, taken *bool) {
	seqs, attempts := make([]int64, len(rows)), make([]int32, len(rows))
	for i, row := range rows {
		seqs[i], attempts[i] = row.seq, int32(row.Attempts)
	}
	session.Scan(trip.Queue(c.schema.SQL(takeSQL), c.name, rows[0].key.Topic, rows[0].key.Key, seqs, attempts, rows[0].epoch), taken)
}

// Update gives a key's oldest row a new status or, if that has a Gate, only the
// gate. It gives way to an operator or another instance that got there first, and
// reports whether it did not have to.
func (c *Consumer) Update(ctx context.Context, row *Row, s Status) (updated bool, err error) {
	statement, values := updateSQL, []any{s.Attempts, s.reason(), s.NeedsForce, s.Parked, s.Delay.Microseconds()}
	if s.Gate != "" {
		statement, values = gateSQL, []any{s.Gate}
	}
	trip := indexedTrip()
	trip.Queue(c.schema.SQL(statement), append([]any{c.name, row.key.Topic, row.key.Key, row.seq, row.Attempts, row.epoch}, values...)...).
		Exec(func(tag pgconn.CommandTag) error {
			updated = tag.RowsAffected() > 0
			return nil
		})
	err = c.send(ctx, trip)
	return updated, err
}
