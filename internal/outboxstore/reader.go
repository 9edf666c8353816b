package outboxstore

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// ReaderName names a consumer that reads the outbox itself. Inbox tells apart
// consumers of one name that keep their claims in different places.
type ReaderName struct{ Consumer, Inbox string }

// ReaderPlace is how far a reader has got.
type ReaderPlace struct {
	// Position is the one up to which it has finished every event.
	Position int64
	// Mark and MarkID are its cursor's.
	Mark   int64
	MarkID string
	// First is the position at which it began, or 0 if that is not known yet.
	First int64
	// Newest is the latest enqueue time among the events that it has read.
	Newest time.Time
}

var readerPlaceSQL = `
	SELECT r.position, r.mark, r.mark_id, r.first_position, r.newest, r.known_as, ` + idAt("r.mark") + ` IN (r.mark_id, '') AND r.mark <= (` + lastPositionSQL + `)
	FROM {schema}.outbox_reader AS r WHERE consumer = $1 AND inbox = $2`

// ReportedPlace is what a reader has last reported. It is zero for one that is new or was dropped.
type ReportedPlace struct {
	ReaderPlace
	Exists bool
	// KnownAs is the outbox's name in the reader's cursor. A copy of the outbox still has the original's here.
	KnownAs string
	// Fits is false after a reset of the sequence. A rewind takes the report back with the events.
	Fits bool
}

// ReaderPlace returns what a reader has last reported.
func (s *Store) ReaderPlace(ctx context.Context, name ReaderName) (p ReportedPlace, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(readerPlaceSQL), name.Consumer, name.Inbox),
			[]any{&p.Position, &p.Mark, &p.MarkID, &p.First, &p.Newest, &p.KnownAs, &p.Fits}, func() { p.Exists = true })
	})
	return p, err
}

// Reader is one term of a consumer that reads the outbox itself. Its lease is in the
// consumer's database. Here it only keeps retention back, and shows in status.
type Reader struct {
	logReader
	name   ReaderName
	holder int64
}

// The server must be the one whose log the place was chosen for.
const registerReaderSQL = `
	INSERT INTO {schema}.outbox_reader (consumer, inbox, holder, position, mark, mark_id, topics, retention, archive, newest, known_as)
	SELECT $1::text, $2::text, $3::bigint, $4::bigint, $5::bigint, $6::text, $7::text[],
		CASE WHEN $8::float8 > 0 THEN make_interval(secs => $8) END, $9::boolean, $11::timestamptz, $12::text
	WHERE ` + serverStarted + ` = $10
	ON CONFLICT ON CONSTRAINT outbox_reader_pkey DO UPDATE
	SET holder = excluded.holder, position = excluded.position, mark = excluded.mark, mark_id = excluded.mark_id,
		newest = excluded.newest, known_as = excluded.known_as,
		topics = excluded.topics, retention = excluded.retention, archive = excluded.archive, running = true, seen_at = now()`

var readerHeadSQL = headSQL(`SELECT count(*) > 0, 0::bigint, coalesce(max(mark), 0) FROM {schema}.outbox_reader WHERE consumer = $1 AND holder = $2`)

// A reader needs the position of every event, but the contents only of its own
// topics'. Their names are part of the statement, so that it takes the relay's arguments.
func rowsOfTopics(topics []string) string {
	wanted := `topic IN ('` + strings.Join(topics, `', '`) + `')`
	return `(SELECT position, id, created_at, source, topic, type, key, biz_id, occurrence, content_type,
		CASE WHEN ` + wanted + ` THEN headers END AS headers, CASE WHEN ` + wanted + ` THEN payload ELSE '' END AS payload FROM {schema}.outbox)`
}

