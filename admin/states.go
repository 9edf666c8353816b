package admin

import "github.com/pgonce/pgonce/internal/wire"

// Conditions and expressions on the outbox row o. OFFSET 0 keeps a subquery a
// probe of an index: as a join, the planner may read the whole table.
const (
	// The relay has dealt with the row's position.
	passedSQL = `(o.position <= (SELECT mark FROM {schema}.outbox_cursor) AND o.position > coalesce(
		(SELECT g.last FROM {schema}.outbox_gap AS g WHERE g.first <= o.position ORDER BY g.first DESC LIMIT 1), 0))`

	publishedSQL = `(` + passedSQL + `
		AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position OFFSET 0)
		AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id OFFSET 0))`

	// Meaningful only where publishedSQL holds.
	publishedAtSQL = `coalesce(
		(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late AND p.position = o.position),
		(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late = false AND p.position >= o.position
			ORDER BY p.position LIMIT 1),
		o.created_at)`

	// The row was appended by a replay or a repair. An original that retention has
	// blanked has no topic, and counts as removed.
	copySQL = `EXISTS (SELECT FROM {schema}.outbox AS e
		WHERE e.biz_id = o.biz_id AND e.id = o.id AND e.position < o.position AND e.topic <> '' OFFSET 0)`

	// The event has no value. This reads its headers and payload, from whichever row has them.
	tombstoneSQL = `(octet_length(payload) = 0 AND coalesce(headers ->> '` + wire.Tombstone + `', '') <> '')`

	// The state of the outbox_aside row a.
	outboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
		WHEN EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = a.topic AND p.key = a.key AND p.parked_at IS NOT NULL) THEN 'held'
		ELSE 'pending' END`

	// The state of the inbox_aside row a.
	inboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
		WHEN EXISTS (SELECT FROM {schema}.inbox_aside AS p WHERE p.consumer = a.consumer AND p.topic = a.topic AND p.key = a.key
			AND p.seq < a.seq) THEN 'held'
		ELSE 'retrying' END`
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
const unappliedSQL = `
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
