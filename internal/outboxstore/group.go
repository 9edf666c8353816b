package outboxstore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// LookAtOnce is the most outboxes for one call of [Group.Look]. Each renewal is a
// subtransaction, and one transaction with over 64 of those slows every other session.
const LookAtOnce = 60

// Group is the outboxes of one database that share a pool.
//
// Its statements call a function that every migrated schema has. Any schema's copy
// serves them all, so the group uses one until that fails, and then the next.
type Group struct {
	pool *pgxpool.Pool
	// connections and audits have a value for each that the outboxes' own statements take.
	connections, audits chan struct{}
	// failures counts the copies that have failed, and so picks the one to use.
	failures atomic.Uint32
}

// NewGroup keeps two of the pool's connections for the shared statements. It does not connect.
func NewGroup(pool *pgxpool.Pool) *Group {
	own := max(pool.Stat().MaxConns()-2, 1)
	return &Group{pool: pool, connections: make(chan struct{}, own), audits: make(chan struct{}, max(own/2, 1))}
}

// Store returns a store that takes turns at the pool with the group's others: see turns.go.
func (g *Group) Store(name schema.Name) *Store {
	s := New(g.pool, name)
	s.group, s.connections = g, make(chan struct{}, connectionsPerOutbox)
	return s
}

// call runs a statement with the function of one of the schemas.
func (g *Group) call(schemas []schema.Name, statement func(*Store) error) (err error) {
	for range min(len(schemas), LookAtOnce) {
		name := schemas[int(g.failures.Load())%len(schemas)]
		err = statement(&Store{pool: g.pool, schema: name})
		if !isAboutSchema(err) {
			break
		}
		g.failures.Add(1)
	}
	return err
}

// isAboutSchema reports whether a statement may have failed for the function that it called.
func isAboutSchema(err error) bool {
	if _, connecting := errors.AsType[*pgconn.ConnectError](err); connecting {
		return false
	}
	// An internal error comes from a function that is dropped while it is being called.
	code := session.Code(err)
	return errors.Is(err, schema.ErrNotMigrated) || pgerrcode.IsSyntaxErrororAccessRuleViolation(code) ||
		code == pgerrcode.InvalidSchemaName || code == pgerrcode.InternalError || pgerrcode.IsPLpgSQLError(code)
}

// Look is the state of one outbox, as the SQL function outbox_look gives it.
type Look struct {
	// Err says why the rest is missing.
	Err error `json:"-"`
	// Server and Xmax are the database's.
	Server Server `json:"-"`
	Xmax   uint64 `json:"-"`

	Version int `json:"version"`
	// Holder is empty if the lease is free, and WantedBy if no relay asks for it.
	Holder   string `json:"holder"`
	WantedBy string `json:"wanted_by"`
	Term     int64  `json:"term"`
	// These four are the stored cursor's.
	Revision int64     `json:"revision"`
	Mark     int64     `json:"mark"`
	IDAtMark string    `json:"id_at_mark"`
	Newest   time.Time `json:"newest"`
	// Sequence is the OID of outbox_position.
	Sequence     uint32 `json:"sequence"`
	LastPosition int64  `json:"last_position"`
	// Due says that [Lease.ReleaseDue] has work, and Unparked that [Lease.TakeUnparked] may have.
	Due      bool `json:"due"`
	Unparked bool `json:"unparked"`
	// BrokersReached is that of the holder's [Report].
	BrokersReached *int `json:"brokers_reached"`
}

// Sighting is the look in the form that [Store.Acquire] gives.
func (l Look) Sighting() Sighting {
	return Sighting{Server: l.Server, Xmax: l.Xmax, Revision: l.Revision, Mark: l.Mark, MarkID: l.IDAtMark, Newest: l.Newest}
}

// Unchanged reports whether two looks show that no event has come or is waiting, and that the same relay is at work.
func (l Look) Unchanged(earlier Look) bool {
	return l.Err == nil && earlier.Err == nil && !l.Due && l.BrokersReached == nil && l.Server == earlier.Server &&
		l.Holder == earlier.Holder && l.Term == earlier.Term && l.Revision == earlier.Revision && l.LastPosition == earlier.LastPosition
}

