package place

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// ErrCursorLost says that a cursor was not stored, because its lease is over.
var ErrCursorLost = errors.New("another instance has taken the cursor, or the consumer's database has gone back")

// Cursor is how far a consumer has got in an outbox that it reads itself.
type Cursor struct {
	// Outbox and Inbox are each a [Database] and a schema. Inbox stays as it was at first.
	Outbox, Inbox string
	Mark          int64
	MarkID        string
	Gaps          []cursor.Gap
	// First is the position at which the consumer began, or 0 until that is known.
	First int64
	// Newest is the latest enqueue time among the events that were read.
	Newest time.Time
	// Server tells the outbox's server from one that has replaced it.
	Server string
	// Topics is empty in a cursor that was never used.
	Topics []string
	// Finished has how far each topic had been read when the topics last changed.
	Finished map[string]Finished
}

// Finished says that a topic's events up to Position are finished, and that none was enqueued after Newest.
type Finished struct {
	Position int64     `json:"position"`
	Newest   time.Time `json:"newest"`
}

// Position returns the one up to which every event is finished.
func (c Cursor) Position() int64 { return cursor.New(c.Mark, c.MarkID, c.Gaps).Position() }

// Database returns a name that no other database has. A standby has its primary's.
func Database(ctx context.Context, pool *pgxpool.Pool) (name string, err error) {
	err = session.Transact(ctx, pool, func(tx pgx.Tx) error { return tx.QueryRow(ctx, readDatabase).Scan(&name) })
	return name, err
}

// Schema returns the schema that has the consumer's claims.
func (s *Store) Schema() schema.Name { return s.schema }

// Database is [Database] for the consumer's own.
func (s *Store) Database(ctx context.Context) (string, error) { return Database(ctx, s.pool) }

func (c *Cursor) fields(finished *string) []any {
	return []any{&c.Outbox, &c.Inbox, &c.Mark, &c.MarkID, &c.First, &c.Newest, &c.Server, &c.Topics, finished}
}

// Cursors returns the consumer's cursors in all outboxes, without their gaps.
func (s *Store) Cursors(ctx context.Context) (all []Cursor, err error) {
	err = session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, s.schema.SQL(readCursors), s.consumer)
		all, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (c Cursor, err error) {
			err = row.Scan(c.fields(new(string))...)
			return c, err
		})
		return err
	})
	return all, s.explain("read the consumer's cursors", err)
}

// AddCursor gives the consumer a cursor in an outbox, unless it has one. That is a
// copy of its cursor in the outbox formerly, if there is one, and else at the beginning.
func (s *Store) AddCursor(ctx context.Context, outbox, inbox, formerly string) error {
	return s.explain("store the consumer's cursor", session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		batch.Queue(s.schema.SQL(copyCursor), s.consumer, outbox, formerly)
		batch.Queue(s.schema.SQL(addCursor), s.consumer, outbox, inbox)
		return tx.SendBatch(ctx, &batch).Close()
	}))
}

// CursorLease lets one instance of a consumer move its cursor in one outbox.
type CursorLease struct {
	// Epoch is the database's, from when the cursor was read.
	Epoch    int64
	store    *Store
	outbox   string
	holder   string
	term     int64
	duration time.Duration
}

// TakeCursor reads a cursor, and takes its lease if that is free. The lease is nil otherwise.
func (s *Store) TakeCursor(ctx context.Context, outbox, holder string, duration time.Duration) (*CursorLease, Cursor, error) {
	l := &CursorLease{store: s, outbox: outbox, holder: holder, duration: duration}
	var c Cursor
	var g cursor.Gap
	var finished string
	err := session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		// The epoch comes first, as in Read.
		session.Scan(batch.Queue(s.schema.SQL(readEpoch)), &l.Epoch)
		session.ScanEach(batch.Queue(s.schema.SQL(takeCursor), s.consumer, outbox, holder, duration.Seconds()), []any{&l.term}, func() {})
		session.ScanEach(batch.Queue(s.schema.SQL(readCursors+` AND outbox = $2`), s.consumer, outbox), c.fields(&finished), func() {})
		session.ScanEach(batch.Queue(s.schema.SQL(readGaps), s.consumer, outbox, holder), []any{&g.First, &g.Last}, func() { c.Gaps = append(c.Gaps, g) })
		return tx.SendBatch(ctx, &batch).Close()
	})
	if err != nil || l.term == 0 {
		return nil, c, s.explain("take the consumer's cursor", err)
	}
	return l, c, json.Unmarshal([]byte(finished), &c.Finished)
}

// Start stores where the term begins. c has either all the stored gaps, or none.
func (l *CursorLease) Start(ctx context.Context, c Cursor) error {
	finished, err := json.Marshal(c.Finished)
	if err != nil {
		return err
	}
	return l.write(ctx, c.Mark, c.MarkID, c.First, func(b *pgx.Batch) {
		b.Queue(l.store.schema.SQL(startCursor), l.store.consumer, l.outbox, c.Newest, c.Server, c.Topics, string(finished), len(c.Gaps) == 0)
	})
}

// Checkpoint stores the progress since the last checkpoint, and renews the lease. It
// returns the position up to which every event is now finished.
func (l *CursorLease) Checkpoint(ctx context.Context, p cursor.Progress, first int64, newest time.Time) (position int64, err error) {
	closed, firsts, lasts := p.Gaps.Columns()
	err = l.write(ctx, p.Mark, p.MarkID, first, func(b *pgx.Batch) {
		b.Queue(l.store.schema.SQL(changeGaps), l.store.consumer, l.outbox, closed, firsts, lasts, newest)
		session.Scan(b.Queue(l.store.schema.SQL(readPosition), l.store.consumer, l.outbox, p.Mark), &position)
	})
	return position, err
}

// write moves the mark and runs more statements, all or nothing, if the lease still holds.
func (l *CursorLease) write(ctx context.Context, mark int64, markID string, first int64, more func(*pgx.Batch)) error {
	s := l.store
	return s.explain("store the consumer's cursor", session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var held bool
		var batch pgx.Batch
		batch.Queue(session.OnlyIndexScans + `, set_config('jit', 'off', true)`)
		session.ScanEach(batch.Queue(s.schema.SQL(moveCursor), s.consumer, l.outbox, l.holder, l.term, l.Epoch, l.duration.Seconds(), mark, markID, first),
			[]any{&held}, func() {})
		more(&batch)
		if err := tx.SendBatch(ctx, &batch).Close(); err != nil || held {
			return err
		}
		return ErrCursorLost
	}))
}

// ReleaseCursor frees the lease if holder has it.
func (s *Store) ReleaseCursor(ctx context.Context, outbox, holder string) error {
	return session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, s.schema.SQL(releaseCursor), s.consumer, outbox, holder)
		return err
	})
}

// NoteOvertaken records that an outbox's events were deleted from a position on, before
// the consumer had read them. Nobody knows their topics, so it names all of the consumer's.
func (s *Store) NoteOvertaken(ctx context.Context, outbox string, topics []string, from int64) error {
	return s.explain("note the skipped events", session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		for _, topic := range topics {
			batch.Queue(s.schema.SQL(noteLoss), s.consumer, topic, 0, outbox, from, string(Overtaken), 0)
		}
		return tx.SendBatch(ctx, &batch).Close()
	}))
}
