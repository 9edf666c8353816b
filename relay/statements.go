package relay

import (
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

type statements struct {
	describeServer, awaitStandby, lookBack, noteRewind, faultySequences string
	acquire, loadGaps, checkpoint, release                              string
	lastPosition, freshID, readHead, readGaps, readTail, countSkipped   string
	asideTopics, asideKeys, countParked, asidePage, asideEvents         string
	setAside, settleAside                                               string
	releaseDue, expiredUpTo, deleteExpired, deletePublishedUpTo         string
}

// eventSize needs no payload to be fetched. It agrees with wire.Event.Size.
const eventSize = `(octet_length(o.payload) + coalesce(octet_length(o.headers::text), 0))`

// inTerm is a CTE with a row while the relay's term lasts. Its lock makes the
// next term wait for this transaction, but not a checkpoint: the term is a key.
const inTerm = `in_term AS (SELECT FROM {schema}.outbox_cursor WHERE holder = $1 AND term = $2 FOR KEY SHARE)`

const serverStarted = `extract(epoch FROM pg_postmaster_start_time())::text`

const lastPosition = `SELECT last_value - (NOT is_called)::int FROM {schema}.outbox_position`

// idAt is the ID of the event at a position, and empty if there is none.
func idAt(position string) string {
	return `coalesce((SELECT id FROM {schema}.outbox WHERE position = ` + position + `), '')`
}

// inGap is true where the stored cursor has a gap at o's position.
const inGap = `coalesce((SELECT g.last FROM {schema}.outbox_gap AS g WHERE g.first <= o.position ORDER BY g.first DESC LIMIT 1), 0) >= o.position`

// withinBytes cuts rows, in position order, after the one that fills $2 bytes.
func withinBytes(rows string) string {
	return `SELECT ` + wire.Columns + ` FROM (
			SELECT o.*, sum(` + eventSize + `) OVER (ORDER BY o.position ROWS UNBOUNDED PRECEDING) - ` + eventSize + ` AS bytes_before
			FROM (` + rows + `) AS o
		) AS o WHERE bytes_before < $2::bigint ORDER BY o.position`
}

func newStatements(name schema.Name) *statements {
	return &statements{
		describeServer: `
			SELECT ` + serverStarted + `, current_setting('synchronous_standby_names') <> '',
				pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean`,

		awaitStandby: name.SQL(`
			BEGIN ISOLATION LEVEL READ COMMITTED;
			SELECT ` + serverStarted + `, {schema}.await_standby(), ` + session.Durable + `; ` + session.CommitSQL),

		lookBack: name.SQL(`
			SELECT ` + serverStarted + `, pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
				c.revision, c.mark, ` + idAt("c.mark") + `, c.newest, ` + idAt("$1::bigint") + `
			FROM {schema}.outbox_cursor AS c`),

		// Events newer than $2 were enqueued after the rewind. Every relay notices
		// a rewind, and one that knows no more than another adds no row.
		noteRewind: name.SQL(`
			INSERT INTO {schema}.outbox_rewind (read_up_to, rewound_to)
			SELECT $1::bigint, kept FROM coalesce((
				SELECT position FROM {schema}.outbox WHERE position < $1::bigint AND created_at <= $2::timestamptz ORDER BY position DESC LIMIT 1
			), 0) AS kept
			WHERE NOT EXISTS (SELECT FROM {schema}.outbox_rewind
				WHERE rewound_to = kept AND read_up_to >= $1::bigint AND noticed_at > now() - interval '1 minute')`),

		// These two decide the order in which events go out.
		faultySequences: name.SQL(`
			SELECT coalesce(string_agg(name, ' and '), '') FROM {schema}.faulty_sequences('{outbox_position,outbox_aside_seq_seq}')`),

		// No lease is granted for ten minutes: one that long was written by a
		// server whose clock was ahead.
		acquire: name.SQL(`
			UPDATE {schema}.outbox_cursor
			SET holder = $1, term = term + 1, lease_until = clock_timestamp() + make_interval(secs => $2)
			WHERE holder = $1 OR lease_until NOT BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes'
			RETURNING term, revision, mark, mark_id`),

		loadGaps: name.SQL(`
			SELECT first, last FROM {schema}.outbox_gap
			WHERE EXISTS (SELECT FROM {schema}.outbox_cursor WHERE holder = $1) ORDER BY first`),

		// The mark moves only to an event that this database has: it may have been
		// rewound since the read. Once stored, the mark outlives its event.
		checkpoint: name.SQL(`
			WITH stored AS (
				UPDATE {schema}.outbox_cursor
				SET revision = revision + 1, lease_until = clock_timestamp() + make_interval(secs => $4),
					mark = $5, mark_id = ` + idAt("$5") + `, newest = greatest(newest, $7)
				WHERE holder = $1 AND term = $2 AND revision = $3
					AND ` + idAt("$5") + ` IN ($6::text, CASE WHEN mark = $5 THEN '' END)
				RETURNING 1
			), closed AS (
				DELETE FROM {schema}.outbox_gap WHERE first = ANY ($8::bigint[]) AND EXISTS (SELECT FROM stored)
			), opened AS (
				INSERT INTO {schema}.outbox_gap (first, last)
				SELECT * FROM unnest($9::bigint[], $10::bigint[]) WHERE EXISTS (SELECT FROM stored)
				ON CONFLICT (first) DO UPDATE SET last = excluded.last
			), published AS (
				INSERT INTO {schema}.outbox_published (position, late)
				SELECT position, position <= $12::bigint FROM unnest($11::bigint[]) AS position WHERE EXISTS (SELECT FROM stored)
				ON CONFLICT DO NOTHING
			)
			SELECT EXISTS (SELECT FROM stored)`),

		release: name.SQL(`
			UPDATE {schema}.outbox_cursor SET holder = '', lease_until = 'epoch' WHERE holder = $1`),

		lastPosition: name.SQL(lastPosition),

		freshID: `SELECT pg_current_xact_id()::text::bigint`,

		readHead: name.SQL(`
			SELECT pg_snapshot_xmin(s)::text::bigint, pg_snapshot_xmax(s)::text::bigint,
				ARRAY(SELECT pg_snapshot_xip(s)::text::bigint), c.holder = $1 AND c.term = $2, c.revision, c.mark,
				(` + lastPosition + `), ` + idAt("$3::bigint") + `
			FROM pg_current_snapshot() AS s, {schema}.outbox_cursor AS c`),

		readGaps: name.SQL(withinBytes(`
			SELECT o.* FROM unnest($3::bigint[], $4::bigint[]) WITH ORDINALITY AS g(first, last, n), LATERAL (
				SELECT * FROM {schema}.outbox WHERE position BETWEEN g.first AND g.last ORDER BY position LIMIT $1::bigint
			) AS o ORDER BY g.n, o.position LIMIT $1::bigint`)),

		readTail: name.SQL(withinBytes(`
			SELECT * FROM {schema}.outbox WHERE position > $3::bigint ORDER BY position LIMIT $1::bigint`)),

		// An event newer than all that were ever read, below the mark and in no
		// gap, took its position from a sequence that was reset. Adding 0 leaves
		// the planner only the index on created_at.
		countSkipped: name.SQL(`
			SELECT count(*) FROM {schema}.outbox AS o
			WHERE o.created_at > (SELECT newest FROM {schema}.outbox_cursor)
				AND o.position + 0 <= (SELECT mark FROM {schema}.outbox_cursor) AND NOT ` + inGap),

		asideTopics: name.SQL(`
			WITH RECURSIVE found(topic) AS (
				(SELECT topic FROM {schema}.outbox_aside ORDER BY topic LIMIT 1)
				UNION ALL
				SELECT (SELECT topic FROM {schema}.outbox_aside WHERE topic > found.topic ORDER BY topic LIMIT 1)
				FROM found WHERE topic IS NOT NULL
			)
			SELECT topic FROM found WHERE topic IS NOT NULL`),

		asideKeys: name.SQL(`
			WITH RECURSIVE found(key) AS (
				(SELECT key FROM {schema}.outbox_aside WHERE topic = $1 ORDER BY key LIMIT 1)
				UNION ALL
				SELECT (SELECT key FROM {schema}.outbox_aside WHERE topic = $1 AND key > found.key ORDER BY key LIMIT 1)
				FROM found WHERE key IS NOT NULL
			)
			SELECT key FROM found WHERE key IS NOT NULL LIMIT $2::bigint`),

		countParked: name.SQL(`
			SELECT count(*) FROM {schema}.outbox_aside WHERE topic = $1 AND parked_at IS NOT NULL`),

		// A row is free to go if its key's first row is on this page, unparked.
		// Comparing rows, not columns, leaves the planner one index for each step.
		asidePage: name.SQL(`
			WITH page AS MATERIALIZED (
				SELECT seq, position, key FROM {schema}.outbox_aside
				WHERE (topic, seq) > ($1::text, $2::bigint) AND topic <= $1::text ORDER BY topic, seq LIMIT $3::bigint
			), keys AS MATERIALIZED (
				SELECT array_agg(seq) AS seqs, array_agg(position) AS positions, (
					SELECT a.seq > $2::bigint AND a.parked_at IS NULL FROM {schema}.outbox_aside AS a
					WHERE (a.topic, a.key) >= ($1::text, page.key) ORDER BY a.topic, a.key, a.seq LIMIT 1
				) AS free
				FROM page GROUP BY key
			)
			SELECT r.seq, r.position, free,
				coalesce((SELECT ` + eventSize + ` FROM {schema}.outbox AS o WHERE free AND o.position = r.position), 0)
			FROM keys, unnest(seqs, positions) AS r(seq, position) ORDER BY r.seq`),

		asideEvents: name.SQL(`
			SELECT ` + wire.Columns + ` FROM {schema}.outbox AS o WHERE o.position = ANY ($1::bigint[])`),

		// After a crash an event may be read again that is set aside already.
		setAside: name.SQL(`
			WITH ` + inTerm + `, added AS (
				INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at)
				SELECT position, $3::text, key, reason, CASE WHEN reason <> '' THEN now() END
				FROM unnest($4::bigint[], $5::text[], $6::text[]) WITH ORDINALITY AS e(position, key, reason, n)
				WHERE EXISTS (SELECT FROM in_term) ORDER BY n
				ON CONFLICT (position) DO NOTHING
			)
			SELECT EXISTS (SELECT FROM in_term)`),

		settleAside: name.SQL(`
			WITH ` + inTerm + `, sent AS (
				DELETE FROM {schema}.outbox_aside WHERE position = ANY ($3::bigint[]) AND EXISTS (SELECT FROM in_term)
				RETURNING position
			), published AS (
				INSERT INTO {schema}.outbox_published (position, late) SELECT position, true FROM sent
				ON CONFLICT (late, position) DO UPDATE SET published_at = excluded.published_at
			), parked AS (
				UPDATE {schema}.outbox_aside
				SET parked_at = now(), reason = ($5::text[])[array_position($4::bigint[], position)]
				WHERE position = ANY ($4::bigint[]) AND EXISTS (SELECT FROM in_term)
			)
			SELECT EXISTS (SELECT FROM in_term)`),

		// A row that is locked is being cancelled. Locking the term is a write, so
		// it is done only when something is due.
		releaseDue: name.SQL(`
			WITH ` + inTerm + `, candidate AS MATERIALIZED (
				SELECT o.ctid AS row, due_at, seq, ` + eventSize + ` AS size FROM {schema}.outbox_scheduled AS o
				WHERE CASE WHEN (SELECT min(due_at) FROM {schema}.outbox_scheduled) <= now() THEN EXISTS (SELECT FROM in_term) END
					AND due_at <= now()
				ORDER BY due_at, seq LIMIT $3::bigint FOR UPDATE SKIP LOCKED
			), due AS (
				DELETE FROM {schema}.outbox_scheduled WHERE ctid = ANY (ARRAY(
					SELECT row FROM (SELECT row, sum(size) OVER (ORDER BY due_at, seq) - size AS bytes_before FROM candidate) AS c
					WHERE bytes_before < $4::bigint))
				RETURNING *
			)
			INSERT INTO {schema}.outbox (scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
			SELECT scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
			FROM due ORDER BY due_at, seq`),

		// Cleanup stays below the lowest gap.
		expiredUpTo: name.SQL(`
			SELECT least(coalesce(max(position), 0),
				(SELECT mark FROM {schema}.outbox_cursor), (SELECT min(first) - 1 FROM {schema}.outbox_gap))
			FROM (SELECT * FROM {schema}.outbox_published WHERE NOT late ORDER BY late, position LIMIT $2::bigint) AS oldest
			WHERE published_at < now() - make_interval(secs => $1)`),

		// The mark's row is replaced by a blank one, which keeps only its position and
		// ID: relays of the first release stop without it. Deleting and inserting
		// needs no privilege to update the outbox, which a relay's role lacks.
		deleteExpired: name.SQL(`
			WITH ` + inTerm + `, page AS MATERIALIZED (
				SELECT position, ` + eventSize + ` AS size FROM {schema}.outbox AS o
				WHERE EXISTS (SELECT FROM in_term) AND position > $3 AND position <= $4
					AND (` + wire.NotBlank + ` OR position <> (SELECT mark FROM {schema}.outbox_cursor))
				ORDER BY position LIMIT $5::bigint
			), short AS MATERIALIZED (
				SELECT position FROM (SELECT position, sum(size) OVER (ORDER BY position) - size AS bytes_before FROM page) AS p
				WHERE bytes_before < $6::bigint
			), deleted AS (
				DELETE FROM {schema}.outbox WHERE position = ANY (ARRAY(
					SELECT position FROM short
					WHERE (SELECT true FROM {schema}.outbox_aside AS a WHERE a.position = short.position) IS NULL
						AND (SELECT published_at >= now() - make_interval(secs => $7) FROM {schema}.outbox_published AS p
							WHERE p.late AND p.position = short.position) IS NOT TRUE))
				RETURNING *
			), blanked AS (
				INSERT INTO {schema}.outbox (position, id, created_at, source, topic, type, key, biz_id, payload)
				SELECT position, id, 'epoch', '', '', '', '', '', '' FROM deleted WHERE position = (SELECT mark FROM {schema}.outbox_cursor)
			), history AS (
				DELETE FROM {schema}.outbox_published WHERE late AND position = ANY (ARRAY(SELECT position FROM deleted))
			), archived AS (
				INSERT INTO {schema}.outbox_archive
					(position, created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
				SELECT position, created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
				FROM deleted AS o WHERE $8::boolean AND ` + wire.NotBlank + `
			)
			SELECT coalesce(max(position), 0) FROM short`),

		// The row at the limit stays: it dates the events that were spared.
		deletePublishedUpTo: name.SQL(`
			WITH ` + inTerm + `
			DELETE FROM {schema}.outbox_published WHERE NOT late AND position < $3 AND EXISTS (SELECT FROM in_term)`),
	}
}
