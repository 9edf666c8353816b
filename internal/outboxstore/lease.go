package outboxstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/session"
)

// ErrLeaseLost says that an operation of a [Lease] did nothing, because its term is over.
var ErrLeaseLost = errors.New("another relay has taken the lease, or the database was rewound")

// Lease is one term of one relay. Only Checkpoint and Read change it.
type Lease struct {
	logReader
	holder   string
	duration time.Duration
	server   string // Server.Started of the server that granted it
	// Term rises each time that any relay takes the lease.
	Term int64
	// Revision counts the checkpoints. It and mark are as last stored.
	Revision, mark int64
}

// inTerm is a CTE that has a row while the term $2 of the holder $1 lasts.
//
// Checking would not be enough: another relay could take over between the check
// and the commit, and miss this transaction's writes. So it locks the row FOR KEY
// SHARE. The column term is a key, so a takeover waits for that lock, while a
// checkpoint, which changes no key, does not.
const inTerm = `in_term AS (SELECT FROM {schema}.outbox_cursor WHERE holder = $1 AND term = $2 FOR KEY SHARE)`

// writeInTerm runs a statement that begins with inTerm, and yields whether that had a row.
func (l *Lease) writeInTerm(ctx context.Context, statement string, args ...any) error {
	var held bool
	err := l.store.write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(l.store.schema.SQL(statement), append([]any{l.holder, l.Term}, args...)...), &held)
	})
	if err == nil && !held {
		return ErrLeaseLost
	}
	return err
}

// Sighting is how far a database had got when a relay looked at it.
type Sighting struct {
	Server   Server
	Xmax     uint64
	Revision int64
	// Mark and MarkID are those of the event at the mark. MarkID is empty if there was none.
	Mark   int64
	MarkID string
	// Newest is the latest enqueue time among the events that were read.
	Newest time.Time
}

// Acquired is the answer to [Store.Acquire].
type Acquired struct {
	// Lease and Cursor are nil while another relay holds the lease.
	Lease  *Lease
	Cursor *cursor.Cursor
	Now    Sighting
	// IDAtLastMark is the ID of the event that is now at the last sighting's mark, if any.
	IDAtLastMark string
}

// The ID at the position $1 comes last.
var sightingSQL = `
	SELECT ` + serverStarted + `, pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
		c.revision, c.mark, ` + idAt("c.mark") + `, c.newest, ` + idAt("$1::bigint") + `
	FROM {schema}.outbox_cursor AS c`

// No lease is granted for as long as ten minutes. One that seems to be was written
// by a server whose clock was ahead, and is free to take. A revision above 0 tells
// readers that the outbox has a relay.
const acquireSQL = `
	UPDATE {schema}.outbox_cursor
	SET holder = $1, term = term + 1, lease_until = clock_timestamp() + make_interval(secs => $2), revision = greatest(revision, 1)
	WHERE holder = $1 OR lease_until NOT BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes'
	RETURNING term, revision, mark, mark_id`

const loadGapsSQL = `
	SELECT first, last FROM {schema}.outbox_gap
	WHERE EXISTS (SELECT FROM {schema}.outbox_cursor WHERE holder = $1) ORDER BY first`

// Acquire takes the lease if it is free, and loads the stored cursor. Either way
// it reports the state of the database, to be compared with the last one seen.
func (s *Store) Acquire(ctx context.Context, holder string, duration time.Duration, last Sighting) (Acquired, error) {
	a := Acquired{Now: Sighting{Server: last.Server}}
	l := &Lease{logReader: logReader{store: s, statements: s.reading}, holder: holder, duration: duration}
	var markID string
	var gaps []cursor.Gap
	var g cursor.Gap
	err := s.write(ctx, leaseTimeout, func(b *pgx.Batch) {
		l.Term = 0
		s.queueSighting(b, last, &a)
		session.ScanEach(b.Queue(s.schema.SQL(acquireSQL), holder, duration.Seconds()), []any{&l.Term, &l.Revision, &l.mark, &markID}, func() {})
		session.ScanEach(b.Queue(s.schema.SQL(loadGapsSQL), holder), []any{&g.First, &g.Last}, func() { gaps = append(gaps, g) })
	})
	if err == nil && l.Term != 0 {
		l.server, l.who = a.Now.Server.Started, [2]any{holder, l.Term}
		a.Lease, a.Cursor = l, cursor.New(l.mark, markID, gaps)
	}
	return a, err
}

