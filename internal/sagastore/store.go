package sagastore

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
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
	consumer, name string

	// Those for ASCII, which is the same in every encoding, take strings and cost the server less.
	forASCII, forAnyText statements
	expire, remove       string
}

type statements struct {
	lock, lockOrAdd, save string
	// text makes a parameter.
	text func(string) any
}

// New does not connect. consumer is in its stored form.
func New(in schema.Name, consumer, name string) *Store {
	return &Store{
		schema: in, consumer: consumer, name: name, expire: in.SQL(expireSQL), remove: in.SQL(removeSQL),
		forASCII:   newStatements(in, func(n int) string { return fmt.Sprintf("$%d::text", n) }, func(s string) any { return s }),
		forAnyText: newStatements(in, session.AsText, func(s string) any { return []byte(s) }),
	}
}

// newStatements turns each {n} into asText(n), which reads that parameter as text.
func newStatements(in schema.Name, asText func(int) string, text func(string) any) statements {
	var pairs []string
	for n := 1; n <= 8; n++ {
		pairs = append(pairs, fmt.Sprintf("{%d}", n), asText(n))
	}
	fill := strings.NewReplacer(pairs...).Replace
	return statements{lock: in.SQL(fill(lockSQL)), lockOrAdd: in.SQL(fill(lockOrAddSQL)), save: in.SQL(fill(saveSQL)), text: text}
}

// choose returns the statements that suit a saga and some more texts, and all those as their first parameters.
func (s *Store) choose(tenant, id string, more ...string) (chosen *statements, args []any) {
	texts := append([]string{id, s.name, tenant, s.consumer}, more...)
	if chosen = &s.forAnyText; session.IsASCII(texts...) {
		chosen = &s.forASCII
	}
	for _, text := range texts {
		args = append(args, chosen.text(text))
	}
	return chosen, args
}

const (
	thisSaga = `id = {1} AND name = {2} AND tenant = {3} AND consumer = {4}`
	columns  = `status, version, encode(convert_to(state::text, ` + session.Encoding + `), 'hex'),
		encode(convert_to(pending::text, ` + session.Encoding + `), 'hex'), entries, (date_part('epoch', clock_timestamp()) * 1e6)::bigint`

	lockSQL = `SELECT ` + columns + ` FROM {schema}.saga WHERE ` + thisSaga + ` FOR UPDATE`

	// A row that does not exist cannot be locked, so this adds an empty one. Another
	// transaction that tries the same waits here until the first has ended. It then
	// adds the row itself, or locks and reads what the first has committed.
	lockOrAddSQL = `
		INSERT INTO {schema}.saga AS s (id, name, tenant, consumer) VALUES ({1}, {2}, {3}, {4})
		ON CONFLICT ON CONSTRAINT saga_pkey DO UPDATE SET entries = s.entries RETURNING ` + columns
)

// Lock returns a saga, which no other transaction gets until tx ends. The row is
// nil if there is none.
func (s *Store) Lock(ctx context.Context, tx pgx.Tx, tenant, id string) (*Row, error) {
	chosen, args := s.choose(tenant, id)
	return s.scan(tx.QueryRow(ctx, chosen.lock, args...), tenant, id)
}

// LockOrAdd is Lock, but adds an unstarted saga if there is none.
func (s *Store) LockOrAdd(ctx context.Context, tx pgx.Tx, tenant, id string) (*Row, error) {
	chosen, args := s.choose(tenant, id)
	return s.scan(tx.QueryRow(ctx, chosen.lockOrAdd, args...), tenant, id)
}

func (s *Store) scan(row pgx.Row, tenant, id string) (*Row, error) {
	r := &Row{Tenant: tenant, ID: id}
	var state, pending []byte
	var now int64
	err := row.Scan((*string)(&r.Status), &r.Version, &state, &pending, &r.Entries, &now)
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

// The history is an array, since adding to one only copies it, where jsonb would be taken apart.
var saveSQL = fmt.Sprintf(`
	UPDATE {schema}.saga SET step = coalesce(nullif({5}, ''), step), state = nullif({6}, '')::json, pending = nullif({7}, '')::json,
		history = CASE WHEN $9::int <= %d THEN history || {8}::json[]
			ELSE (history || {8}::json[])[:1] || (history || {8}::json[])[cardinality(history || {8}::json[]) - %d:] END,
		entries = $9::int, status = $10, version = $11,
		stepped_at = CASE WHEN $12::boolean THEN clock_timestamp() ELSE stepped_at END,
		stuck_at = CASE WHEN $12::boolean THEN to_timestamp($13::bigint / 1e6::float8) ELSE stuck_at END,
		ended_at = CASE WHEN $14::boolean THEN coalesce(ended_at, clock_timestamp()) END
	WHERE `, MaxHistory, MaxHistory-2) + thisSaga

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
	history, err := arrayOf(c.History)
	var pending []byte
	if err == nil {
		pending, err = json.Marshal(&r.Pending)
	}
	if err != nil {
		return err
	}
	var stuckAt *int64
	if !c.StuckAt.IsZero() {
		stuckAt = new(c.StuckAt.UnixMicro())
	}
	chosen, args := s.choose(r.Tenant, r.ID, c.Step, string(r.State), string(pending), history)
	return lent.Queue(ctx, tx, chosen.save, append(args, r.Entries+len(c.History), string(r.Status), r.Version, c.Stepped, stuckAt, r.Status.Ended())...)
}

var inQuotes = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// arrayOf writes entries as PostgreSQL's literal of an array, which can travel as any other text.
func arrayOf(entries []Entry) (string, error) {
	elements := make([]string, len(entries))
	for i := range entries {
		element, err := json.Marshal(&entries[i])
		if err != nil {
			return "", err
		}
		elements[i] = `"` + inQuotes.Replace(string(element)) + `"`
	}
	return "{" + strings.Join(elements, ",") + "}", nil
}

// withoutData is what expiry and erasure set.
const withoutData = `ended_at = clock_timestamp(), stuck_at = NULL, step = '', state = NULL, pending = NULL, history = '{}', entries = 0`

// endedBefore takes a batch of the sagas that have had one of some statuses for $3
// microseconds. A row that a late event has locked is left for the next time.
func endedBefore(statuses string) string {
	return fmt.Sprintf(`ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.saga WHERE consumer = %s AND name = %s AND status IN (%s) AND ended_at < now() - $3::bigint * interval '1 microsecond'
		LIMIT 1000 FOR UPDATE SKIP LOCKED))`, session.AsText(1), session.AsText(2), statuses)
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
	tag, err := tx.Exec(ctx, statement, []byte(s.consumer), []byte(s.name), retention.Microseconds())
	return tag.RowsAffected(), s.schema.Explain(err)
}
