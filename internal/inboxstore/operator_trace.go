package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// The messages with the biz IDs @biz_ids that are aside or were discarded. Such a
// row usually says that its identity's claim is not applied. There are two exceptions.
//
// A discard that is older than the claim is left out: an operator has deleted the
// first claim, and the message has come again.
//
// A mismatch says nothing of the claim, which belongs to the first payload, unless
// its discard had to make that claim anew. No column tells a mismatch from the first
// payload, and even their message IDs may be equal. But each parked mismatch is
// noted once, and came after the first. So where n are noted under an identity and
// a message ID, the newest n rows with those are the mismatches.
const opUnappliedSQL = `
	WITH stopped AS MATERIALIZED (
		SELECT 'aside' AS state, NULL::timestamptz AS discarded_at, NULL::timestamptz AS claimed_at, unprovable AS may_be_mismatch,
			seq, biz_id, consumer, source, type, occurrence, message_id
		FROM {schema}.inbox_aside WHERE biz_id = ANY (@biz_ids::text[])
		UNION ALL
		SELECT 'discarded', discarded_at, (SELECT i.applied_at FROM {schema}.inbox AS i
				WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (d.biz_id, d.consumer, d.source, d.type, d.occurrence)),
			true, seq, biz_id, consumer, source, type, occurrence, message_id
		FROM {schema}.inbox_discarded AS d WHERE biz_id = ANY (@biz_ids::text[])
	), noted AS (
		SELECT biz_id, consumer, source, type, occurrence, message_id, count(*) AS n FROM {schema}.inbox_mismatch
		WHERE biz_id = ANY (ARRAY(SELECT DISTINCT biz_id FROM stopped WHERE may_be_mismatch)) AND parked
		GROUP BY biz_id, consumer, source, type, occurrence, message_id
	), judged AS (
		SELECT *, may_be_mismatch AND (discarded_at = claimed_at) IS NOT TRUE
			AND coalesce(n, 0) >= row_number() OVER (PARTITION BY biz_id, consumer, source, type, occurrence, message_id ORDER BY seq DESC) AS mismatch
		FROM stopped LEFT JOIN noted USING (biz_id, consumer, source, type, occurrence, message_id)
	)
	SELECT state, biz_id, consumer, source, type, occurrence, message_id, mismatch FROM judged
	WHERE mismatch OR (discarded_at < claimed_at) IS NOT TRUE`

const opInboxTraceSQL = `
WITH unapplied AS MATERIALIZED (` + opUnappliedSQL + `)
(SELECT applied_at, 'applied', consumer, message_id, source, type, biz_id, occurrence, '', '', ''
FROM {schema}.inbox AS i WHERE ` + operatordb.IsTraced + `
	AND (biz_id, consumer, source, type, occurrence) NOT IN (SELECT biz_id, consumer, source, type, occurrence FROM unapplied WHERE NOT mismatch)
LIMIT 5000)
UNION ALL
(SELECT noticed_at, 'mismatch', consumer, message_id, source, type, biz_id, occurrence, topic, key,
	` + opMismatchDetailSQL + ` || CASE WHEN cleared_at IS NULL THEN '' ELSE '; cleared' END
FROM {schema}.inbox_mismatch WHERE ` + operatordb.IsTraced + ` LIMIT 5000)
UNION ALL
(SELECT coalesce(parked_at, stored_at), ` + opInboxStateSQL + `, consumer, message_id, source, type, biz_id, occurrence, topic, key,
	CASE WHEN attempts > 0 THEN 'attempt ' || attempts || ': ' ELSE '' END || reason
FROM {schema}.inbox_aside AS a WHERE ` + operatordb.IsTraced + ` LIMIT 5000)
UNION ALL
(SELECT discarded_at, 'discarded', consumer, message_id, source, type, biz_id, occurrence, topic, key,
	'by ' || discarded_by || ': ' || reason || coalesce(' (' || nullif(failure, '') || ')', '')
FROM {schema}.inbox_discarded WHERE ` + operatordb.IsTraced + ` LIMIT 5000)
UNION ALL
(SELECT created_at, 'intercepted', consumer, '', source, type, biz_id, occurrence, '', '', reason
FROM {schema}.inbox_intercept WHERE ` + operatordb.IsTraced + ` LIMIT 5000)`

