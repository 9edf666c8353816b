package outboxstore

import (
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// idAt is the ID of the event at a position, and empty if there is none.
func idAt(position string) string {
	return `coalesce((SELECT id FROM {schema}.outbox WHERE position = ` + position + `), '')`
}

const lastPositionSQL = `SELECT last_value - (NOT is_called)::int FROM {schema}.outbox_position`

const takeTransactionIDSQL = `SELECT pg_current_xact_id()::text::bigint`

// TakeTransactionID returns the id of a transaction that begins now.
func (s *Store) TakeTransactionID(ctx context.Context) (xid uint64, err error) {
	err = s.write(ctx, statementTimeout, func(b *pgx.Batch) { session.Scan(b.Queue(takeTransactionIDSQL), &xid) })
	return xid, err
}

// With a LIMIT or an array as a parameter, PostgreSQL would plan each run anew, to the same result.
const keepPlansSQL = `SET LOCAL plan_cache_mode = force_generic_plan`

// headSQL selects what a read learns besides its events. stored yields one row: whether
// the follower that $1 and $2 name is in its term, and its stored revision and mark.
func headSQL(stored string) string {
	return `
	SELECT pg_snapshot_xmin(s)::text::bigint, pg_snapshot_xmax(s)::text::bigint,
		ARRAY(SELECT pg_snapshot_xip(s)::text::bigint), c.*, (` + lastPositionSQL + `), ` + idAt("$3::bigint") + `
	FROM pg_current_snapshot() AS s, (` + stored + `) AS c`
}

var readHeadSQL = headSQL(`SELECT holder = $1 AND term = $2, revision, mark FROM {schema}.outbox_cursor`)

// readStatements are those of one kind of follower, ready to run.
type readStatements struct{ head, gaps, tail, smallTail string }

// newReadStatements reads the events from the table or subquery rows.
func newReadStatements(name schema.Name, head, rows string) *readStatements {
	from := func(statement string) string { return name.SQL(strings.ReplaceAll(statement, "{rows}", rows)) }
	return &readStatements{name.SQL(head), from(readGapsSQL), from(readTailSQL), from(readSmallTailSQL)}
}

// logReader reads the log for one term of a relay or of a consumer.
type logReader struct {
	store      *Store
	statements *readStatements
	// who is the first two arguments of the statement head.
	who [2]any
	// sawLarge is when Read last met a large event.
	sawLarge time.Time
}

var readGapsSQL = withinBytes(`
	SELECT o.* FROM unnest($3::bigint[], $4::bigint[]) WITH ORDINALITY AS g(first, last, n), LATERAL (
		SELECT * FROM {rows} AS o WHERE position BETWEEN g.first AND g.last ORDER BY position LIMIT $1::bigint
	) AS o ORDER BY g.n, o.position LIMIT $1::bigint`)

var readTailSQL = withinBytes(`
	SELECT * FROM {rows} AS o WHERE position > $3::bigint ORDER BY position LIMIT $1::bigint`)

// Summing sizes, as withinBytes does, is a third of PostgreSQL's work for a read.
// Most outboxes have only small events, of which a whole batch fits anyway. So this
// statement keeps no sum, and bounds each event instead: one over $2 bytes comes
// with a NULL payload. The read ends before it, and later ones use readTailSQL.
const (
	isSmall          = `octet_length(o.payload) + coalesce(pg_column_size(o.headers), 0) <= $2::bigint AND pg_column_compression(o.headers) IS NULL`
	readSmallTailSQL = `
	SELECT ` + wire.Attributes + `, CASE WHEN ` + isSmall + ` THEN o.headers::text END, CASE WHEN ` + isSmall + ` THEN o.payload END
	FROM {rows} AS o WHERE position > $3::bigint ORDER BY position LIMIT $1::bigint`
)

// expectLargeFor is how long reads use readTailSQL after the last large event.
const expectLargeFor = 5 * time.Second

// withinBytes cuts rows, in position order, after the one that fills $2 bytes.
func withinBytes(rows string) string {
	return `SELECT ` + wire.Columns + ` FROM (
			SELECT o.*, sum(` + eventSize + `) OVER (ORDER BY o.position ROWS UNBOUNDED PRECEDING) - ` + eventSize + ` AS bytes_before
			FROM (` + rows + `) AS o
		) AS o WHERE bytes_before < $2::bigint ORDER BY o.position`
}

// LogPage is what a read learns besides the events.
type LogPage struct {
	cursor.Head
	Server Server
	// Revision is the stored cursor's.
	Revision int64
	// Full says that the read stopped at its limit.
	Full bool
}

// Read passes the events that q asks for to each, in position order and all from
// one snapshot. each must copy what its argument points to. If there is an error,
// the events must not be used.
func (l *logReader) Read(ctx context.Context, q cursor.Query, limit Limit, each func(*wire.Event)) (LogPage, error) {
	// One variable, since each would be allocated by itself.
	var r struct {
		LogPage
		inTerm, cutShort bool
		row              wire.Event
		events, bytes    int
	}
	smallBytes, fields := limit.Bytes/max(limit.Events, 1), r.row.Fields()
	// Each of the two statements keeps to the limit, but they must do so together.
	collect := func(rows pgx.Rows) error {
		for !r.Full && rows.Next() {
			if err := rows.Scan(fields...); err != nil {
				return err
			}
			if r.cutShort = r.row.Payload == nil; r.cutShort || r.row.Size() > smallBytes {
				l.sawLarge = time.Now()
			}
			if !r.cutShort {
				each(&r.row)
				r.events, r.bytes = r.events+1, r.bytes+r.row.Size()
			}
			r.Full = r.cutShort || r.events >= limit.Events || r.bytes >= limit.Bytes
		}
		return nil
	}
	var err error
	r.Server, err = l.store.readPrimary(ctx, func(b *pgx.Batch) {
		b.Queue(keepPlansSQL)
		session.Scan(b.Queue(l.statements.head, l.who[0], l.who[1], q.Mark),
			&r.Snapshot.Xmin, &r.Snapshot.Xmax, &r.Snapshot.Running, &r.inTerm, &r.Revision, &r.StoredMark, &r.LastPosition, &r.IDAtMark)
		if len(q.Gaps) > 0 {
			firsts, lasts := make([]int64, len(q.Gaps)), make([]int64, len(q.Gaps))
			for i, g := range q.Gaps {
				firsts[i], lasts[i] = g.First, g.Last
			}
			b.Queue(l.statements.gaps, limit.Events, limit.Bytes, firsts, lasts).Query(collect)
		}
		if q.Tail && time.Since(l.sawLarge) < expectLargeFor {
			b.Queue(l.statements.tail, limit.Events, limit.Bytes, q.Mark).Query(collect)
		} else if q.Tail {
			b.Queue(l.statements.smallTail, limit.Events, smallBytes, q.Mark).Query(collect)
		}
	})
	if err == nil && !r.inTerm {
		err = ErrLeaseLost
	}
	if err == nil && r.cutShort && r.events == 0 {
		return l.Read(ctx, q, limit, each)
	}
	return r.LogPage, err
}

// Appends the scheduled events of the CTE due to the log.
const appendDueSQL = `
	INSERT INTO {schema}.outbox (scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
	SELECT scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
	FROM due ORDER BY due_at, seq`

// Another transaction's lock on a row means that it is being cancelled, so the row
// is skipped. Locking the term is a write, so it is done only when something is due.
const releaseDueSQL = `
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
	), released AS (
		` + appendDueSQL + ` RETURNING 1
	)
	SELECT count(*), coalesce((SELECT min(next_at) FROM {schema}.outbox_recurring) <= now(), false) FROM released`

// ReleaseDue moves a batch of scheduled events that are due into the log, and then
// a batch of ticks. It returns how many scheduled and recurring events it has dealt
// with; unless that is 0, more may be due. After the term it moves only ticks, which
// need no lease.
func (l *Lease) ReleaseDue(ctx context.Context, limit Limit) (released int64, err error) {
	var ticksDue bool
	err = l.store.write(ctx, statementTimeout, func(b *pgx.Batch) {
		b.Queue(keepPlansSQL)
		session.Scan(b.Queue(l.store.schema.SQL(releaseDueSQL), l.holder, l.Term, limit.Events, limit.Bytes), &released, &ticksDue)
	})
	if err != nil || !ticksDue {
		return released, err
	}
	recurring, err := l.store.ReleaseTicks(ctx, time.Time{}, limit)
	return released + recurring, err
}
