package outboxstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

const faultySequencesSQL = `SELECT name, highest FROM {schema}.faulty_sequences()`

// The second half is HasSkipped for an outbox that has only readers.
var markFitsSQL = `
	SELECT ` + idAt("c.mark") + ` IN (c.mark_id, '') AND NOT (` + opWithoutRelaySQL + ` AND EXISTS (
		SELECT FROM {schema}.outbox WHERE position <= (SELECT max(position) FROM {schema}.outbox_reader)
			AND created_at > (SELECT max(newest) FROM {schema}.outbox_reader)))
	FROM {schema}.outbox_cursor AS c`

// readUpTo is the mark and the newest enqueue time that tell read events from unread ones.
// Without a relay, the reader that is furthest on decides: it would get an event again
// that moved, while the others find one that stays where it is.
const readUpTo = `(
	SELECT mark, newest FROM {schema}.outbox_cursor WHERE NOT ` + opWithoutRelaySQL + `
	UNION ALL SELECT max(mark), max(newest) FROM {schema}.outbox_reader HAVING ` + opWithoutRelaySQL + `)`

// Relays of the first release stop while mark_id names an event that is gone.
var mendMarkIDSQL = `UPDATE {schema}.outbox_cursor SET mark_id = ` + idAt("mark") + ` WHERE mark_id <> ` + idAt("mark")

// faultySequence is a row of faultySequencesSQL.
type faultySequence struct {
	Name    string
	Highest int64
}

// Repair makes each sequence fit its table, and the cursor fit the outbox. It
// returns how many events it gave new positions.
//
// Each sequence gets a transaction of its own. Holding the locks of several could
// deadlock with a handler that uses them in another order.
func (s *Store) Repair(ctx context.Context) (moved int64, err error) {
	var faulty []faultySequence
	var cursorFits bool
	err = session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		err := s.schema.Check(ctx, tx)
		if err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, s.schema.SQL(faultySequencesSQL))
		if faulty, err = pgx.CollectRows(rows, pgx.RowToStructByPos[faultySequence]); err != nil {
			return err
		}
		return tx.QueryRow(ctx, s.schema.SQL(markFitsSQL)).Scan(&cursorFits)
	})
	if err != nil {
		return 0, err
	}
	skipped, err := s.HasSkipped(ctx)
	if err != nil {
		return 0, err
	}
	cursorFits = cursorFits && !skipped
	for _, sequence := range faulty {
		if sequence.Name == "outbox_position" {
			cursorFits = false
		} else if err := s.mendSequence(ctx, sequence); err != nil {
			return 0, fmt.Errorf("sequence %s: %w", sequence.Name, err)
		}
	}
	err = s.writeBlocking(ctx, func(b *pgx.Batch) {
		if !cursorFits {
			s.reposition(b, &moved)
		}
		b.Queue(s.schema.SQL(mendMarkIDSQL))
	})
	return moved, err
}

// writeBlocking runs statements that make others wait. So it does not wait long
// for a lock itself, and does not hold one for long if this process freezes.
func (s *Store) writeBlocking(ctx context.Context, queue func(*pgx.Batch)) error {
	return session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		batch.Queue(`SELECT set_config('lock_timeout', '5s', true), `+session.LimitIdle, statementTimeout.Milliseconds())
		queue(&batch)
		return tx.SendBatch(ctx, &batch).Close()
	})
}

// mendSequence never lowers the sequence. ALTER SEQUENCE also keeps others from
// drawing a number until the transaction ends.
func (s *Store) mendSequence(ctx context.Context, sequence faultySequence) error {
	quoted := pgx.Identifier{string(s.schema), sequence.Name}.Sanitize()
	return s.writeBlocking(ctx, func(b *pgx.Batch) {
		b.Queue(`ALTER SEQUENCE ` + quoted + ` CACHE 1 INCREMENT 1 NO CYCLE`)
		b.Queue(`SELECT setval(tableoid, greatest(last_value, $1::bigint)) FROM `+quoted, sequence.Highest)
	})
}

// reposition mends the outbox's sequence, and moves the unread events above all others.
func (s *Store) reposition(batch *pgx.Batch, moved *int64) {
	batch.Queue(s.schema.SQL(`LOCK TABLE {schema}.outbox IN EXCLUSIVE MODE`))
	batch.Queue(s.schema.SQL(`ALTER SEQUENCE {schema}.outbox_position CACHE 1 INCREMENT 1 NO CYCLE`))
	batch.Queue(s.schema.SQL(`UPDATE {schema}.outbox_cursor SET term = term + 1`))
	batch.Queue(s.schema.SQL(`UPDATE {schema}.outbox_reader SET holder = 0`))
	batch.Queue(s.schema.SQL(`
		SELECT setval('{schema}.outbox_position', greatest((SELECT mark FROM {schema}.outbox_cursor),
			(SELECT max(position) FROM {schema}.outbox), (SELECT last_value FROM {schema}.outbox_position)))`))
	// An unread event may be set aside already, as when an operator has parked it,
	// and stays so. But below the mark, a new event has only taken the position of
	// an old one that was set aside and then deleted.
	batch.Queue(s.schema.SQL(`
		DELETE FROM {schema}.outbox_aside AS a WHERE NOT EXISTS (
			SELECT FROM {schema}.outbox AS o, {schema}.outbox_cursor AS c
			WHERE (o.position, o.topic, o.key) = (a.position, a.topic, a.key)
				AND (o.position > c.mark OR o.created_at <= c.newest OR ` + inGap + `))`))
	// If all events move, a blank row stays where the first one was. Without a row
	// below the emptied positions, a reader would think that retention had overtaken it.
	session.Scan(batch.Queue(s.schema.SQL(`
		WITH unread AS MATERIALIZED (
			SELECT o.position AS old, nextval('{schema}.outbox_position') AS new
			FROM {schema}.outbox AS o, `+readUpTo+` AS c
			WHERE o.position > c.mark OR o.created_at > c.newest OR `+inGap+`
			ORDER BY o.created_at, o.position
		), moved AS (
			UPDATE {schema}.outbox SET position = new FROM unread WHERE position = old RETURNING old, id
		), blanked AS (
			INSERT INTO {schema}.outbox (position, id, created_at, source, topic, type, key, biz_id, payload)
			SELECT old, id, 'epoch', '', '', '', '', '', '' FROM (SELECT * FROM moved ORDER BY old LIMIT 1) AS first
			WHERE EXISTS (SELECT FROM {schema}.outbox_reader) AND (SELECT mark FROM `+readUpTo+` AS c) = 0
		), moved_aside AS (
			UPDATE {schema}.outbox_aside SET position = new FROM unread WHERE position = old
		)
		SELECT count(*) FROM moved`)), moved)
	batch.Queue(s.schema.SQL(`DELETE FROM {schema}.outbox_gap`))
}
