package sagastore

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Store reads and writes the sagas of one consumer and name.
//
// Its statements run in a handler's transaction, whose settings are not ours to
// change. So text goes as bytes, which client_encoding cannot alter, and comes back
// in hex, which bytea_output cannot. Times travel as microseconds since 1970.
type Store struct {
	schema         schema.Name
	consumer, name []byte

	lock, lockOrAdd, save, expire, remove string
}

// New does not connect. consumer is in its stored form.
func New(in schema.Name, consumer, name string) *Store {
	return &Store{
		schema: in, consumer: []byte(consumer), name: []byte(name),
		lock: in.SQL(lockSQL), lockOrAdd: in.SQL(lockOrAddSQL), save: in.SQL(saveSQL), expire: in.SQL(expireSQL), remove: in.SQL(removeSQL),
	}
}

var (
	asText = session.AsText

	thisSaga = fmt.Sprintf(`id = %s AND name = %s AND tenant = %s AND consumer = %s`, asText(1), asText(2), asText(3), asText(4))
	columns  = fmt.Sprintf(`status, version, encode(convert_to(state::text, %[1]s), 'hex'), encode(convert_to(pending::text, %[1]s), 'hex'), entries,
		(date_part('epoch', clock_timestamp()) * 1e6)::bigint`, session.Encoding)

	lockSQL = `SELECT ` + columns + ` FROM {schema}.saga WHERE ` + thisSaga + ` FOR UPDATE`

	// A row that does not exist cannot be locked, so this adds an empty one. Another
	// transaction that tries the same waits here until the first has ended. It then
	// adds the row itself, or locks and reads what the first has committed.
	lockOrAddSQL = fmt.Sprintf(`
		INSERT INTO {schema}.saga AS s (id, name, tenant, consumer) VALUES (%s, %s, %s, %s)
		ON CONFLICT ON CONSTRAINT saga_pkey DO UPDATE SET entries = s.entries RETURNING `, asText(1), asText(2), asText(3), asText(4)) + columns
)

// Lock returns a saga, which no other transaction gets until tx ends. The row is
// nil if there is none.
func (s *Store) Lock(ctx context.Context, tx pgx.Tx, tenant, id string) (*Row, error) {
	return s.read(ctx, tx, s.lock, tenant, id)
}

// LockOrAdd is Lock, but adds an unstarted saga if there is none.
func (s *Store) LockOrAdd(ctx context.Context, tx pgx.Tx, tenant, id string) (*Row, error) {
	return s.read(ctx, tx, s.lockOrAdd, tenant, id)
}

func (s *Store) read(ctx context.Context, tx pgx.Tx, statement, tenant, id string) (*Row, error) {
	r := &Row{Tenant: tenant, ID: id}
	var state, pending []byte
	var now int64
	err := tx.QueryRow(ctx, statement, []byte(id), s.name, []byte(tenant), s.consumer).
		Scan((*string)(&r.Status), &r.Version, &state, &pending, &r.Entries, &now)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil
	}
	if err != nil {
		return nil, s.schema.Explain(err)
	}
	r.Now = time.UnixMicro(now).UTC()
	if r.State, err = hex.AppendDecode(nil, state); err != nil || pending == nil {
		return r, err
	}
	if pending, err = hex.AppendDecode(nil, pending); err != nil {
		return nil, err
	}
	return r, json.Unmarshal(pending, &r.Pending)
}

var saveSQL = fmt.Sprintf(`
	UPDATE {schema}.saga SET status = $5, step = coalesce(nullif(%s, ''), step), version = $7, state = %s::json, pending = %s::json, entries = $11::int,
		history = CASE WHEN $11::int <= %[5]d THEN history || %[4]s::jsonb ELSE jsonb_path_query_array(history || %[4]s::jsonb, '$[0, last - %[6]d to last]') END,
		stepped_at = CASE WHEN $12::boolean THEN clock_timestamp() ELSE stepped_at END,
		stuck_at = CASE WHEN $12::boolean THEN to_timestamp($13::bigint / 1e6::float8) ELSE stuck_at END,
		ended_at = CASE WHEN $14::boolean THEN coalesce(ended_at, clock_timestamp()) END
	WHERE `, asText(6), asText(8), asText(9), asText(10), MaxHistory, MaxHistory-2) + thisSaga

// Change is what goes with a row that is saved.
type Change struct {
	// History is added to the saga's.
	History []Entry
	// Step, unless it is empty, names what the saga now waits for.
	Step string
	// Stepped says that the saga has moved on. It then counts as stuck from StuckAt, or never if that is zero.
	Stepped bool
	StuckAt time.Time
}

// Save queues the writing of a row that tx has locked, at no round trip of its own.
func (s *Store) Save(ctx context.Context, tx pgx.Tx, r *Row, c Change) error {
	history, err := json.Marshal(c.History)
	var pending []byte
	if p := &r.Pending; err == nil && len(p.Deadlines)+len(p.Compensations)+len(p.Early) > 0 {
		pending, err = json.Marshal(p)
	}
	if err != nil {
		return err
	}
	var stuckAt *int64
	if !c.StuckAt.IsZero() {
		stuckAt = new(c.StuckAt.UnixMicro())
	}
	return lent.Queue(ctx, tx, s.save, []byte(r.ID), s.name, []byte(r.Tenant), s.consumer,
		string(r.Status), []byte(c.Step), r.Version, r.State, pending, history, r.Entries+len(c.History), c.Stepped, stuckAt, r.Status.Ended())
}

// withoutData is what expiry and erasure set.
const withoutData = `ended_at = clock_timestamp(), stuck_at = NULL, step = '', state = NULL, pending = NULL, history = '[]', entries = 0`

// endedBefore takes a batch of the sagas that have had one of some statuses for $3
// microseconds. A row that a late event has locked is left for the next time.
func endedBefore(statuses string) string {
	return fmt.Sprintf(`ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.saga WHERE consumer = %s AND name = %s AND status IN (%s) AND ended_at < now() - $3::bigint * interval '1 microsecond'
		LIMIT 1000 FOR UPDATE SKIP LOCKED))`, asText(1), asText(2), statuses)
}

var (
	expireSQL = `UPDATE {schema}.saga SET status = 'expired', ` + withoutData + ` WHERE ` + endedBefore(`'completed', 'failed'`)
	removeSQL = `DELETE FROM {schema}.saga WHERE ` + endedBefore(`'expired', 'erased'`)
)

// Expire takes the data from a batch of the sagas that ended longer ago than retention, and returns from how many.
func (s *Store) Expire(ctx context.Context, tx pgx.Tx, retention time.Duration) (int64, error) {
	return s.clean(ctx, tx, s.expire, retention)
}

// Remove deletes a batch of the sagas whose data went longer ago than retention, and returns how many.
func (s *Store) Remove(ctx context.Context, tx pgx.Tx, retention time.Duration) (int64, error) {
	return s.clean(ctx, tx, s.remove, retention)
}

func (s *Store) clean(ctx context.Context, tx pgx.Tx, statement string, retention time.Duration) (int64, error) {
	// Hoping to reach the LIMIT soon, the planner might otherwise read the whole table.
	if _, err := tx.Exec(ctx, session.OnlyIndexScans); err != nil {
		return 0, err
	}
	tag, err := tx.Exec(ctx, statement, s.consumer, s.name, retention.Microseconds())
	return tag.RowsAffected(), s.schema.Explain(err)
}
