package inboxstore

import (
	"cmp"
	"context"
	"encoding/hex"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/session"
)

// Message is a message as it arrived, byte for byte.
type Message struct {
	Identity       identity.Parts
	ID, Topic, Key string
	Time           time.Time
	Headers        map[string]string
	Payload        []byte
	// Origin says where the broker keeps it, for people.
	Origin string
}

// exactParts lists the fields that inbox_aside.exact holds, in its order.
func (m *Message) exactParts() []*string {
	return []*string{&m.Topic, &m.Key, &m.Identity.Source, &m.Identity.Type, &m.Identity.BizID, &m.Identity.Occurrence, &m.ID}
}

// Status is why a row is aside and what it waits for. It is zero for a message
// that only waits for its key.
type Status struct {
	// Attempts counts its failures that cost one, and Tries all of them.
	Attempts, Tries int
	Reason          string
	// Parked waits for an operator. Otherwise the row is due after Delay.
	Parked bool
	Delay  time.Duration
	// NeedsForce says that its identity may have been applied before. Its column is unprovable.
	NeedsForce bool

	// Deferred says that it has not failed, but waits at a gate or for a busy key.
	// Gate names that gate. Uncounted leaves it out of its key's count of held rows.
	Deferred, Uncounted bool
	Gate                string
}

// reason is empty only for a row that has not failed.
func (s Status) reason() string {
	if s.Parked || s.Delay > 0 {
		return cmp.Or(s.Reason, "an error without a text")
	}
	return s.Reason
}

// NewRow is a message that is to be stored in inbox_aside.
type NewRow struct {
	Message
	Status
}

const (
	// A row behind an older one is marked as such, so that polls pass it by. But an
	// older row that may be running could be deleted before this transaction commits,
	// and nothing would take the mark off. The first row behind it is left to a poll.
	//
	// The rows are those of one key, in order. No array holds a NULL, which a session may have turned off.
	setAsideSQL = `INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, origin, exact, headers,
			payload, event_time, attempts, reason, unprovable, parked_at, retry_at, deferred, waits_for, tally, tries, own_gate)
		SELECT $1, $2, $3, source, type, biz_id, occurrence, message_id, origin, exact::bytea[], headers::bytea[],
			CASE WHEN NOT tombstone THEN payload END, nullif(event_time, 'infinity'),
			attempts, reason, unprovable, CASE WHEN parked THEN now() END, now() + delay * interval '1 microsecond',
			reason = '' AND (deferred OR ahead.no_failure),
			CASE WHEN n > 1 OR ahead.resting THEN 'key' WHEN ahead.counted_rows IS NULL THEN nullif(gate, '') END,
			coalesce(ahead.last_tally, 0) + counted, tries, CASE WHEN starts_with(gate, '` + turnGates + `') THEN gate END
		FROM {schema}.inbox_key_aside($1, $2, $3) AS ahead,
			unnest($4::text[], $5::text[], $6::text[], $7::text[], $8::text[], $9::text[], $10::text[], $11::text[], $12::bytea[],
				$13::timestamptz[], $14::bigint[], $15::text[], $16::boolean[], $17::boolean[], $18::bigint[], $19::boolean[], $20::bigint[], $21::boolean[],
				$22::text[], $23::bigint[])
			WITH ORDINALITY AS m(source, type, biz_id, occurrence, message_id, origin, exact, headers, payload,
				event_time, attempts, reason, unprovable, parked, delay, deferred, counted, tombstone, gate, tries, n)
		ORDER BY n`

	countFailingSQL = `SELECT count(*) FROM (SELECT FROM {schema}.inbox_aside WHERE consumer = $1 AND reason <> '' AND waits_for IS NULL LIMIT $2) AS failing`

	dropInterceptSQL = `DELETE FROM {schema}.inbox_intercept WHERE (consumer, source, type, biz_id, occurrence) = ($1, $2, $3, $4, $5)`
)

// SetAside stores rows as their keys' newest, in order. The same transaction must have claimed them.
func (c *Consumer) SetAside(trip *pgx.Batch, rows ...NewRow) {
	for len(rows) > 0 {
		n := 1
		for n < len(rows) && rows[n].Topic == rows[0].Topic && rows[n].Key == rows[0].Key {
			n++
		}
		c.setKeyAside(trip, rows[:n])
		rows = rows[n:]
	}
}

func (c *Consumer) setKeyAside(trip *pgx.Batch, rows []NewRow) {
	var (
		n   = len(rows)
		ids = newColumns(n)

		messageIDs, origins, reasons = make([]string, n), make([]string, n), make([]string, n)
		exact, headers, payloads     = make([]string, n), make([]string, n), make([][]byte, n)
		attempts, delays, tallies    = make([]int64, n), make([]int64, n), make([]int64, n)
		needForce, parked, deferred  = make([]bool, n), make([]bool, n), make([]bool, n)
		times, tombstones            = make([]pgtype.Timestamptz, n), make([]bool, n)
		gates, tries                 = make([]string, n), make([]int64, n)

		tally int64
	)
	for i := range rows {
		row := &rows[i]
		var parts, namesAndValues []string
		for _, part := range row.exactParts() {
			parts = append(parts, *part)
		}
		for name, value := range row.Headers {
			namesAndValues = append(namesAndValues, name, value)
		}
		if !row.Uncounted {
			tally++
		}
		ids.add(row.Identity.Stored())
		messageIDs[i], origins[i], reasons[i] = identity.Stored(row.ID), safe.Text(row.Origin, identity.MaxBytes), row.reason()
		exact[i], headers[i], times[i] = byteaArray(parts), byteaArray(namesAndValues), timeOrInfinity(row.Time)
		if payloads[i], tombstones[i] = row.Payload, row.Payload == nil; tombstones[i] {
			payloads[i] = []byte{}
		}
		attempts[i], delays[i], tallies[i] = int64(row.Attempts), row.Delay.Microseconds(), tally
		gates[i], tries[i] = row.Gate, int64(row.Tries)
		needForce[i], parked[i], deferred[i] = row.NeedsForce, row.Parked, row.Deferred || i > 0 && deferred[i-1]
	}
	trip.Queue(c.schema.SQL(setAsideSQL), c.name, identity.Stored(rows[0].Topic), identity.Stored(rows[0].Key),
		ids.sources, ids.types, ids.bizIDs, ids.occurrences, messageIDs, origins, exact, headers, payloads,
		times, attempts, reasons, needForce, parked, delays, deferred, tallies, tombstones, gates, tries)
}

// byteaArray writes a bytea[] as text, because an array cannot hold arrays of different lengths.
func byteaArray(elements []string) string {
	text := []byte{'{'}
	for i, element := range elements {
		if i > 0 {
			text = append(text, ',')
		}
		text = hex.AppendEncode(append(text, `\\x`...), []byte(element))
	}
	return string(append(text, '}'))
}

// CountFailingKeys counts the keys whose oldest row has failed and is not at a gate, up to most.
func (c *Consumer) CountFailingKeys(ctx context.Context, most int) (keys int, err error) {
	trip := indexedTrip()
	session.Scan(trip.Queue(c.schema.SQL(countFailingSQL), c.name, most), &keys)
	err = c.send(ctx, trip)
	return keys, err
}

// DropIntercept ends an operator's wish to park an identity, once it is aside.
func (c *Consumer) DropIntercept(trip *pgx.Batch, id identity.Parts) {
	trip.Queue(c.schema.SQL(dropInterceptSQL), c.name, id.Source, id.Type, id.BizID, id.Occurrence)
}
