package outboxstore

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// An erased event's row is deleted, not emptied, so that no program of any version
// can deliver it. message_history keeps its identity, for trace and reconcile.

// ErrUndelivered says that an erasure met an event that it may not discard.
var ErrUndelivered = errors.New("an event that is not yet published has appeared meanwhile")

// One statement erases up to this many rows, and stops after this many bytes.
const (
	opEraseRowsSQL  = `500`
	opEraseBytesSQL = `8000000`
)

// A reader has still to read the row o, or the relay to send it.
const opUndeliveredSQL = `(EXISTS (SELECT FROM ` + opYetToReadSQL + ` OFFSET 0) OR NOT ` + opPublishedSQL + ` AND NOT ` + opOnlyForReadersSQL + `
	AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id OFFSET 0))`

// Notes the rows of the CTE gone. An event and its copies get one note.
const opNoteErasedSQL = `noted AS (
	INSERT INTO {schema}.message_history (id, what, consumer, since, biz_id, source, type, occurrence, message_id, topic, key, asked_by, detail)
	SELECT encode(substr(sha256(convert_to(id, 'UTF8')), 1, 16), 'hex')::uuid, 'erased', '', enqueued_at, biz_id, source, type, occurrence, id, topic, key,
		@by::text, @reason::text || CASE WHEN undelivered THEN ' (discarded before it was published)' ELSE '' END
	FROM gone ON CONFLICT DO NOTHING)`

const opSettledSQL = `
	SELECT (lease_until < now() OR mark >= @last::bigint)
		AND NOT EXISTS (SELECT FROM {schema}.outbox_reader WHERE mark < @last::bigint AND ` + opReaderRunsSQL + `)
	FROM {schema}.outbox_cursor`

// AwaitCheckpoint gives the active relay and the readers a moment to record what they have
// just dealt with, which would otherwise count as not yet delivered.
func (o Operator) AwaitCheckpoint(ctx context.Context) error {
	_, last, err := o.ends(ctx)
	for deadline, settled := time.Now().Add(2*time.Second), false; err == nil && time.Now().Before(deadline); {
		if err = o.DB.Row(ctx, opSettledSQL, pgx.NamedArgs{"last": last}, &settled); settled {
			break
		}
		pace.Sleep(ctx, 50*time.Millisecond)
	}
	return err
}

// Erasable counts an erasure's events. Undelivered ones are among those in the Log.
type Erasable struct{ Log, Undelivered, Scheduled, Archived int64 }

const opCountErasableSQL = `
	SELECT count(*), count(*) FILTER (WHERE ` + opUndeliveredSQL + `) FROM {schema}.outbox AS o
	WHERE position > @after::bigint AND position <= @through::bigint AND ` + operatordb.Erased

const opCountInStretchSQL = `SELECT count(*) FROM {schema}.%s WHERE ` + operatordb.InStretch + ` AND ` + operatordb.Erased

// A recurring event counts as scheduled. Deleting it waits for a tick that is being
// enqueued, so the log is searched only once it has the last one.
const (
	opCountErasableRecurringSQL = `SELECT count(*) FROM {schema}.outbox_recurring WHERE ` + operatordb.Erased
	opEraseRecurringSQL         = `WITH gone AS (DELETE FROM {schema}.outbox_recurring WHERE ` + operatordb.Erased + ` RETURNING 1) SELECT count(*) FROM gone`
)

// CountErasable looks at the tables in the order in which an event passes through
// them, so one that moves meanwhile is not missed.
func (o Operator) CountErasable(ctx context.Context, e operatordb.Erasure) (c Erasable, err error) {
	var recurring int64
	if err := o.DB.Row(ctx, opCountErasableRecurringSQL, e.Args(), &recurring); err != nil {
		return c, err
	}
	if c.Scheduled, err = o.DB.CountIn(ctx, "outbox_scheduled", e.Indexed(), fmt.Sprintf(opCountInStretchSQL, "outbox_scheduled"), e.Args()); err != nil {
		return c, err
	}
	c.Scheduled += recurring
	err = o.walkErasure(ctx, e, func(args pgx.NamedArgs) error {
		var events, undelivered int64
		err := o.DB.Row(ctx, opCountErasableSQL, args, &events, &undelivered)
		c.Log, c.Undelivered = c.Log+events, c.Undelivered+undelivered
		return err
	})
	if err == nil {
		c.Archived, err = o.DB.CountIn(ctx, "outbox_archive", false, fmt.Sprintf(opCountInStretchSQL, "outbox_archive"), e.Args())
	}
	return c, err
}