// Trace returns what became of some biz IDs in every consumer.
func (o Operator) Trace(ctx context.Context, t operatordb.Traced) ([]operatordb.Step, error) {
	return o.DB.Steps(ctx, opInboxTraceSQL, t.Args())
}

// The archive does not say whether a claim was applied. Only a discard's record can deny it.
const opTraceArchiveSQL = `
	SELECT s.at, s.what, consumer, message_id, source, type, biz_id, occurrence, '', '', ''
	FROM {schema}.inbox_archive AS i, LATERAL (VALUES (applied_at, 'applied'), (archived_at, 'archived')) AS s(at, what)
	WHERE ` + operatordb.InStretch + ` AND ` + operatordb.IsTraced + ` AND (s.what = 'archived' OR NOT EXISTS (
		SELECT FROM {schema}.inbox_discarded AS d WHERE (d.biz_id, d.consumer, d.message_id) = (i.biz_id, i.consumer, i.message_id)
			AND (d.source, d.type, d.occurrence) = (i.source, i.type, i.occurrence) AND d.discarded_at >= i.applied_at))
	LIMIT 2000`

// TraceArchive is Trace for inbox_archive, all of which it reads.
func (o Operator) TraceArchive(ctx context.Context, t operatordb.Traced) ([]operatordb.Step, error) {
	return o.DB.StepsIn(ctx, "inbox_archive", opTraceArchiveSQL, t.Args())
}

// Search passes to found the messages that were not simply applied, and whose key
// or ID is among names. It reads whole tables.
func (o Operator) Search(ctx context.Context, names []string, found func([]operatordb.Sighting)) error {
	for table, timeColumn := range map[string]string{"inbox_aside": "stored_at", "inbox_discarded": "discarded_at", "inbox_mismatch": "noticed_at"} {
		if err := o.DB.Search(ctx, table, "key, message_id", timeColumn, names, found); err != nil {
			return err
		}
	}
	return nil
}

// SearchClaims is Search for the claims, which have an ID but no key.
func (o Operator) SearchClaims(ctx context.Context, names []string, archive bool, found func([]operatordb.Sighting)) error {
	err := o.DB.Search(ctx, "inbox", "message_id", "applied_at", names, found)
	if err == nil && archive {
		err = o.DB.Search(ctx, "inbox_archive", "message_id", "applied_at", names, found)
	}
	return err
}

// Unapplied is an event that a consumer has not applied.
type Unapplied struct {
	// Index says which of the events that were asked about it is.
	Index int
	// State is "aside", "discarded" or "unclaimed". It is empty if only Shared is to be said.
	State string
	// Shared says that another event made the claim, so State is about that one.
	// Whether this one is a duplicate or a mismatch depends on its payload.
	Shared bool
	// Horizon is the time before which cleanup may have deleted the claims.
	Horizon time.Time
}