// Renewal names the leases that [Group.Look] is to renew.
type Renewal struct {
	Holder   string
	Duration time.Duration
	// Terms has an element for each schema, 0 where the holder has no lease.
	Terms []int64
}

const lookSQL = `
	SELECT look::text, coalesce(error_code, ''), coalesce(error_message, ''), pg_snapshot_xmax(pg_current_snapshot())::text::bigint
	FROM {schema}.outbox_look_at($1::text[], $2::text, $3::bigint[], make_interval(secs => $4))`

// Look returns a look for each of up to LookAtOnce schemas, from one transaction. What
// is wrong with one schema is in its look. A nil renewal only reads.
func (g *Group) Look(ctx context.Context, schemas []schema.Name, renewal *Renewal) (looks []Look, err error) {
	r := Renewal{Terms: make([]int64, len(schemas))}
	if renewal != nil {
		r = *renewal
	}
	names := make([]string, len(schemas))
	for i, name := range schemas {
		names[i] = string(name)
	}
	var server Server
	var readOnly bool
	err = g.call(schemas, func(s *Store) error {
		looks = nil
		var encoded []byte
		var failure pgconn.PgError
		var xmax uint64
		return s.write(ctx, statementTimeout, func(b *pgx.Batch) {
			session.Scan(b.Queue(describeServerSQL), &server.Started, &server.Synchronous, &readOnly)
			session.ScanEach(b.Queue(s.schema.SQL(lookSQL), names, r.Holder, r.Terms, r.Duration.Seconds()),
				[]any{&encoded, &failure.Code, &failure.Message, &xmax}, func() {
					if len(looks) < len(schemas) {
						look := decodeLook(schemas[len(looks)], encoded, failure)
						look.Server, look.Xmax = server, xmax
						looks = append(looks, look)
					}
				})
		})
	})
	switch {
	case err == nil && readOnly && renewal != nil:
		err = session.ErrReadOnly
		session.LeaveIfReadOnly(g.pool, err)
	case err == nil && len(looks) != len(schemas):
		err = errors.New("the function outbox_look_at has been changed: restore it")
		g.failures.Add(1)
	case isAboutSchema(err): // Each of these schemas has failed, which says nothing about the database's others.
		return slices.Repeat([]Look{{Err: err}}, len(schemas)), nil
	}
	return looks, err
}

func decodeLook(name schema.Name, encoded []byte, failure pgconn.PgError) (look Look) {
	if failure.Code != "" {
		failure.Severity = "ERROR"
		return Look{Err: name.Explain(&failure)}
	}
	if err := json.Unmarshal(encoded, &look); err != nil {
		return Look{Err: fmt.Errorf("read the result of outbox_look: %w", err)}
	}
	if look.Version < schema.Version {
		return Look{Err: name.NotMigrated()}
	}
	return look
}

// Watched is an outbox's sequence, and the last position that it is known to have handed out.
type Watched struct {
	Schema   schema.Name
	Sequence uint32
	Seen     int64
}

const awaitPositionsSQL = `
	SELECT {schema}.outbox_await_position($1::oid[]::regclass[], $2::bigint[],
		$3::bigint * interval '1 microsecond', $4::bigint * interval '1 microsecond')::oid[]`

// AwaitPositions is [Store.AwaitPosition] for many outboxes. It returns the sequences
// that have moved, or that cannot be read.
func (g *Group) AwaitPositions(ctx context.Context, watched []Watched, nap, timeout time.Duration) (moved []uint32, err error) {
	watched = slices.SortedFunc(slices.Values(watched), func(a, b Watched) int { return int(a.Sequence) - int(b.Sequence) })
	schemas, sequences, seen := make([]schema.Name, len(watched)), make([]uint32, len(watched)), make([]int64, len(watched))
	for i, w := range watched {
		schemas[i], sequences[i], seen[i] = w.Schema, w.Sequence, w.Seen
	}
	ctx, cancel := context.WithTimeout(ctx, timeout+statementTimeout)
	defer cancel()
	err = g.call(schemas, func(s *Store) error {
		return g.pool.QueryRow(ctx, s.schema.SQL(awaitPositionsSQL), sequences, seen, nap.Microseconds(), timeout.Microseconds()).Scan(&moved)
	})
	return moved, err
}