// walkErasure visits the log up to its end, however far that moves meanwhile: a
// replay may append a copy of an event just before that is erased.
func (o Operator) walkErasure(ctx context.Context, e operatordb.Erasure, visit func(pgx.NamedArgs) error) error {
	args := e.Args()
	args["last"], args["window"] = int64(math.MaxInt64), opWindowRows
	for through := int64(0); through < math.MaxInt64; {
		args["after"], through = through, math.MaxInt64
		if !e.Indexed() {
			if err := o.DB.Row(ctx, opWindowEndSQL, args, &through); err != nil {
				return err
			}
		}
		args["through"] = through
		if err := visit(args); err != nil {
			return err
		}
	}
	return nil
}

// Events that are enqueued after the erasure began are left alone, or it might
// never end. A copy has its original's time.
const opFindErasableSQL = `
	SELECT position, ` + opUndeliveredSQL + ` FROM (
		SELECT position, id, topic, sum(` + eventSize + `) OVER (ROWS UNBOUNDED PRECEDING) - ` + eventSize + ` AS bytes_before FROM {schema}.outbox AS o
		WHERE position > @after::bigint AND position <= @through::bigint AND ` + operatordb.Erased + `
			AND (position <= @last_at_start::bigint OR coalesce(scheduled_at, created_at) < @started::timestamptz)
		LIMIT ` + opEraseRowsSQL + `
	) AS o WHERE bytes_before < ` + opEraseBytesSQL

// The cursor is locked, so its mark stands still. As in retention, the mark's row is
// replaced by a blank one. The relay may hold an undelivered event in memory: ending
// its term makes it start again from what is stored.
const opEraseSQL = `
	WITH chosen AS MATERIALIZED (
		SELECT position, ` + opUndeliveredSQL + ` AS undelivered FROM {schema}.outbox AS o
		WHERE position = ANY (@positions::bigint[]) AND ` + operatordb.Erased + ` AND ` + wire.NotBlank + `
	), gone AS (
		DELETE FROM {schema}.outbox AS o USING chosen AS c
		WHERE o.position = ANY (@positions::bigint[]) AND o.position = c.position AND (@discard::boolean OR NOT undelivered)
		RETURNING o.position, id, created_at AS enqueued_at, source, type, biz_id, occurrence, topic, key, undelivered
	), blanked AS (
		INSERT INTO {schema}.outbox (position, id, created_at, source, topic, type, key, biz_id, payload)
		SELECT position, id, 'epoch', '', '', '', '', '', '' FROM gone WHERE ` + atAMark + `
	), not_aside AS (
		DELETE FROM {schema}.outbox_aside WHERE position = ANY (ARRAY(SELECT position FROM gone))
	), not_late AS (
		DELETE FROM {schema}.outbox_published WHERE late AND position = ANY (ARRAY(SELECT position FROM gone))
	), discarded AS (
		INSERT INTO {schema}.outbox_discarded (position, id, biz_id, topic, key, discarded_by, reason)
		SELECT position, id, biz_id, topic, key, @by::text, @reason::text FROM gone WHERE undelivered ON CONFLICT DO NOTHING
	), fence AS (
		UPDATE {schema}.outbox_cursor SET term = term + 1 WHERE EXISTS (SELECT FROM gone WHERE undelivered) RETURNING term
	), ` + opNoteErasedSQL + `
	SELECT count(*), count(*) FILTER (WHERE undelivered), coalesce((SELECT term FROM fence), 0) FROM gone`

// Its arguments are the table, its column of the time of enqueuing, and whether its events are undelivered.
// The archive may be partitioned, and a ctid alone does not name a row then.
const opEraseInStretchSQL = `
	WITH gone AS (
		DELETE FROM {schema}.%[1]s WHERE ` + operatordb.Erased + ` AND ctid = ANY (ARRAY(
			SELECT ctid FROM (
				SELECT ctid, sum(` + eventSize + `) OVER (ROWS UNBOUNDED PRECEDING) - ` + eventSize + ` AS bytes_before FROM {schema}.%[1]s AS o
				WHERE ` + operatordb.InStretch + ` AND ` + operatordb.Erased + ` LIMIT ` + opEraseRowsSQL + `
			) AS c WHERE bytes_before < ` + opEraseBytesSQL + `))
		RETURNING id, %[2]s AS enqueued_at, source, type, biz_id, occurrence, topic, key, %[3]t AS undelivered
	), ` + opNoteErasedSQL + `
	SELECT count(*) FROM gone`

