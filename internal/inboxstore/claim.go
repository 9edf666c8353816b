package inboxstore

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
)

// Claim is a message's bid for its identity.
type Claim struct {
	Identity identity.Parts
	// Formerly, unless zero, is the identity that an earlier release gave the
	// message. It is claimed too. An earlier claim of it makes the message a duplicate.
	Formerly identity.Parts
	// Tombstone says that Formerly may be the identity of the event before it. So
	// only a claim with the same payload is the tombstone's own.
	Tombstone bool
	MessageID string
	Key       Key
	Time      time.Time // zero if unknown
	Hash      int64     // of the payload
}

// Finding is the answer to a Claim. It is zero for a message that may simply be applied.
type Finding struct {
	// FirstClaimed is set for a duplicate, in microseconds since 1970. FirstHash
	// is the hash of the payload that it had then, or 0 if that is unknown.
	FirstClaimed, FirstHash int64
	// RowsAhead is 0 unless its key has rows aside, and then about how many count
	// against the cap on held rows. Gated says that the oldest waits at a gate.
	RowsAhead int
	Gated     bool
	// TooOld says that an earlier claim of it may have been cleaned up.
	TooOld bool
}

// Duplicate reports whether the identity was claimed before.
func (f Finding) Duplicate() bool { return f.FirstClaimed != 0 }

// Differs reports a duplicate whose first payload is known to have had another hash.
func (f Finding) Differs(hash int64) bool { return f.FirstHash != 0 && f.FirstHash != hash }

// One message's values go as scalars, which cost far less than arrays of one.
const (
	insertClaims = `INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence, event_time, message_id, payload_hash) `

	claimOneSQL  = insertClaims + `VALUES ($1, $2, $3, $4, $5, coalesce(nullif($6::timestamptz, 'infinity'), now()), $7, $8) ON CONFLICT DO NOTHING`
	claimManySQL = insertClaims + `SELECT $1, unnest($2::text[]), unnest($3::text[]), unnest($4::text[]), unnest($5::text[]),
			unnest(array_replace($6::timestamptz[], 'infinity', now())), unnest($7::text[]), unnest($8::bigint[])
		ON CONFLICT DO NOTHING RETURNING biz_id, source, type, occurrence`

	firstClaimsSQL = `SELECT * FROM {schema}.inbox_first_claims($1, $2, $3, $4, $5)`

	respellSQL = `SELECT {schema}.inbox_respell($1, $2, $3, $4, $5, $6)`
)

// bid is one identity of the claim at an index.
type bid struct {
	identity.Parts
	claim  int
	former bool
}

// inLockOrder is the order in which everyone inserts claims, so that two
// transactions with the same identities cannot deadlock.
func inLockOrder(a, b identity.Parts) int {
	if order := cmp.Compare(a.BizID, b.BizID); order != 0 {
		return order
	}
	return cmp.Or(cmp.Compare(a.Source, b.Source), cmp.Compare(a.Type, b.Type), cmp.Compare(a.Occurrence, b.Occurrence))
}

// Claiming is a claim of messages that is under way.
type Claiming struct {
	consumer *Consumer
	claims   []Claim
	bids     []bid      // in lock order
	rows     []claimRow // one for each distinct identity
	// obstaclesKnown is false while Finish has yet to ask about them.
	obstaclesKnown bool
}

// claimRow is an identity that is sent, and what PostgreSQL has said of it.
type claimRow struct {
	bids     []bid // the first owns it
	inserted bool
	found    Finding
}

// Claim inserts claims. It waits for any other transaction that holds one of
// them. An identity that comes twice belongs to the first. foreignEncoding is as
// in lent.Loan.ForeignEncoding. Unless epoch is nil, it gets the database's
// epoch. Call Finish after the round trip.
func (c *Consumer) Claim(trip *pgx.Batch, claims []Claim, foreignEncoding string, epoch *int64) *Claiming {
	g := &Claiming{consumer: c, claims: claims, bids: make([]bid, 0, len(claims)), rows: make([]claimRow, 0, len(claims))}
	for i := range claims {
		g.bids = append(g.bids, bid{claims[i].Identity, i, false})
		if former := claims[i].Formerly; former != (identity.Parts{}) && former != claims[i].Identity {
			g.bids = append(g.bids, bid{former, i, true})
		}
	}
	slices.SortFunc(g.bids, func(a, b bid) int { return cmp.Or(inLockOrder(a.Parts, b.Parts), a.claim-b.claim) })
	first := 0
	for i, b := range g.bids {
		if i+1 < len(g.bids) && g.bids[i+1].Parts == b.Parts {
			continue
		}
		g.rows, first = append(g.rows, claimRow{bids: g.bids[first : i+1]}), i+1
		if foreignEncoding != "" {
			trip.Queue(c.schema.SQL(respellSQL), foreignEncoding, c.name, b.BizID, b.Source, b.Type, b.Occurrence)
		}
	}

	if len(g.rows) == 1 {
		g.queueOne(trip)
	} else {
		g.queueMany(trip)
	}
	g.queueCheck(trip, epoch)
	return g
}

