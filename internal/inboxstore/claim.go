package inboxstore

import (
	"cmp"
	"context"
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
	// RowsAhead counts the rows that its key has aside.
	RowsAhead int
	// TooOld says that an earlier claim of it may have been cleaned up.
	TooOld bool
}

// Duplicate reports whether the identity was claimed before.
func (f Finding) Duplicate() bool { return f.FirstClaimed != 0 }

// Differs reports a duplicate whose first payload is known to have had another hash.
func (f Finding) Differs(hash int64) bool { return f.FirstHash != 0 && f.FirstHash != hash }

const (
	claimSQL = `SELECT place, coalesce((extract(epoch FROM first_time) * 1e6)::bigint, 0), coalesce(first_hash, 0), rows_ahead, too_old
		FROM {schema}.inbox_claim_messages($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)`

	respellSQL = `SELECT {schema}.inbox_respell($1, $2, m.biz_id, m.source, m.type, m.occurrence)
		FROM unnest($3::text[], $4::text[], $5::text[], $6::text[]) AS m(biz_id, source, type, occurrence)`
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

// Claim inserts claims, and returns a finding for each. It waits for any other
// transaction that holds one of them. An identity that comes twice belongs to
// the first. foreignEncoding is as in lent.Loan.ForeignEncoding.
func (c *Consumer) Claim(trip *pgx.Batch, claims []Claim, foreignEncoding string) []Finding {
	bids := make([]bid, 0, len(claims))
	for i := range claims {
		bids = append(bids, bid{claims[i].Identity, i, false})
		if former := claims[i].Formerly; former != (identity.Parts{}) && former != claims[i].Identity {
			bids = append(bids, bid{former, i, true})
		}
	}
	slices.SortFunc(bids, func(a, b bid) int { return cmp.Or(inLockOrder(a.Parts, b.Parts), a.claim-b.claim) })

	var (
		n       = len(bids)
		ids     = newColumns(n)
		owners  = make([]bid, 0, n) // of each row that is sent
		repeats = map[int][]bid{}   // the later bids for a row's identity

		messageIDs, topics, keys = make([]string, 0, n), make([]string, 0, n), make([]string, 0, n)
		times, hashes            = make([]pgtype.Timestamptz, 0, n), make([]int64, 0, n)
	)
	for i, b := range bids {
		if i > 0 && b.Parts == bids[i-1].Parts {
			repeats[len(owners)-1] = append(repeats[len(owners)-1], b)
			continue
		}
		m := &claims[b.claim]
		at := pgtype.Timestamptz{Time: m.Time.UTC(), Valid: true}
		if m.Time.IsZero() {
			at.InfinityModifier = pgtype.Infinity
		}
		ids.add(b.Parts)
		owners, times, hashes = append(owners, b), append(times, at), append(hashes, m.Hash)
		messageIDs, topics, keys = append(messageIDs, m.MessageID), append(topics, m.Key.Topic), append(keys, m.Key.Key)
	}

	if foreignEncoding != "" {
		trip.Queue(c.schema.SQL(respellSQL), foreignEncoding, c.name, ids.bizIDs, ids.sources, ids.types, ids.occurrences)
	}
	findings := make([]Finding, len(claims))
	trip.Queue(c.claim, c.name, ids.bizIDs, ids.sources, ids.types, ids.occurrences, messageIDs, times, hashes, topics, keys).
		Query(func(rows pgx.Rows) error {
			var place int
			var row Finding
			ofRows := make([]Finding, len(owners))
			_, err := pgx.ForEachRow(rows, []any{&place, &row.FirstClaimed, &row.FirstHash, &row.RowsAhead, &row.TooOld}, func() error {
				ofRows[place-1].add(row)
				return nil
			})
			for i, found := range ofRows {
				owners[i].learn(found, claims, findings)
				for _, b := range repeats[i] {
					found.add(Finding{FirstClaimed: time.Now().UnixMicro(), FirstHash: hashes[i]})
					b.learn(Finding{FirstClaimed: found.FirstClaimed, FirstHash: found.FirstHash}, claims, findings)
				}
			}
			return err
		})
	return findings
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

const importSQL = `INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence)
	SELECT $1, unnest($2::text[]), unnest($3::text[]), unnest($4::text[]), unnest($5::text[]) ON CONFLICT DO NOTHING`

// Import claims identities without a message, in a transaction of its own, and
// returns how many were new. It sorts ids.
func (c *Consumer) Import(ctx context.Context, ids []identity.Parts) (added int64, err error) {
	slices.SortFunc(ids, inLockOrder)
	parts := newColumns(len(ids))
	for _, id := range ids {
		parts.add(id)
	}
	err = session.Transact(ctx, c.pool, func(tx pgx.Tx) error {
		var trip pgx.Batch
		trip.Queue(c.schema.SQL(importSQL), c.name, parts.bizIDs, parts.sources, parts.types, parts.occurrences).
			Exec(func(tag pgconn.CommandTag) error {
				added = tag.RowsAffected()
				return nil
			})
		trip.Queue(c.schema.SQL(awaitStandbySQL))
		return tx.SendBatch(ctx, &trip).Close()
	})
	return added, c.schema.Explain(err)
}