// RegisterReader notes where a reader starts, and ends its earlier terms. The place
// was chosen by looking at the server seenOn.
//
// A deletion that began earlier knows nothing of this reader. Registering takes turns with
// deletions, so once it returns, no event above the place will go.
func (s *Store) RegisterReader(ctx context.Context, name ReaderName, knownAs string, topics []string, p ReaderPlace, r Retention, seenOn Server) (*Reader, error) {
	if err := wire.CheckTopics(topics...); err != nil {
		return nil, err
	}
	holder := rand.Int64()
	rows, err := s.inTurns().change(ctx, registerReaderSQL, name.Consumer, name.Inbox, holder, p.Position, p.Mark, p.MarkID, topics,
		r.Keep.Seconds(), r.Archive, seenOn.Started, p.Newest, knownAs)
	if err == nil && rows == 0 {
		err = ErrServerChanged
	}
	if err != nil {
		return nil, err
	}
	statements := newReadStatements(s.schema, readerHeadSQL, rowsOfTopics(topics))
	return &Reader{logReader{store: s, statements: statements, who: [2]any{name.Consumer, holder}}, name, holder}, nil
}

// As in the relay's checkpoint, the event at a new mark must be the one that was read.
// So the row never speaks of events that its database has lost.
var reportPlaceSQL = `
	UPDATE {schema}.outbox_reader SET position = $4, mark = $5, mark_id = $6, first_position = $7, newest = $8, seen_at = now()
	WHERE consumer = $1 AND inbox = $2 AND holder = $3 AND (mark = $5 OR $6::text <> '' AND ` + idAt("$5") + ` = $6)`

// Report tells retention and status how far the reader has got.
func (r *Reader) Report(ctx context.Context, p ReaderPlace) error {
	rows, err := r.store.change(ctx, reportPlaceSQL, r.name.Consumer, r.name.Inbox, r.holder, p.Position, p.Mark, p.MarkID, p.First, p.Newest)
	if err == nil && rows == 0 {
		return ErrLeaseLost
	}
	return err
}

const signOffSQL = `UPDATE {schema}.outbox_reader SET running = false WHERE consumer = $1 AND inbox = $2 AND holder = $3`

// SignOff says that the reader no longer runs. Retention still waits for it.
func (r *Reader) SignOff(ctx context.Context) error {
	_, err := r.store.change(ctx, signOffSQL, r.name.Consumer, r.name.Inbox, r.holder)
	return err
}

// Probe is what the outbox has at one position.
type Probe struct {
	Server Server
	// LastPosition is the last that the sequence has handed out.
	LastPosition int64
	// ID is that of the event at the position, and empty if there is none.
	ID string
}

var probeSQL = `SELECT (` + lastPositionSQL + `), ` + idAt("$1::bigint")

// Probe looks at one position.
func (s *Store) Probe(ctx context.Context, position int64) (p Probe, err error) {
	p.Server, err = s.readPrimary(ctx, func(b *pgx.Batch) {
		session.Scan(b.Queue(s.schema.SQL(probeSQL), position), &p.LastPosition, &p.ID)
	})
	return p, err
}

const hasNewerSQL = `
	SELECT EXISTS (SELECT FROM (
		SELECT created_at FROM {schema}.outbox WHERE position <= $1::bigint ORDER BY position DESC LIMIT 100
	) AS o WHERE created_at > $2::timestamptz)`

// HasNewer is the part of [Store.HasSkippedBehind] that is cheap enough for each checkpoint.
// It looks only at the last rows up to position, which a sequence that was reset had to pass.
func (s *Store) HasNewer(ctx context.Context, position int64, newest time.Time) (found bool, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(s.schema.SQL(hasNewerSQL), position, newest), &found)
	})
	return found, err
}

// Retention spares the rows that are aside or were published late, so they say nothing of how far it has got.
const notSpared = `(NOT EXISTS (SELECT FROM {schema}.outbox_aside AS a WHERE a.position = o.position OFFSET 0)
	AND NOT EXISTS (SELECT FROM {schema}.outbox_published AS p WHERE p.late AND p.position = o.position OFFSET 0))`

const oldestCheckpoint = `(SELECT * FROM {schema}.outbox_published WHERE NOT late ORDER BY late, position LIMIT 1)`

