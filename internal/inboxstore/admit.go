package inboxstore

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// gatesPerPage is how many gates one Admit looks over.
const gatesPerPage = 500

// Admission is all that an instance has to tell and ask the turn gates, in one round trip.
type Admission struct {
	// Succeeded names the gates whose breakers may forget their failures.
	Succeeded []string
	// MovedOn has the keys whose oldest row may have changed.
	MovedOn []Key
	// Renew has leases that are about to end, each with the time that it is to last from now.
	Renew []Renewal
	Asks  []Ask
	// Paused lists the paused types.
	Paused []string
	// Survey asks for a page of the gates that have rows, from behind SurveyAfter.
	Survey      bool
	SurveyAfter string
}

// Renewal extends a lease or, with no time, gives it up.
type Renewal struct {
	Row *Row
	For time.Duration
}

// Ask asks one gate for leases. The function inbox_admit explains the fields.
type Ask struct {
	Gate            string
	Lease           time.Duration
	Room, SlotBytes int
	MostRunning     int
	PerSecond       float64
	Probe           time.Duration
	ExpiredBefore   time.Time
}

// Admitted is the answer to an Admission.
type Admitted struct {
	Leased []Leased
	// Waiting says when to ask each of these gates for more.
	Waiting map[string]time.Duration
	// Due has the keys of MovedOn whose oldest row is due, and has no gate to go to.
	Due []Key
	// Closed names the gates whose breakers were open.
	Closed []string
	// SurveyedTo is where the next page of gates begins. It is empty after the last.
	SurveyedTo string

	renewed map[int64]bool // by seq
}

// HasRenewed reports whether a row of Admission.Renew still had its lease, and was not locked.
func (a *Admitted) HasRenewed(row *Row) bool { return a.renewed[row.seq] }

// Leased is a row that the caller may run until its lease ends.
type Leased struct {
	Row
	Message Message
	Gate    string
	// Bytes is its size, as Ask.SlotBytes applies to it.
	Bytes int
}

const (
	// One lock for all of a consumer's gates, since two instances that took several
	// in different orders could deadlock. It ends within the round trip.
	lockGatesSQL = `SELECT pg_advisory_xact_lock(hashtextextended('pgonce gates {schema} ' || $1, 0))`

	// A row that is locked is in its transaction, where nobody else can lease it.
	renewSQL = `UPDATE {schema}.inbox_aside AS a SET retry_at = clock_timestamp() + mine.seconds * interval '1 s'
		FROM (SELECT found.place, r.seconds
			FROM unnest($2::text[], $3::text[], $4::bigint[], $5::bigint[], $6::float8[]) AS r(topic, key, seq, lease, seconds), LATERAL (
				SELECT ctid AS place FROM {schema}.inbox_aside
				WHERE (consumer, topic, key, seq) = ($1, r.topic, r.key, r.seq) AND lease + 0 = r.lease FOR UPDATE SKIP LOCKED) AS found
		) AS mine WHERE a.ctid = mine.place RETURNING a.seq`

	// Sends each key's oldest row to its own gate. The trigger on deletes is not enough:
	// it misses a row that is being stored just then, and leaves the rest to a poll.
	moveOnSQL = `WITH oldest AS MATERIALIZED (
			SELECT a.* FROM unnest($2::text[], $3::text[]) AS k(topic, key), LATERAL (
				SELECT ctid AS place, topic, key, waits_for, own_gate, parked_at, retry_at FROM {schema}.inbox_aside
				WHERE (consumer, topic, key) = ($1, k.topic, k.key) ORDER BY seq LIMIT 1) AS a
			WHERE coalesce(a.waits_for, 'key') = 'key' AND a.parked_at IS NULL AND a.retry_at <= clock_timestamp()
		), moved AS (
			UPDATE {schema}.inbox_aside SET waits_for = own_gate WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.inbox_aside WHERE ctid = ANY (ARRAY(SELECT place FROM oldest WHERE own_gate IS NOT NULL)) FOR UPDATE SKIP LOCKED))
			RETURNING topic, key
		)
		SELECT topic, key, CASE WHEN (topic, key) IN (SELECT * FROM moved) THEN own_gate ELSE '' END FROM oldest`

	admitSQL = `SELECT gate, {schema}.inbox_admit($1, gate, $2, lease, room, slot_bytes, most_running, per_second, probe, expired_before, $3)
		FROM unnest($4::text[], $5::float8[], $6::bigint[], $7::bigint[], $8::bigint[], $9::float8[], $10::float8[], $11::timestamptz[])
			AS ask(gate, lease, room, slot_bytes, most_running, per_second, probe, expired_before)`

	leasedSQL = `SELECT waits_for, topic, key, coalesce(octet_length(payload), 0) + pg_column_size(headers), ` + rowColumns + `
		FROM {schema}.inbox_aside WHERE consumer = $1 AND waits_for = ANY ($2::text[]) AND lease = $3`

	// Each step jumps along the index to the next gate, and lands on its row that is due first.
	surveySQL = `WITH RECURSIVE gate AS (
			SELECT $2::text COLLATE "C" AS name, now() AS due, 0 AS n
			UNION ALL
			SELECT next.waits_for, next.retry_at, n + 1 FROM gate, LATERAL (
				SELECT waits_for, retry_at FROM {schema}.inbox_aside
				WHERE consumer = $1 AND waits_for <> 'key' AND parked_at IS NULL AND waits_for > gate.name ORDER BY waits_for, retry_at LIMIT 1
			) AS next WHERE n < $3
		)
		SELECT name, extract(epoch FROM least(greatest(due, now()), now() + interval '1 hour') - now())::float8, n = $3 FROM gate WHERE n > 0`
)

