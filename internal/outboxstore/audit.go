package outboxstore

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// inGap is true where the stored cursor has a gap at o's position.
const inGap = `coalesce((SELECT g.last FROM {schema}.outbox_gap AS g WHERE g.first <= o.position ORDER BY g.first DESC LIMIT 1), 0) >= o.position`

// An event below the mark and in no gap counts as read. If it is also newer than
// all that were ever read, it took its position from a sequence that was reset,
// and would be skipped. Adding 0 keeps the planner from the index on position.
//
// The relay's cursor is in the outbox's database. A reader's comes as arguments, which
// are subqueries too, so that both searches get the same plans.
var (
	relaySearch = newSearch(auditStepTimeout, `{schema}.outbox_cursor`,
		`o.created_at > (SELECT newest FROM {schema}.outbox_cursor)`,
		`(o.position + 0 <= (SELECT mark FROM {schema}.outbox_cursor) AND NOT `+inGap+`)`)
	readerSearch = newSearch(statementTimeout, `(SELECT $2::bigint AS mark) AS c`,
		`o.created_at > (SELECT $3::timestamptz)`,
		`o.position + 0 <= (SELECT $4::bigint)`)
)

// search is the statements that look for skipped events behind one cursor.
type search struct {
	historyIsSmaller, history, newEvents string
	// markArgs follow the argument of historyIsSmaller, and cursorArgs the two of the others.
	markArgs, cursorArgs []any
	// startTimeout bounds all that precedes the first step, such as finding out that a connection is silent.
	startTimeout time.Duration
}

func newSearch(startTimeout time.Duration, markFrom, isNew, isPassed string) search {
	fill := strings.NewReplacer("{cursor}", markFrom, "{isNew}", isNew, "{isPassed}", isPassed).Replace
	return search{
		historyIsSmaller: fill(historyIsSmallerSQL), history: fill(searchHistorySQL), newEvents: fill(searchNewEventsSQL),
		startTimeout: startTimeout,
	}
}

const isSkipped = `({isNew} AND {isPassed})`

// No index finds the skipped events alone. They are among the history, which is
// the events up to the mark, and among the new events, most of which are the backlog.
// Either can be millions, so the search takes the smaller, and goes in steps: its
// query is a cursor that also yields one sound event in every auditStep, and each
// FETCH ends at the next of those. The step is a prime, so that no regular pattern
// of rollbacks can take them all away.
const auditStep = 20_011

// In a group only a few long searches run at a time, and a term publishes nothing before
// its search. Most are short, so each gets shortSearch before it must queue with the long ones.
const shortSearch = 50 * time.Millisecond

var errLongSearch = errors.New("the search for skipped events is a long one")

// A plan for min or max that was made while the outbox was empty would read all of it.
const historyIsSmallerSQL = `
	SELECT mark, coalesce(mark - (SELECT position FROM {schema}.outbox ORDER BY position LIMIT 1)
		<= greatest((SELECT position FROM {schema}.outbox ORDER BY position DESC LIMIT 1) - mark, $1::bigint), true)
	FROM {cursor}`

const searchHistorySQL = `
	DECLARE pgonce_audit NO SCROLL CURSOR FOR SELECT ` + isSkipped + ` FROM {schema}.outbox AS o
	WHERE o.position <= $2::bigint AND (` + isSkipped + ` OR o.position % $1::bigint = 0) ORDER BY o.position`

// The index on created_at is a BRIN index, which serves only bitmap scans. It also
// leads to every page that autovacuum has not summarized yet, such as those of a
// backlog that has just been published. So the latest history gets steps too, at
// the positions $2.
const (
	allowBitmapScansSQL = `SELECT set_config('enable_bitmapscan', 'on', true)`
	searchNewEventsSQL  = `
	DECLARE pgonce_audit NO SCROLL CURSOR FOR SELECT ` + isSkipped + ` FROM {schema}.outbox AS o
	WHERE {isNew} AND ({isPassed} OR o.position % $1::bigint = 0)
		OR o.position = ANY ($2::bigint[])`
)

