package inboxstore

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/session"
)

// A gate is what a row of inbox_aside waits for, if that is neither a time nor its
// key. Polls open a pause's gate for all its rows. At a turn gate each row is leased.
const (
	pauseGates = "pause:"
	turnGates  = "turn:"
)

// PauseGate names the gate at which the rows of a paused type wait.
func PauseGate(storedType string) string { return pauseGates + storedType }

// TurnGate names the gate at which the rows of one type and group wait for a lease.
// With an empty group it is also the beginning of all that type's gates, and of no other's.
func TurnGate(storedType, storedGroup string) string {
	return turnGates + strconv.QuoteToASCII(storedType) + storedGroup
}

// SplitTurnGate undoes TurnGate. The type is empty for any other gate.
func SplitTurnGate(gate string) (storedType, storedGroup string) {
	rest, _ := strings.CutPrefix(gate, turnGates)
	quoted, _ := strconv.QuotedPrefix(rest)
	storedType, _ = strconv.Unquote(quoted)
	return storedType, rest[len(quoted):]
}

const (
	closeBreakersSQL = `UPDATE {schema}.inbox_gate AS g SET failing_keys = '{}', open_since = NULL, probe_at = NULL
		FROM (SELECT gate, open_since FROM {schema}.inbox_gate WHERE consumer = $1 AND gate = ANY ($2::text[]) AND failing_keys <> '{}' FOR UPDATE) AS was
		WHERE (g.consumer, g.gate) = ($1, was.gate) RETURNING g.gate, was.open_since IS NOT NULL`

	// The upsert locks the row, so that the two statements after it see every other failure.
	lockBreakerSQL = `INSERT INTO {schema}.inbox_gate (consumer, gate) VALUES ($1, $2)
		ON CONFLICT ON CONSTRAINT inbox_gate_pkey DO UPDATE SET used_at = now() RETURNING open_since IS NOT NULL`

	closedBreaker  = ` WHERE (consumer, gate) = ($1, $2) AND open_since IS NULL`
	countKeySQL    = `UPDATE {schema}.inbox_gate SET failing_keys = failing_keys || $3::bigint` + closedBreaker + ` AND $3::bigint <> ALL (failing_keys)`
	openBreakerSQL = `UPDATE {schema}.inbox_gate SET open_since = now(), probe_at = now() + $4::float8 * interval '1 s'` +
		closedBreaker + ` AND cardinality(failing_keys) >= $3::bigint`

	// A row of inbox_aside waits at the gate g.
	gateHasRows = `EXISTS (SELECT FROM {schema}.inbox_aside AS a
		WHERE (a.consumer, a.waits_for) = (g.consumer, g.gate) AND a.waits_for <> 'key' AND a.parked_at IS NULL OFFSET 0)`

	removeGatesSQL = `DELETE FROM {schema}.inbox_gate WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.inbox_gate AS g
		WHERE consumer = $1 AND greatest(used_at, next_at) < now() - $2::float8 * interval '1 s' AND NOT ` + gateHasRows + `
		LIMIT 1000 FOR UPDATE SKIP LOCKED))`
)

// Failure is a message's failure, as its gate's breaker sees it.
type Failure struct {
	Gate string
	// KeyHash stands for its key. It is nil if the failure does not count.
	KeyHash *int64
	// AfterSuccess says that another message has succeeded since the gate was last told of one.
	AfterSuccess bool
	// The breaker opens at this many keys, and lets the first probe through after Probe.
	BreakAfter int
	Probe      time.Duration
}

// Breaker is what a Failure found, and what it did.
type Breaker struct{ WasOpen, Opened, Closed bool }

// Failed tells a gate's breaker of a failure.
func (c *Consumer) Failed(ctx context.Context, f Failure) (b Breaker, err error) {
	trip := indexedTrip()
	if f.AfterSuccess {
		c.queueSuccesses(trip, []string{f.Gate}, func(string) { b.Closed = true })
	}
	session.Scan(trip.Queue(c.schema.SQL(lockBreakerSQL), c.name, f.Gate), &b.WasOpen)
	if f.KeyHash != nil {
		trip.Queue(c.schema.SQL(countKeySQL), c.name, f.Gate, *f.KeyHash)
		trip.Queue(c.schema.SQL(openBreakerSQL), c.name, f.Gate, f.BreakAfter, f.Probe.Seconds()).Exec(func(tag pgconn.CommandTag) error {
			b.Opened = tag.RowsAffected() > 0
			return nil
		})
	}
	err = c.send(ctx, trip)
	return b, err
}

// queueSuccesses makes breakers forget their failures, and calls closed for each that was open.
func (c *Consumer) queueSuccesses(trip *pgx.Batch, gates []string, closed func(gate string)) {
	var gate string
	var wasOpen bool
	session.ScanEach(trip.Queue(c.schema.SQL(closeBreakersSQL), c.name, gates), []any{&gate, &wasOpen}, func() {
		if wasOpen {
			closed(gate)
		}
	})
}

// RemoveGates deletes a batch of the rows of gates that nothing waits at, and that have not been used for a while.
func (c *Consumer) RemoveGates(ctx context.Context, unusedFor time.Duration) (removed int64, err error) {
	trip := indexedTrip()
	trip.Queue(c.schema.SQL(removeGatesSQL), c.name, unusedFor.Seconds()).Exec(func(tag pgconn.CommandTag) error {
		removed = tag.RowsAffected()
		return nil
	})
	err = c.send(ctx, trip)
	return removed, err
}
