package inboxstore

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/safe"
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
	Attempts int
	Reason   string
	// Parked waits for an operator. Otherwise the row is due after Delay.
	Parked bool
	Delay  time.Duration
	// NeedsForce says that its identity may have been applied before. Its column is unprovable.
	NeedsForce bool
}

const (
	setAsideSQL = `INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id,
			origin, exact, headers, payload, event_time, attempts, reason, unprovable, parked_at, retry_at)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16,
			CASE WHEN $17::boolean THEN now() END, now() + $18::bigint * interval '1 microsecond')`

	countKeysSQL = `SELECT count(*) FROM {schema}.inbox_heads($1)`

	dropInterceptSQL = `DELETE FROM {schema}.inbox_intercept WHERE (consumer, source, type, biz_id, occurrence) = ($1, $2, $3, $4, $5)`

	// The oldest row is chosen before it is asked whether it may run.
	headSQL = `SELECT seq, attempts, forced, event_time, origin, exact, headers, payload
		FROM (SELECT * FROM {schema}.inbox_aside WHERE (consumer, topic, key) = ($1, $2, $3) ORDER BY seq LIMIT 1) AS oldest
		WHERE parked_at IS NULL AND retry_at <= now()`

	// The loan has limited its idle time already, so the function is given no limit.
	takeSQL = `SELECT {schema}.inbox_epoch() = $6 AND {schema}.inbox_take($1, 0, $2, $3, $4, $5)`

	updateSQL = `UPDATE {schema}.inbox_aside
		SET attempts = $7, reason = $8, unprovable = unprovable OR $9::boolean,
			parked_at = CASE WHEN $10::boolean THEN now() END, retry_at = now() + $11::bigint * interval '1 microsecond'
		WHERE (consumer, topic, key, seq) = ($1, $2, $3, $4) AND attempts = $5 AND parked_at IS NULL AND (SELECT {schema}.inbox_epoch()) = $6`
)

// SetAside stores m as its key's newest row. The same transaction must have claimed it.
func (c *Consumer) SetAside(trip *pgx.Batch, m Message, s Status) {
	var exact [][]byte
	for _, part := range m.exactParts() {
		exact = append(exact, []byte(*part))
	}
	headers := make([][]byte, 0, 2*len(m.Headers))
	for name, value := range m.Headers {
		headers = append(headers, []byte(name), []byte(value))
	}
	id := m.Identity.Stored()
	trip.Queue(c.schema.SQL(setAsideSQL), c.name, identity.Stored(m.Topic), identity.Stored(m.Key),
		id.Source, id.Type, id.BizID, id.Occurrence, identity.Stored(m.ID),
		safe.Text(m.Origin, identity.MaxBytes), exact, headers, m.Payload, pgtype.Timestamptz{Time: m.Time.UTC(), Valid: !m.Time.IsZero()},
		s.Attempts, s.Reason, s.NeedsForce, s.Parked, s.Delay.Microseconds())
}

// CountFailingKeys counts the keys that have rows aside.
func (c *Consumer) CountFailingKeys(trip *pgx.Batch, keys *int) {
	scan(trip.Queue(c.schema.SQL(countKeysSQL), c.name), keys)
}

// DropIntercept ends an operator's wish to park an identity, once it is aside.
func (c *Consumer) DropIntercept(trip *pgx.Batch, id identity.Parts) {
	trip.Queue(c.schema.SQL(dropInterceptSQL), c.name, id.Source, id.Type, id.BizID, id.Occurrence)
}

// Row names a row of inbox_aside as it was when Head read it.
type Row struct {
	Attempts int
	// Forced says that an operator accepts the risk of applying it twice.
	Forced bool

	key Key
	seq int64
	// After a failover that loses commits, seq may name another message, or an
	// older row of the key may be back. So a Row holds for one epoch only.
	epoch int64
}

// Head reads the oldest row of a key. The row is nil if there is none, or if it
// may not run now.
func (c *Consumer) Head(ctx context.Context, key Key) (*Row, Message, error) {
	var (
		row            = Row{key: key}
		m              Message
		eventTime      pgtype.Timestamptz
		exact, headers [][]byte
	)
	trip := ownTrip()
	scan(trip.Queue(c.epoch), &row.epoch)
	trip.Queue(c.schema.SQL(headSQL), c.name, key.Topic, key.Key).QueryRow(func(found pgx.Row) error {
		err := found.Scan(&row.seq, &row.Attempts, &row.Forced, &eventTime, &m.Origin, &exact, &headers, &m.Payload)
		if errors.Is(err, pgx.ErrNoRows) {
			return nil
		}
		return err
	})
	if err := c.send(ctx, trip); err != nil || row.seq == 0 {
		return nil, m, err
	}
	for i, part := range m.exactParts() {
		if i < len(exact) {
			*part = string(exact[i])
		}
	}
	m.Headers, m.Time = headerMap(headers), eventTime.Time.UTC()
	return &row, m, nil
}

// headerMap reads inbox_aside.headers, in which names and values alternate.
func headerMap(stored [][]byte) map[string]string {
	headers := make(map[string]string, len(stored)/2)
	for i := 0; i+1 < len(stored); i += 2 {
		headers[string(stored[i])] = string(stored[i+1])
	}
	return headers
}

// Take deletes a row, for the caller to apply in the same transaction. taken is
// false if the row has changed or someone else has it. The caller must then roll
// back, and must not try the key's next row instead.
func (c *Consumer) Take(trip *pgx.Batch, row *Row, taken *bool) {
	scan(trip.Queue(c.schema.SQL(takeSQL), c.name, row.key.Topic, row.key.Key, row.seq, row.Attempts, row.epoch), taken)
}

// Update gives a row a new status. It gives way to an operator or another
// instance that got there first, and reports whether it did not have to.
func (c *Consumer) Update(ctx context.Context, row *Row, s Status) (updated bool, err error) {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(updateSQL), c.name, row.key.Topic, row.key.Key, row.seq, row.Attempts, row.epoch,
		s.Attempts, s.Reason, s.NeedsForce, s.Parked, s.Delay.Microseconds()).Exec(func(tag pgconn.CommandTag) error {
		updated = tag.RowsAffected() > 0
		return nil
	})
	err = c.send(ctx, trip)
	return updated, err
}
