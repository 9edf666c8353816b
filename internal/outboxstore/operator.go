package outboxstore

import (
	"context"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/wire"
)

// Operator is the way into the tables for status and for an operator's commands.
// It needs no lease, and every operation is safe beside a running relay.
type Operator struct{ DB operatordb.DB }

// Below are conditions and expressions on the outbox row o. OFFSET 0 keeps a
// subquery a probe of an index: as a join, the planner may read the whole table.

// The relay has dealt with the row's position.
const opPassedSQL = `(o.position <= (SELECT mark FROM {schema}.outbox_cursor) AND NOT ` + inGap + `)`

// The relay was told to leave the row's topic alone.
const opLeftAloneSQL = `EXISTS (SELECT FROM {schema}.outbox_left_alone AS l
	WHERE l.topic = o.topic AND o.position > l.after AND o.position <= coalesce(l.through, o.position) OFFSET 0)`

// The outbox has readers, and no relay is expected.
const opWithoutRelaySQL = `(SELECT revision = 0 AND lease_until < now() AND EXISTS (SELECT FROM {schema}.outbox_reader) FROM {schema}.outbox_cursor)`

// The row is not for a broker.
const opOnlyForReadersSQL = `(` + opWithoutRelaySQL + ` OR ` + opLeftAloneSQL + `)`

// The readers r that may not have finished the row.
const opYetToReadSQL = `{schema}.outbox_reader AS r WHERE r.position < o.position AND o.topic = ANY (r.topics)`

const opPublishedSQL = `(` + opPassedSQL + ` AND NOT ` + opLeftAloneSQL + `
	AND NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position OFFSET 0)
	AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id OFFSET 0))`

// Meaningful only where opPublishedSQL holds.
const opPublishedAtSQL = `coalesce(
	(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late AND p.position = o.position),
	(SELECT p.published_at FROM {schema}.outbox_published AS p WHERE p.late = false AND p.position >= o.position
		ORDER BY p.position LIMIT 1),
	o.created_at)`

// The event has no value. This reads its headers and payload, from whichever row has them.
const opTombstoneSQL = `(octet_length(payload) = 0 AND coalesce(headers ->> '` + wire.Tombstone + `', '') <> '')`

// The state of the outbox_aside row a.
const opOutboxStateSQL = `CASE WHEN a.parked_at IS NOT NULL THEN 'parked'
	WHEN EXISTS (SELECT FROM {schema}.outbox_aside AS p WHERE p.topic = a.topic AND p.key = a.key AND p.parked_at IS NOT NULL OFFSET 0) THEN 'held'
	ELSE 'pending' END`

// The row matches a Selector.
const opOutboxChosenSQL = `(@id::text = '' OR o.id = @id) AND (@biz_id::text = '' OR o.biz_id = @biz_id)
		AND (@topic::text = '' OR o.topic = @topic) AND (@key::text = '' OR o.key = @key)
		AND (@source::text = '' OR o.source = @source) AND (@type::text = '' OR o.type = @type)
		AND (@occurrence::text = '' OR o.occurrence = @occurrence) AND ` + operatordb.OfTenant

// Transaction converts to admin.Transaction.
type Transaction struct {
	PID                                int
	Database, User, Application, State string
	Seconds                            float64
	Enqueued                           bool
}

// A writer of the outbox holds a lock on it until it ends, and every role may
// see locks. The statements' text is left out: it may hold secrets.
const opGapHoldersSQL = `
WITH writers AS (
	SELECT pid FROM pg_locks WHERE mode = 'RowExclusiveLock' AND relation = '{schema}.outbox'::regclass
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)
SELECT coalesce(pid, 0), coalesce(s.datname::text, ''), coalesce(s.usename::text, ''), coalesce(s.application_name, ''),
	coalesce(s.state, ''), greatest(extract(epoch FROM now() - s.xact_start), 0)::float8, w.enqueued IS NOT NULL
FROM (SELECT *, true AS enqueued FROM writers) AS w
FULL JOIN (SELECT * FROM pg_stat_activity WHERE backend_xid IS NOT NULL) AS s USING (pid)
WHERE s.xact_start IS NULL OR s.xact_start <= (SELECT opened_at FROM {schema}.outbox_gap ORDER BY first DESC LIMIT 1)
ORDER BY w.enqueued NULLS LAST, age(s.backend_xid) DESC
LIMIT 10`

// GapHolders returns up to ten transactions that keep gaps open.
func (o Operator) GapHolders(ctx context.Context) ([]Transaction, error) {
	return operatordb.Collect(ctx, o.DB, opGapHoldersSQL, nil, func(t *Transaction) []any {
		return []any{&t.PID, &t.Database, &t.User, &t.Application, &t.State, &t.Seconds, &t.Enqueued}
	})
}

// A rewind has no consumer, topic or biz ID, so a Selector with any of them rules it out.
const opRewindChosenSQL = `@consumer::text = '' AND @topic::text = '' AND @biz_id::text = '' AND @tenant::text = ''`

const opGroupRewindsSQL = `SELECT '', '', count(*), false, min(noticed_at) FROM {schema}.outbox_rewind HAVING count(*) > 0`

const opListRewindsSQL = `
	SELECT noticed_at, '', '', format('events had been read up to position %s, and the outbox went back to %s', read_up_to, rewound_to),
		0, '', '', '', '', '', ''
	FROM {schema}.outbox_rewind WHERE ` + opRewindChosenSQL + ` ORDER BY noticed_at LIMIT @limit::int`

const opClearRewindsSQL = `WITH gone AS (DELETE FROM {schema}.outbox_rewind WHERE ` + opRewindChosenSQL + ` RETURNING 1) SELECT count(*) FROM gone`

// Rewinds is the times that a relay found its database back at an earlier state.
func (o Operator) Rewinds() operatordb.Anomalies {
	return operatordb.Anomalies{DB: o.DB, Kind: "rewind", GroupSQL: opGroupRewindsSQL, ListSQL: opListRewindsSQL, ClearSQL: opClearRewindsSQL}
}
