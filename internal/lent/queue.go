package lent

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/jackc/pgx/v5"
)

// A queue is sent once it holds this much, which bounds its memory.
const (
	maxQueued      = 1000
	maxQueuedBytes = 1 << 20
)

// queue holds the statements whose results a handler does not need, until the
// transaction has another reason for a round trip. Like the transaction itself,
// it is for one goroutine at a time.
type queue struct {
	// ctx bounds the round trips that no call of the handler's brings a context
	// for. While it is nil, statements are not queued.
	ctx context.Context
	tx  pgx.Tx

	batch pgx.Batch
	bytes int
	// owners has, for each statement, the owner at the time when it was queued.
	owners []int
	owner  int

	failure     error
	failedOwner int
}

// StartQueueing lets [Queue] keep statements back, which it notes as owner's. The
// caller must Flush before it commits.
func (l *Loan) StartQueueing(ctx context.Context, owner int) {
	if l.queue.owner = owner; l.queue.tx == nil {
		l.queue.ctx, l.queue.tx = ctx, l.tx
	}
}

// stopQueueing is for a handler that takes a handle which goes around the queue.
// What it sends that way must not overtake anything.
func (t *Terms) stopQueueing() {
	if !t.over.Load() && t.queue.ctx != nil {
		_ = t.Flush(t.queue.ctx) // Verdict reports a failure.
		t.queue.ctx = nil
	}
}

// Queue has a statement run before any later one of tx. If tx has no queue, it runs now.
func Queue(ctx context.Context, tx pgx.Tx, sql string, args ...any) error {
	view, isLent := tx.(*lentTx)
	if !isLent || view.terms.queue.ctx == nil {
		_, err := tx.Exec(ctx, sql, args...)
		return err
	}
	t, q := view.terms, &view.terms.queue
	if err := errors.Join(t.allow(sql), q.failure); err != nil {
		return err
	}
	args = slices.Clone(args)
	for i, arg := range args {
		switch value := reflect.ValueOf(arg); {
		case value.Kind() == reflect.String:
			q.bytes += value.Len()
		case value.Kind() == reflect.Slice && value.Type().Elem().Kind() == reflect.Uint8 && !value.IsNil():
			// It keeps its type, since pgx sends a json.RawMessage otherwise than plain bytes.
			kept := reflect.MakeSlice(value.Type(), value.Len(), value.Len())
			q.bytes += reflect.Copy(kept, value)
			args[i] = kept.Interface()
		}
	}
	q.batch.Queue(sql, args...)
	q.owners, q.bytes = append(q.owners, q.owner), q.bytes+len(sql)
	// A new setting must be in force when pgx prepares the statements that follow it.
	// But nothing can be sent while the handler is reading a query's rows.
	if (q.batch.Len() >= maxQueued || q.bytes >= maxQueuedBytes || t.changed.Load()) && !t.conn.IsBusy() {
		return t.Flush(ctx)
	}
	return nil
}

// admit vets a statement that is about to be sent, and sends the queued ones before it.
func (t *Terms) admit(ctx context.Context, sql string) error {
	if err := t.allow(sql); err != nil || t.queue.batch.Len() == 0 {
		return err
	}
	if err := t.Flush(ctx); err != nil {
		return err
	}
	return t.allow("") // One of them may have ended the transaction.
}

// Flush sends the queued statements, in one round trip. A failure is final for
// the transaction, even in a savepoint, because its owner may have returned already.
func (t *Terms) Flush(ctx context.Context) error {
	q := &t.queue
	if q.batch.Len() == 0 {
		return q.failure
	}
	batch, owners := q.batch, q.owners
	q.batch, q.owners, q.bytes = pgx.Batch{}, q.owners[:0], 0

	results := q.tx.SendBatch(ctx, &batch)
	done := 0
	for ; done < len(owners); done++ {
		if _, err := results.Exec(); err != nil {
			break
		}
	}
	err := results.Close()
	if err == nil {
		return nil
	}
	// pgx prepares and encodes all statements before it sends any, and then names only the
	// text. So this owner may be the wrong one, which running its message alone will show.
	if early, ok := errors.AsType[pgx.ErrPreprocessingBatch](err); ok {
		done = max(0, slices.IndexFunc(batch.QueuedQueries, func(s *pgx.QueuedQuery) bool { return s.SQL == early.SQL() }))
	}
	q.failure, q.failedOwner = fmt.Errorf("a queued statement: %w", err), owners[min(done, len(owners)-1)]
	return q.failure
}

// QueueFailure returns the error of a queued statement, if one has failed, and its owner.
func (t *Terms) QueueFailure() (owner int, err error) { return t.queue.failedOwner, t.queue.failure }