// Erase removes an erasure's events, and returns how many, also after an error.
func (o Operator) Erase(ctx context.Context, e operatordb.Erasure) (c Erasable, err error) {
	if e.Discard {
		if c.Scheduled, err = o.DB.Change(ctx, opEraseRecurringSQL, e.Args()); err != nil {
			return c, err
		}
		sql := fmt.Sprintf(opEraseInStretchSQL, "outbox_scheduled", "scheduled_at", true)
		scheduled, err := o.DB.ChangeIn(ctx, "outbox_scheduled", e.Indexed(), sql, e.Args())
		if c.Scheduled += scheduled; err != nil {
			return c, err
		}
	}
	if err := o.eraseFromLog(ctx, e, &c); err != nil {
		return c, err
	}
	c.Archived, err = o.DB.ChangeIn(ctx, "outbox_archive", false, fmt.Sprintf(opEraseInStretchSQL, "outbox_archive", "created_at", false), e.Args())
	return c, err
}

func (o Operator) eraseFromLog(ctx context.Context, e operatordb.Erasure, c *Erasable) error {
	started, err := o.DB.Now(ctx)
	if err != nil {
		return err
	}
	_, last, err := o.ends(ctx)
	if err != nil {
		return err
	}
	var endedTerm int64
	err = o.walkErasure(ctx, e, func(args pgx.NamedArgs) error {
		args["started"], args["last_at_start"] = started, last
		for {
			positions, err := o.findErasable(ctx, args, e.Discard)
			if err != nil || len(positions) == 0 {
				return err
			}
			args["positions"] = positions
			var events, undelivered, term int64
			err = o.DB.Write(ctx, func(b *pgx.Batch) {
				b.Queue(o.DB.Schema.SQL(operatordb.LockOutCopying))
				b.Queue(o.DB.Schema.SQL(opLockCursorSQL))
				session.Scan(b.Queue(o.DB.Schema.SQL(opEraseSQL), args), &events, &undelivered, &term)
			})
			if err != nil {
				return err
			}
			c.Log, c.Undelivered, endedTerm = c.Log+events, c.Undelivered+undelivered, max(endedTerm, term)
		}
	})
	if err != nil || endedTerm == 0 {
		return err
	}
	if err := o.restartReaders(ctx); err != nil {
		return err
	}
	return o.awaitTermAfter(ctx, endedTerm)
}

func (o Operator) findErasable(ctx context.Context, args pgx.NamedArgs, discard bool) (positions []int64, err error) {
	type row struct {
		position    int64
		undelivered bool
	}
	rows, err := operatordb.Collect(ctx, o.DB, opFindErasableSQL, args, func(r *row) []any { return []any{&r.position, &r.undelivered} })
	for _, r := range rows {
		if r.undelivered && !discard {
			return nil, ErrUndelivered
		}
		positions = append(positions, r.position)
	}
	return positions, err
}

const opTermOverSQL = `SELECT term > @term::bigint OR lease_until NOT BETWEEN now() AND now() + interval '10 minutes' FROM {schema}.outbox_cursor`

// awaitTermAfter returns once the relay whose term was ended has dropped what it
// held in memory, and so begun a new term, or once its lease has run out.
func (o Operator) awaitTermAfter(ctx context.Context, term int64) error {
	for {
		var over bool
		if err := o.DB.Row(ctx, opTermOverSQL, pgx.NamedArgs{"term": term}, &over); err != nil || over {
			return err
		}
		pace.Sleep(ctx, 50*time.Millisecond)
	}
}

const opCountErasedSQL = `
	SELECT topic, type, count(*) FROM {schema}.message_history
	WHERE ` + operatordb.InStretch + ` AND what = 'erased'
		AND since >= coalesce(@since::timestamptz, '-infinity') AND since < coalesce(@until::timestamptz, 'infinity')
	GROUP BY topic, type`

// CountErased counts the erased events that were enqueued from since to before
// until, and whose topic and type are wanted.
func (o Operator) CountErased(ctx context.Context, since, until time.Time, wanted func(topic, typ string) bool) (total int64, err error) {
	type group struct {
		topic, typ string
		events     int64
	}
	args := pgx.NamedArgs{"since": zeronull.Timestamptz(since), "until": zeronull.Timestamptz(until)}
	err = o.DB.EachStretch(ctx, "message_history", false, args, func(stretch pgx.NamedArgs) error {
		groups, err := operatordb.Collect(ctx, o.DB, opCountErasedSQL, stretch, func(g *group) []any { return []any{&g.topic, &g.typ, &g.events} })
		for _, g := range groups {
			if wanted(g.topic, g.typ) {
				total += g.events
			}
		}
		return err
	})
	return total, err
}