const nextAuditStepSQL = `FETCH pgonce_audit`

// These two sequences decide the order in which events go out.
const faultyOrderSQL = `
	SELECT coalesce(string_agg(name, ' and '), '') FROM {schema}.faulty_sequences('{outbox_position,outbox_aside_seq_seq}')`

// FaultySequences names the sequences, if any, that would put events out of order.
func (s *Store) FaultySequences(ctx context.Context) (names string, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) { session.Scan(b.Queue(s.schema.SQL(faultyOrderSQL)), &names) })
	return names, err
}

// HasSkipped reports whether a reset sequence has put events below the stored cursor.
func (s *Store) HasSkipped(ctx context.Context) (bool, error) {
	return s.hasSkipped(ctx, relaySearch)
}

// HasSkippedBehind is HasSkipped for a reader, and a place that it has or once had.
func (s *Store) HasSkippedBehind(ctx context.Context, p ReaderPlace) (bool, error) {
	q := readerSearch
	q.markArgs, q.cursorArgs = []any{p.Position}, []any{p.Newest, p.Position}
	return s.hasSkipped(ctx, q)
}

func (s *Store) hasSkipped(ctx context.Context, q search) (skipped bool, err error) {
	err = s.outwaitLocks(ctx, statementTimeout, func() (err error) {
		if skipped, err = s.searchSkipped(ctx, q, s.group != nil); errors.Is(err, errLongSearch) {
			skipped, err = s.searchSkipped(ctx, q, false)
		}
		return err
	})
	return skipped, err
}

// searchSkipped searches once. With onlyIfShort it waits for no other outbox's long
// search, but fails with errLongSearch at the first step that ends after shortSearch.
func (s *Store) searchSkipped(ctx context.Context, q search, onlyIfShort bool) (skipped bool, err error) {
	takeTurn := s.takeAuditTurn
	if onlyIfShort {
		takeTurn = s.takeTurn
	}
	done, err := takeTurn(ctx)
	if err != nil {
		return false, err
	}
	defer done()
	// The search may take any time, as long as its steps keep coming.
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	silence := time.AfterFunc(q.startTimeout, func() { giveUp(context.DeadlineExceeded) })
	defer silence.Stop()
	err = session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		if err := s.beginSearch(ctx, tx, q); err != nil {
			return err
		}
		for began := time.Now(); !skipped; {
			if onlyIfShort && time.Since(began) > shortSearch {
				return errLongSearch
			}
			silence.Reset(auditStepTimeout)
			if err := tx.QueryRow(ctx, nextAuditStepSQL, pgx.QueryExecModeExec).Scan(&skipped); errors.Is(err, pgx.ErrNoRows) {
				break
			} else if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return skipped, s.schema.Explain(err)
}

// beginSearch declares the cursor.
func (s *Store) beginSearch(ctx context.Context, tx pgx.Tx, q search) error {
	if s.group != nil {
		if _, err := tx.Exec(ctx, limitLockWaitSQL); err != nil {
			return err
		}
	}
	var mark int64
	var historyIsSmaller bool
	var prepare, declare pgx.Batch
	prepare.Queue(useIndexesSQL+`, `+session.LimitIdle, statementTimeout.Milliseconds())
	session.Scan(prepare.Queue(s.schema.SQL(q.historyIsSmaller), append([]any{auditStep}, q.markArgs...)...), &mark, &historyIsSmaller)
	if err := tx.SendBatch(ctx, &prepare).Close(); err != nil {
		return err
	}
	if historyIsSmaller {
		declare.Queue(s.schema.SQL(q.history), append([]any{auditStep, mark}, q.cursorArgs...)...)
	} else {
		var steps []int64
		for position := mark; position > 0 && len(steps) < 500; position -= auditStep {
			steps = append(steps, position)
		}
		declare.Queue(allowBitmapScansSQL)
		declare.Queue(s.schema.SQL(q.newEvents), append([]any{auditStep, steps}, q.cursorArgs...)...)
	}
	return tx.SendBatch(ctx, &declare).Close()
}