// Sight is Acquire without a try for the lease.
func (s *Store) Sight(ctx context.Context, last Sighting) (a Acquired, err error) {
	a.Now.Server = last.Server
	err = s.read(ctx, leaseTimeout, func(b *pgx.Batch) { s.queueSighting(b, last, &a) })
	return a, err
}

func (s *Store) queueSighting(b *pgx.Batch, last Sighting, a *Acquired) {
	session.Scan(b.Queue(s.schema.SQL(sightingSQL), last.Mark),
		&a.Now.Server.Started, &a.Now.Xmax, &a.Now.Revision, &a.Now.Mark, &a.Now.MarkID, &a.Now.Newest, &a.IDAtLastMark)
}

const releaseSQL = `
	UPDATE {schema}.outbox_cursor SET holder = '', lease_until = 'epoch' WHERE holder = $1`

// Release frees the lease if holder has it.
func (s *Store) Release(ctx context.Context, holder string) error {
	_, err := s.change(ctx, releaseSQL, holder)
	return err
}

// The database may have been rewound since the events were read. So the revision
// must be the one that this relay stored last, and the event at the new mark must
// be the one that it read. A mark that is stored already needs no event, which may
// have been deleted since. The server must be the same too: a promoted standby may
// have the last checkpoint, but not the events that were set aside after it.
var checkpointSQL = `
	WITH stored AS (
		UPDATE {schema}.outbox_cursor
		SET revision = revision + 1, lease_until = clock_timestamp() + make_interval(secs => $4),
			mark = $5, mark_id = ` + idAt("$5") + `, newest = greatest(newest, $7)
		WHERE holder = $1 AND term = $2 AND revision = $3 AND ` + serverStarted + ` = $13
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
	SELECT EXISTS (SELECT FROM stored)`

// Checkpoint stores the cursor's progress since the last checkpoint, and renews
// the lease. newest is the latest enqueue time among the events that were read.
func (l *Lease) Checkpoint(ctx context.Context, p cursor.Progress, newest time.Time) error {
	closed, firsts, lasts := p.Gaps.Columns()
	// One row of outbox_published dates all events up to the new mark. Only an
	// event below the old mark, which filled a gap, needs a row of its own.
	published := []int64{}
	for _, position := range p.Late {
		if position <= l.mark {
			published = append(published, position)
		}
	}
	if p.Mark > l.mark {
		published = append(published, p.Mark)
	}

	var stored bool
	err := l.store.write(ctx, leaseTimeout, func(b *pgx.Batch) {
		b.Queue(keepPlansSQL)
		session.Scan(b.Queue(l.store.checkpoint, l.holder, l.Term, l.Revision, l.duration.Seconds(),
			p.Mark, p.MarkID, newest, closed, firsts, lasts, published, l.mark, l.server), &stored)
	})
	if err != nil {
		return fmt.Errorf("store the cursor: %w", err)
	}
	if !stored {
		return ErrLeaseLost
	}
	l.Revision, l.mark = l.Revision+1, p.Mark
	return nil
}

// The database went back to the last event that is no newer than $2: newer ones
// were enqueued after the rewind. Every relay notices a rewind, and one that knows
// no more than another adds no row.
const recordRewindSQL = `
	INSERT INTO {schema}.outbox_rewind (read_up_to, rewound_to)
	SELECT $1::bigint, kept FROM coalesce((
		SELECT position FROM {schema}.outbox WHERE position < $1::bigint AND created_at <= $2::timestamptz ORDER BY position DESC LIMIT 1
	), 0) AS kept
	WHERE NOT EXISTS (SELECT FROM {schema}.outbox_rewind
		WHERE rewound_to = kept AND read_up_to >= $1::bigint AND noticed_at > now() - interval '1 minute')`

// RecordRewind tells operators that the database has gone back from a state that was seen.
func (s *Store) RecordRewind(ctx context.Context, lost Sighting) error {
	_, err := s.change(ctx, recordRewindSQL, lost.Mark, lost.Newest)
	return err
}
