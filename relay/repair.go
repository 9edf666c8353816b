package relay

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// The index on created_at serves only bitmap scans.
const allowBitmapScans = `SELECT set_config('enable_bitmapscan', 'on', true)`

func needsRepair(finding string) error {
	return fmt.Errorf("%s, so events could be skipped or reordered: run `relay repair`", finding)
}

// audit finds a sequence that would put events out of order, and events that a
// reset sequence put below the stored cursor while no relay was looking.
func (t *term) audit(ctx context.Context) error {
	var skipped int64
	var faulty string
	err := t.db.read(ctx, auditTimeout, func(b *pgx.Batch) {
		b.Queue(allowBitmapScans)
		scanRow(b.Queue(t.db.sql.countSkipped), &skipped)
		scanRow(b.Queue(t.db.sql.faultySequences), &faulty)
	})
	switch {
	case err != nil:
		return fmt.Errorf("check the cursor: %w", err)
	case skipped > 0:
		return needsRepair(fmt.Sprintf("the sequence was reset and %d new events lie below the cursor", skipped))
	case faulty != "":
		return needsRepair("numbers from " + faulty + " can come out of order, as after a reset or a copy of the tables")
	}
	return nil
}

// Repair makes each of pgonce's sequences, the inbox's too, fit its table again,
// and the cursor fit the outbox. That is needed after a sequence was reset or
// altered, or the tables were copied without theirs, as logical replication does.
// It returns how many unpublished events it gave new positions. On a sound schema
// it changes nothing. schemaName may be empty for the default.
//
// The events are put in the order of their enqueue times, so their keys' order
// is only as good as the database's clock. Enqueuing waits while Repair runs.
// It needs the role that owns the tables. Running relays resume by themselves.
func Repair(ctx context.Context, pool *pgxpool.Pool, schemaName string) (moved int64, err error) {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return 0, fmt.Errorf("relay: %w", err)
	}
	if pool == nil {
		return 0, errors.New("relay: the pool is nil: pass one")
	}
	if moved, err = repair(ctx, pool, name); err != nil {
		return 0, fmt.Errorf("relay: repair: %w", name.Explain(err))
	}
	return moved, nil
}

// sequence is a row of the SQL function faulty_sequences.
type sequence struct {
	Name    string
	Highest int64
}

// repair gives each sequence a transaction of its own. Holding the locks of
// several could deadlock with a handler that uses them in another order.
func repair(ctx context.Context, pool *pgxpool.Pool, name schema.Name) (moved int64, err error) {
	var faulty []sequence
	var sound bool
	err = session.Transact(ctx, pool, func(tx pgx.Tx) error {
		err := name.Check(ctx, tx)
		if err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, name.SQL(`SELECT name, highest FROM {schema}.faulty_sequences()`))
		if faulty, err = pgx.CollectRows(rows, pgx.RowToStructByPos[sequence]); err != nil {
			return err
		}
		return tx.QueryRow(ctx, name.SQL(`SELECT `+idAt("c.mark")+` IN (c.mark_id, '')
			AND (`+newStatements(name).countSkipped+`) = 0 FROM {schema}.outbox_cursor AS c`)).Scan(&sound)
	})
	if err != nil {
		return 0, err
	}
	for _, s := range faulty {
		if s.Name == "outbox_position" {
			sound = false
			continue
		}
		if err := locking(ctx, pool, func(b *pgx.Batch) { s.mend(b, name) }); err != nil {
			return 0, fmt.Errorf("sequence %s: %w", s.Name, err)
		}
	}
	err = locking(ctx, pool, func(b *pgx.Batch) {
		if !sound {
			reposition(b, name, &moved)
		}
		// Relays of the first release stop while mark_id names an event that is gone.
		b.Queue(name.SQL(`UPDATE {schema}.outbox_cursor SET mark_id = ` + idAt("mark") + ` WHERE mark_id <> ` + idAt("mark")))
	})
	return moved, err
}

// locking runs statements that make others wait, so it waits for no lock itself
// for long, and holds none for long if this process freezes.
func locking(ctx context.Context, pool *pgxpool.Pool, queue func(*pgx.Batch)) error {
	return session.Transact(ctx, pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		batch.Queue(`SELECT set_config('lock_timeout', '5s', true), `+session.LimitIdle, statementTimeout.Milliseconds())
		queue(&batch)
		return tx.SendBatch(ctx, &batch).Close()
	})
}

// mend never lowers the sequence. ALTER SEQUENCE also keeps others from drawing
// a number until the transaction ends.
func (s sequence) mend(b *pgx.Batch, name schema.Name) {
	quoted := pgx.Identifier{string(name), s.Name}.Sanitize()
	b.Queue(`ALTER SEQUENCE ` + quoted + ` CACHE 1 INCREMENT 1 NO CYCLE`)
	b.Queue(`SELECT setval(tableoid, greatest(last_value, $1::bigint)) FROM `+quoted, s.Highest)
}

// reposition mends the outbox's sequence, and moves the unread events above all others.
func reposition(batch *pgx.Batch, name schema.Name, moved *int64) {
	batch.Queue(name.SQL(`LOCK TABLE {schema}.outbox IN EXCLUSIVE MODE`))
	batch.Queue(name.SQL(`ALTER SEQUENCE {schema}.outbox_position CACHE 1 INCREMENT 1 NO CYCLE`))
	batch.Queue(name.SQL(`UPDATE {schema}.outbox_cursor SET term = term + 1`))
	batch.Queue(name.SQL(`
		SELECT setval('{schema}.outbox_position', greatest((SELECT mark FROM {schema}.outbox_cursor),
			(SELECT max(position) FROM {schema}.outbox), (SELECT last_value FROM {schema}.outbox_position)))`))
	// An unread event may be set aside already, as when an operator has parked it,
	// and stays so. But below the mark, a new event has only taken the position of
	// an old one that was set aside and then deleted.
	batch.Queue(name.SQL(`
		DELETE FROM {schema}.outbox_aside AS a WHERE NOT EXISTS (
			SELECT FROM {schema}.outbox AS o, {schema}.outbox_cursor AS c
			WHERE (o.position, o.topic, o.key) = (a.position, a.topic, a.key)
				AND (o.position > c.mark OR o.created_at <= c.newest OR ` + inGap + `))`))
	scanRow(batch.Queue(name.SQL(`
		WITH unread AS MATERIALIZED (
			SELECT o.position AS old, nextval('{schema}.outbox_position') AS new
			FROM {schema}.outbox AS o, {schema}.outbox_cursor AS c
			WHERE o.position > c.mark OR o.created_at > c.newest OR `+inGap+`
			ORDER BY o.created_at, o.position
		), moved AS (
			UPDATE {schema}.outbox SET position = new FROM unread WHERE position = old RETURNING 1
		), moved_aside AS (
			UPDATE {schema}.outbox_aside SET position = new FROM unread WHERE position = old
		)
		SELECT count(*) FROM moved`)), moved)
	batch.Queue(name.SQL(`DELETE FROM {schema}.outbox_gap`))
}