// Returns the identities that are not simply applied. The horizon is read in
// the claims' snapshot, and cleanup raises it before it deletes.
//
// A mismatch that is aside or discarded speaks only for its own event, not for
// the one that made the claim. A message that is aside needs no repair, even if
// somebody has deleted its claim.
const opClaimsSQL = `
	WITH unapplied AS MATERIALIZED (SELECT * FROM (` + opUnappliedSQL + `) AS u WHERE consumer = @consumer)
	SELECT n - 1, coalesce(state, ''), shared, (SELECT horizon FROM {schema}.inbox_consumer WHERE consumer = @consumer) FROM (
		SELECT e.n, CASE
			WHEN id <> claim.message_id AND (biz_id, id) IN (SELECT biz_id, message_id FROM unapplied WHERE mismatch AND state = 'aside') THEN 'aside'
			WHEN id <> claim.message_id AND (biz_id, id) IN (SELECT biz_id, message_id FROM unapplied WHERE mismatch) THEN 'discarded'
			WHEN (biz_id, source, type, occurrence) IN (SELECT biz_id, source, type, occurrence FROM unapplied
				WHERE NOT mismatch AND state = 'aside') THEN 'aside'
			WHEN claim.message_id IS NULL THEN 'unclaimed'
			WHEN (biz_id, source, type, occurrence) IN (SELECT biz_id, source, type, occurrence FROM unapplied WHERE NOT mismatch) THEN 'discarded'
		END AS state,
			coalesce(id <> claim.message_id AND claim.payload_hash IS NOT NULL, false)
				AND (biz_id, id) NOT IN (SELECT biz_id, message_id FROM unapplied WHERE mismatch) AS shared
		FROM unnest(@biz_ids::text[], @sources::text[], @types::text[], @occurrences::text[], @ids::text[])
			WITH ORDINALITY AS e(biz_id, source, type, occurrence, id, n)
		LEFT JOIN LATERAL (SELECT i.message_id, i.payload_hash FROM {schema}.inbox AS i
			WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (e.biz_id, @consumer, e.source, e.type, e.occurrence) OFFSET 0
		) AS claim ON true
		OFFSET 0
	) AS judged WHERE state IS NOT NULL OR shared ORDER BY n`

// FindUnapplied looks for the claims of events, which are given as the outbox has them.
func (o Operator) FindUnapplied(ctx context.Context, consumer string, events []operatordb.Message) ([]Unapplied, error) {
	return operatordb.Collect(ctx, o.DB, opClaimsSQL, eventArgs(consumer, events), func(u *Unapplied) []any {
		return []any{&u.Index, &u.State, &u.Shared, operatordb.Time(&u.Horizon)}
	})
}

// eventArgs returns an array for each part of the events' identities, in the stored form.
func eventArgs(consumer string, events []operatordb.Message) pgx.NamedArgs {
	var bizIDs, sources, types, occurrences, ids []string
	for _, e := range events {
		bizIDs, sources, types = append(bizIDs, identity.Stored(e.BizID)), append(sources, identity.Stored(e.Source)), append(types, identity.Stored(e.Type))
		occurrences, ids = append(occurrences, identity.Stored(e.Occurrence)), append(ids, identity.Stored(e.ID))
	}
	return pgx.NamedArgs{"consumer": consumer, "biz_ids": bizIDs, "sources": sources, "types": types, "occurrences": occurrences, "ids": ids}
}

// A hash of 0 is unknown.
const opFindSkippedSQL = `
	SELECT coalesce(nullif(e.hash, 0) <> (SELECT i.payload_hash FROM {schema}.inbox AS i
			WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (e.biz_id, @consumer, e.source, e.type, e.occurrence)), false)
		AND noted.parked IS NOT TRUE
	FROM unnest(@biz_ids::text[], @sources::text[], @types::text[], @occurrences::text[], @hashes::bigint[])
		WITH ORDINALITY AS e(biz_id, source, type, occurrence, hash, n)
	LEFT JOIN LATERAL (SELECT m.parked FROM {schema}.inbox_mismatch AS m
		WHERE (m.biz_id, m.consumer, m.source, m.type, m.occurrence, m.payload_hash) = (e.biz_id, @consumer, e.source, e.type, e.occurrence, e.hash) OFFSET 0
	) AS noted ON true ORDER BY n`

// FindSkipped says for each event, given the hash of its payload, whether another
// payload has claimed its identity while this one was not parked for an operator.
func (o Operator) FindSkipped(ctx context.Context, consumer string, events []operatordb.Message, hashes []int64) ([]bool, error) {
	args := eventArgs(consumer, events)
	args["hashes"] = hashes
	return operatordb.Collect(ctx, o.DB, opFindSkippedSQL, args, func(skipped *bool) []any { return []any{skipped} })
}