func (g *Claiming) queueOne(trip *pgx.Batch) {
	c, row := g.consumer, &g.rows[0]
	id, m := row.bids[0], &g.claims[row.bids[0].claim]
	trip.Queue(c.claimOne, c.name, id.BizID, id.Source, id.Type, id.Occurrence, timeOrInfinity(m.Time), m.MessageID, m.Hash).Exec(func(tag pgconn.CommandTag) error {
		row.inserted = tag.RowsAffected() > 0
		return nil
	})
}

func (g *Claiming) queueMany(trip *pgx.Batch) {
	var (
		c, n       = g.consumer, len(g.rows)
		ids        = newColumns(n)
		messageIDs = make([]string, n)

		times, hashes = make([]pgtype.Timestamptz, n), make([]int64, n)
	)
	for i, row := range g.rows {
		m := &g.claims[row.bids[0].claim]
		ids.add(row.bids[0].Parts)
		messageIDs[i], times[i], hashes[i] = m.MessageID, timeOrInfinity(m.Time), m.Hash
	}
	trip.Queue(c.claimMany, c.name, ids.bizIDs, ids.sources, ids.types, ids.occurrences, times, messageIDs, hashes).Query(func(rows pgx.Rows) error {
		for next := 0; rows.Next(); next++ {
			v := rows.RawValues() // text is the same in both of PostgreSQL's formats
			// The rows come back as they were sent, so only a duplicate calls for a search.
			if next < n && string(v[0]) == ids.bizIDs[next] && string(v[1]) == ids.sources[next] &&
				string(v[2]) == ids.types[next] && string(v[3]) == ids.occurrences[next] {
				g.rows[next].inserted = true
				continue
			}
			id := identity.Parts{BizID: string(v[0]), Source: string(v[1]), Type: string(v[2]), Occurrence: string(v[3])}
			i, found := slices.BinarySearchFunc(g.rows, id, func(row claimRow, id identity.Parts) int { return inLockOrder(row.bids[0].Parts, id) })
			if !found {
				return fmt.Errorf("the database has changed the text of identity %q: check its encoding", id)
			}
			g.rows[i].inserted, next = true, i
		}
		return rows.Err()
	})
}

// timeOrInfinity is infinity for the zero time. So a message whose time is unknown is never too old.
func timeOrInfinity(t time.Time) pgtype.Timestamptz {
	if t.IsZero() {
		return pgtype.Timestamptz{InfinityModifier: pgtype.Infinity, Valid: true}
	}
	return pgtype.Timestamptz{Time: t.UTC(), Valid: true}
}

// Finish returns a finding for each claim. If there are duplicates, or may be
// obstacles, it first asks about them in a second round trip of the same transaction.
func (g *Claiming) Finish(send func(*pgx.Batch) error) ([]Finding, error) {
	var trip pgx.Batch
	if !g.obstaclesKnown {
		g.queueObstacles(&trip)
	}
	var ids columns
	var duplicates []*claimRow
	for i := range g.rows {
		if row := &g.rows[i]; !row.inserted {
			ids.add(row.bids[0].Parts)
			duplicates = append(duplicates, row)
		}
	}
	if len(duplicates) > 0 {
		var place int
		var first, hash int64
		session.ScanEach(trip.Queue(g.consumer.firstClaims, g.consumer.name, ids.bizIDs, ids.sources, ids.types, ids.occurrences), []any{&place, &first, &hash},
			func() {
				duplicates[place-1].found.FirstClaimed, duplicates[place-1].found.FirstHash = max(first, 1), hash
			})
	}
	if trip.Len() > 0 {
		if err := send(&trip); err != nil {
			return nil, err
		}
	}

	findings := make([]Finding, len(g.claims))
	for _, row := range g.rows {
		found := row.found
		row.bids[0].learn(found, g.claims, findings)
		for _, repeat := range row.bids[1:] {
			found.add(Finding{FirstClaimed: time.Now().UnixMicro(), FirstHash: g.claims[row.bids[0].claim].Hash})
			repeat.learn(Finding{FirstClaimed: found.FirstClaimed, FirstHash: found.FirstHash}, g.claims, findings)
		}
	}
	return findings, nil
}

// learn adds what was found for a bid's identity to the finding of its claim.
func (b *bid) learn(found Finding, claims []Claim, findings []Finding) {
	if b.former && claims[b.claim].Tombstone && found.Differs(claims[b.claim].Hash) {
		found.FirstClaimed, found.FirstHash = 0, 0
	}
	findings[b.claim].add(found)
}

func (f *Finding) add(more Finding) {
	if !f.Duplicate() {
		f.FirstClaimed, f.FirstHash = more.FirstClaimed, more.FirstHash
	}
	f.RowsAhead, f.TooOld = max(f.RowsAhead, more.RowsAhead), f.TooOld || more.TooOld
	f.Gated = f.Gated || more.Gated
}

// columns holds identities as SQL takes them: an array for each part.
type columns struct{ bizIDs, sources, types, occurrences []string }

func newColumns(n int) columns {
	return columns{make([]string, 0, n), make([]string, 0, n), make([]string, 0, n), make([]string, 0, n)}
}

func (c *columns) add(id identity.Parts) {
	c.bizIDs, c.sources = append(c.bizIDs, id.BizID), append(c.sources, id.Source)
	c.types, c.occurrences = append(c.types, id.Type), append(c.occurrences, id.Occurrence)
}