// No relay cleans up more often than once a second.
const oldestKeptSQL = `
	SELECT coalesce(min(position) FILTER (WHERE ` + notSpared + `), max(position) + 1, 0),
		EXISTS (SELECT FROM ` + oldestCheckpoint + ` AS c WHERE published_at < now() - interval '1 second')
	FROM (SELECT position FROM {schema}.outbox ORDER BY position LIMIT 10000) AS o`

// OldestKept returns the first position that retention has not reached, or 0 for an
// empty outbox. relayHasRun says that a relay has had the time to delete events.
func (s *Store) OldestKept(ctx context.Context) (position int64, relayHasRun bool, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) { session.Scan(b.Queue(s.schema.SQL(oldestKeptSQL)), &position, &relayHasRun) })
	return position, relayHasRun, err
}

// Retention deletes from the old end, so one ordinary row below the position shows
// that it has not come this far. If the row just below is there but spared, as all
// are while a broker is down, the oldest checkpoint decides: retention removes those too.
const deletedFromSQL = `
	SELECT NOT EXISTS (
			SELECT FROM (SELECT position FROM {schema}.outbox WHERE position < $1::bigint ORDER BY position DESC LIMIT 1000) AS o WHERE ` + notSpared + `)
		AND (NOT EXISTS (SELECT FROM {schema}.outbox WHERE position = $1::bigint - 1)
			OR EXISTS (SELECT FROM ` + oldestCheckpoint + ` AS o WHERE position >= $1::bigint AND ` + notSpared + `))`

// MayHaveDeleted reports whether an empty position may have had an event, which was
// deleted with all before it. Otherwise its transaction rolled back.
func (s *Store) MayHaveDeleted(ctx context.Context, position int64) (deleted bool, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) { session.Scan(b.Queue(s.schema.SQL(deletedFromSQL), position), &deleted) })
	return deleted, err
}

// hasRelay is true once a relay has run, until an operator drops it.
const hasRelay = `(SELECT revision > 0 FROM {schema}.outbox_cursor)`

// Where readers differ, the one that keeps most has its way.
const standInSQL = `
	SELECT c.holder, c.term, ` + hasRelay + `, r.*
	FROM {schema}.outbox_cursor AS c, (
		SELECT CASE WHEN bool_and(retention IS NOT NULL) THEN extract(epoch FROM max(retention))::float8 ELSE 0 END, coalesce(bool_or(archive), false)
		FROM {schema}.outbox_reader) AS r
	WHERE c.lease_until NOT BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes'`

// The lock ends with the transaction, so it works behind PgBouncer.
const takeTurnSQL = `SELECT pg_advisory_xact_lock('{schema}.outbox_cursor'::regclass::oid::int, 0)`

// inTurns returns a store whose writes wait for all others that take turns, and see what those did.
func (s *Store) inTurns() *Store {
	inTurns := *s
	inTurns.takesTurns = true
	return &inTurns
}

// StandIn lets a reader do the relay's chores while none is active, and returns a nil
// lease otherwise. The lease is the last relay's, or nobody's, and is not renewed. So a
// relay can start at any time, which ends it. Many readers may stand in at once, and
// their transactions take turns. It serves only to release and to delete events.
//
// The retention is what the readers ask for. It keeps everything once a relay has run,
// whose own setting may be longer.
func (s *Store) StandIn(ctx context.Context) (lease *Lease, r Retention, err error) {
	l := &Lease{logReader: logReader{store: s.inTurns()}}
	var relayHasRun bool
	var seconds float64
	err = s.read(ctx, leaseTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(standInSQL)), []any{&l.holder, &l.Term, &relayHasRun, &seconds, &r.Archive}, func() { lease = l })
	})
	if r.WithoutRelay = !relayHasRun; r.WithoutRelay {
		r.Keep = time.Duration(min(seconds, 9e9) * float64(time.Second))
	}
	return lease, r, err
}