// Admit leases rows at turn gates. If it fails, some may be leased all the same, and
// fall due again when their leases end.
func (c *Consumer) Admit(ctx context.Context, a Admission) (Admitted, error) {
	got, lease := Admitted{Waiting: map[string]time.Duration{}}, 1+rand.Int64N(1<<62)
	trip := indexedTrip()
	if len(a.Succeeded)+len(a.Asks) > 0 {
		trip.Queue(c.schema.SQL(lockGatesSQL), c.name)
	}
	if len(a.Succeeded) > 0 {
		c.queueSuccesses(trip, a.Succeeded, func(gate string) { got.Closed = append(got.Closed, gate) })
	}
	c.queueRenewals(trip, a.Renew, &got)
	c.queueMoveOn(trip, a.MovedOn, &got)
	if len(a.Asks) > 0 {
		gates := c.queueAsks(trip, a, lease, &got)
		// The payloads are read in a second transaction. A client that froze while they
		// were on their way would otherwise keep the lock from all other instances.
		trip.Queue(`COMMIT`)
		trip.QueuedQueries = append(trip.QueuedQueries, indexedTrip().QueuedQueries...)
		var one Leased
		c.queueRows(trip, leasedSQL, []any{c.name, gates, lease}, []any{&one.Gate, &one.key.Topic, &one.key.Key, &one.Bytes}, func(row Row, m Message) {
			row.key, row.lease = one.key, lease
			got.Leased = append(got.Leased, Leased{row, m, one.Gate, one.Bytes})
		})
	}
	if a.Survey {
		c.queueSurvey(trip, a.SurveyAfter, &got)
	}
	err := c.send(ctx, trip)
	return got, err
}

func (c *Consumer) queueRenewals(trip *pgx.Batch, renewals []Renewal, got *Admitted) {
	if len(renewals) == 0 {
		return
	}
	var (
		topics, keys []string
		seqs, leases []int64
		seconds      []float64
	)
	for _, r := range renewals {
		topics, keys = append(topics, r.Row.key.Topic), append(keys, r.Row.key.Key)
		seqs, leases, seconds = append(seqs, r.Row.seq), append(leases, r.Row.lease), append(seconds, r.For.Seconds())
	}
	var seq int64
	got.renewed = map[int64]bool{}
	session.ScanEach(trip.Queue(c.schema.SQL(renewSQL), c.name, topics, keys, seqs, leases, seconds), []any{&seq}, func() { got.renewed[seq] = true })
}

func (c *Consumer) queueMoveOn(trip *pgx.Batch, moved []Key, got *Admitted) {
	if len(moved) == 0 {
		return
	}
	var topics, keys []string
	for _, k := range moved {
		topics, keys = append(topics, k.Topic), append(keys, k.Key)
	}
	var key Key
	var gate string
	session.ScanEach(trip.Queue(c.schema.SQL(moveOnSQL), c.name, topics, keys), []any{&key.Topic, &key.Key, &gate}, func() {
		if gate == "" {
			got.Due = append(got.Due, key)
		} else {
			got.Waiting[gate] = 0
		}
	})
}

func (c *Consumer) queueAsks(trip *pgx.Batch, a Admission, lease int64, got *Admitted) (gates []string) {
	var (
		leases, rates, probes        []float64
		rooms, slotBytes, mostAtOnce []int64
		expiredBefore                []time.Time
	)
	for _, ask := range a.Asks {
		gates, expiredBefore = append(gates, ask.Gate), append(expiredBefore, ask.ExpiredBefore.UTC())
		leases, rates, probes = append(leases, ask.Lease.Seconds()), append(rates, ask.PerSecond), append(probes, ask.Probe.Seconds())
		rooms, slotBytes, mostAtOnce = append(rooms, int64(ask.Room)), append(slotBytes, int64(ask.SlotBytes)), append(mostAtOnce, int64(ask.MostRunning))
	}
	var gate string
	var again *float64
	asked := trip.Queue(c.schema.SQL(admitSQL), c.name, lease, append([]string{}, a.Paused...),
		gates, leases, rooms, slotBytes, mostAtOnce, rates, probes, expiredBefore)
	session.ScanEach(asked, []any{&gate, &again}, func() {
		if again != nil {
			got.Waiting[gate] = duration(*again)
		}
	})
	return gates
}

func (c *Consumer) queueSurvey(trip *pgx.Batch, after string, got *Admitted) {
	var (
		gate     string
		seconds  float64
		endsPage bool
	)
	survey := trip.Queue(c.schema.SQL(surveySQL), c.name, cmp.Or(after, turnGates), gatesPerPage)
	session.ScanEach(survey, []any{&gate, &seconds, &endsPage}, func() {
		if _, known := got.Waiting[gate]; !known {
			got.Waiting[gate] = duration(seconds)
		}
		if endsPage {
			got.SurveyedTo = gate
		}
	})
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }
