package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/session"
)

// Row names a row of inbox_aside as it was when Oldest read it.
type Row struct {
	// These are as in Status.
	Attempts, Tries int
	// AgesFrom is the time that its expiry counts from.
	AgesFrom time.Time
	// Forced says that an operator accepts the risk of applying it twice.
	Forced bool

	key Key
	// nextSeq is that of the key's next row, or 0.
	seq, nextSeq int64
	// After a failover that loses commits, seq may name another message, or an
	// older row of the key may be back. So a Row holds for one epoch only.
	epoch int64
	// lease is set for a row from Admit, and takes the epoch's place: a database that
	// has the lease has all that came before it.
	lease int64
}

// Key is the row's topic and key, in stored form.
func (r *Row) Key() Key { return r.key }

const (
	rowColumns = `seq, attempts, greatest(tries, attempts), forced, {schema}.inbox_ages_from(event_time, stored_at, restarted_at, origin),
		event_time, origin, exact, headers, payload`

	// The oldest rows are chosen before it is asked whether they may run. The last
	// one that is returned may take the payloads past a mebibyte.
	//
	// The search starts at row $5 only if that is still there. Otherwise the key may
	// have had no rows for a moment, in which a reprocess can store some with lower numbers.
	oldestSQL = `SELECT next_seq, ` + rowColumns + ` FROM (
			SELECT *, bool_and(parked_at IS NULL AND retry_at <= now()) OVER so_far AS due, sum(bytes) OVER so_far - bytes AS bytes_before,
				coalesce(lead(seq) OVER so_far, 0) AS next_seq
			FROM (SELECT *, coalesce(octet_length(payload), 0) + pg_column_size(headers) AS bytes FROM {schema}.inbox_aside
				WHERE (consumer, topic, key) = ($1, $2, $3) AND seq >= coalesce(
					(SELECT seq FROM {schema}.inbox_aside WHERE (consumer, topic, key, seq) = ($1, $2, $3, $5) AND (SELECT {schema}.inbox_epoch()) = $4), 0)
				ORDER BY seq LIMIT $6::bigint + 1) AS oldest
			WINDOW so_far AS (ORDER BY seq)
		) AS judged WHERE due AND bytes_before < 1 << 20 ORDER BY seq LIMIT $6::bigint`

	takeSQL = `SELECT ({schema}.inbox_epoch() = $6 OR $7::bigint <> 0) AND {schema}.inbox_take_rows($1, $2, $3, $4, $5, $7)`

	unchangedRow = ` WHERE (consumer, topic, key, seq) = ($1, $2, $3, $4) AND parked_at IS NULL AND CASE $7::bigint
		WHEN 0 THEN attempts = $5 AND (lease IS NULL OR retry_at <= now()) AND (SELECT {schema}.inbox_epoch()) = $6
		ELSE lease = $7::bigint END`

	// A leased row stays at its gate, so that its retry waits for a turn as well.
	updateSQL = `UPDATE {schema}.inbox_aside
		SET attempts = $8, reason = $9, unprovable = unprovable OR $10::boolean, tries = $13, deferred = NULL,
			waits_for = CASE WHEN $7::bigint <> 0 THEN waits_for END, lease = NULL,
			parked_at = CASE WHEN $11::boolean THEN now() END, retry_at = now() + $12::bigint * interval '1 microsecond'` + unchangedRow

	gateSQL = `UPDATE {schema}.inbox_aside SET waits_for = $8, lease = NULL, retry_at = least(retry_at, now())` + unchangedRow
)

// Oldest reads up to most of a key's oldest rows, as far as they may run now.
//
// after, if not nil, is a row that the caller has taken, like all before it. The
// search then starts behind it, and not among the index's entries for deleted rows.
func (c *Consumer) Oldest(ctx context.Context, key Key, after *Row, most int) (rows []Row, messages []Message, err error) {
	if after == nil {
		after = &Row{}
	}
	var epoch, nextSeq int64
	trip := indexedTrip()
	session.Scan(trip.Queue(c.epoch), &epoch)
	c.queueRows(trip, oldestSQL, []any{c.name, key.Topic, key.Key, after.epoch, after.nextSeq, most}, []any{&nextSeq}, func(row Row, m Message) {
		row.key, row.epoch, row.nextSeq = key, epoch, nextSeq
		rows, messages = append(rows, row), append(messages, m)
	})
	err = c.send(ctx, trip)
	return rows, messages, err
}

// queueRows adds a query whose columns go to first, and then are rowColumns.
func (c *Consumer) queueRows(trip *pgx.Batch, query string, args, first []any, each func(Row, Message)) {
	var (
		row                 Row
		m                   Message
		agesFrom, eventTime pgtype.Timestamptz
		exact, headers      [][]byte
	)
	fields := append(first, &row.seq, &row.Attempts, &row.Tries, &row.Forced, &agesFrom, &eventTime, &m.Origin, &exact, &headers, &m.Payload)
	session.ScanEach(trip.Queue(c.schema.SQL(query), args...), fields, func() {
		for i, part := range m.exactParts() {
			if i < len(exact) {
				*part = string(exact[i])
			}
		}
		m.Headers, m.Time, row.AgesFrom = headerMap(headers), eventTime.Time.UTC(), agesFrom.Time
		each(row, m)
		m = Message{}
	})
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
	session.Scan(trip.Queue(c.schema.SQL(takeSQL), c.name, rows[0].key.Topic, rows[0].key.Key, seqs, attempts, rows[0].epoch, rows[0].lease), taken)
}

// Update gives a key's oldest row a new status or, if that has a Gate, only the
// gate. It gives way to an operator or another instance that got there first, and
// reports whether it did not have to.
func (c *Consumer) Update(ctx context.Context, row *Row, s Status) (updated bool, err error) {
	statement, values := updateSQL, []any{s.Attempts, s.reason(), s.NeedsForce, s.Parked, s.Delay.Microseconds(), s.Tries}
	if s.Gate != "" {
		statement, values = gateSQL, []any{s.Gate}
	}
	trip := indexedTrip()
	trip.Queue(c.schema.SQL(statement), append([]any{c.name, row.key.Topic, row.key.Key, row.seq, row.Attempts, row.epoch, row.lease}, values...)...).
		Exec(func(tag pgconn.CommandTag) error {
			updated = tag.RowsAffected() > 0
			return nil
		})
	err = c.send(ctx, trip)
	return updated, err
}
