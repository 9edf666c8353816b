package httponce

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/session"
)

// endTimeout bounds a commit, which outlives the request's context.
const endTimeout = 10 * time.Second

// transact runs handle under c, if there is one. A panic rolls back and goes on.
// Beside an error, the result means nothing.
func (g *Guard) transact(ctx context.Context, c *claim, handle func(*lent.Loan) *recorder) (*response, result, error) {
	kind := lent.ForPgx
	if g.cfg.UseSQL {
		kind = lent.ForSQL
	}
	l, err := lent.Borrow(ctx, g.pool, kind)
	if err != nil {
		return nil, failed, fmt.Errorf("connect: %w", err)
	}
	defer l.Release(ctx)
	claimed, err := g.begin(ctx, l, c)
	if err != nil {
		return nil, failed, err
	}
	if c != nil {
		if !claimed {
			stored, err := g.repeat(ctx, l, c)
			return stored, replayed, err
		}
		g.running.Store(c.id, c)
		forget := func() { g.running.CompareAndDelete(c.id, c) }
		defer forget()
		// Past its context a handler commits nothing, however long it goes on.
		defer context.AfterFunc(ctx, forget)()
		if err := g.spend(ctx, l, c); err != nil {
			return nil, failed, err
		}
	}

	recorded := handle(l)
	l.Recall()
	if commit, err := judge(ctx, recorded, l.Verdict()); !commit {
		return &recorded.response, rolledBack, err
	}
	if err := g.commit(ctx, l, c, recorded.response); err != nil {
		return nil, failed, fmt.Errorf("commit: %w", g.schema.Explain(err))
	}
	g.sweep(ctx, l)
	return &recorded.response, committed, nil
}

// begin opens the transaction and claims in one round trip.
func (g *Guard) begin(ctx context.Context, l *lent.Loan, c *claim) (claimed bool, err error) {
	var trip pgx.Batch
	if c != nil {
		// Advisory locks belong to the database, which schemas may share.
		lock := digestOf([]byte(g.schema), c.id[:])
		changesARow(trip.Queue(g.sql.claim, c.id[:], c.fingerprint[:], g.cfg.TTL.Microseconds(), int64(binary.BigEndian.Uint64(lock[:]))), &claimed)
	}
	// The idle limit frees the key of a process that has frozen or lost its network.
	switch err := l.Begin(ctx, "", g.cfg.Timeout+endTimeout, &trip); {
	case session.Code(err) == pgerrcode.SerializationFailure:
		return false, errInFlight // The first request committed just after this one's snapshot.
	case err != nil:
		return false, fmt.Errorf("claim: %w", g.schema.Explain(err))
	}
	return claimed, nil
}

func changesARow(statement *pgx.QueuedQuery, changed *bool) {
	statement.Exec(func(tag pgconn.CommandTag) error {
		*changed = tag.RowsAffected() > 0
		return nil
	})
}

// repeat answers a request whose key is taken.
func (g *Guard) repeat(ctx context.Context, l *lent.Loan, c *claim) (*response, error) {
	var (
		trip                pgx.Batch
		fingerprint, sealed []byte
	)
	trip.Queue(session.Pin)
	trip.Queue(g.sql.stored, c.id[:]).QueryRow(func(row pgx.Row) error { return row.Scan(&fingerprint, &sealed, nil) })
	err := l.Send(ctx, &trip)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errInFlight
	} else if err == nil {
		// The first request may have been told 503, because its commit never
		// reached the standby. This commit waits until it has.
		err = l.Commit(ctx)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("read the stored response: %w", g.schema.Explain(err))
	case !bytes.Equal(fingerprint, c.fingerprint[:]):
		return nil, errReused
	}
	stored, err := unseal(sealed, c.secret)
	if err != nil {
		return nil, fmt.Errorf("%w: the key is claimed but its response is unreadable, as after a handler's own COMMIT: %w", errHandler, err)
	}
	stored.Header.Set("Idempotent-Replayed", "true")
	return stored, nil
}

func (g *Guard) spend(ctx context.Context, l *lent.Loan, c *claim) error {
	if !c.isToken {
		return nil
	}
	var trip pgx.Batch
	var spent bool
	changesARow(trip.Queue(g.sql.spend, c.id[:]), &spent)
	if err := l.Send(ctx, &trip); err != nil {
		return fmt.Errorf("spend the token: %w", err)
	}
	if !spent {
		return errBadToken
	}
	return nil
}

// judge says whether a handler's work commits. Where it does not, the client
// gets the error, or without one the handler's own answer.
func judge(ctx context.Context, r *recorder, verdict error) (commit bool, err error) {
	switch {
	case r.overflowed:
		return false, fmt.Errorf("%w: %w", errHandler, errResponseTooLarge)
	case !r.final() || r.rollback.Load():
		return false, nil
	case ctx.Err() != nil:
		// A handler that gives up in silence has answered 200 for half its work.
		return false, fmt.Errorf("the request's context ended during the handler: %w", ctx.Err())
	case errors.Is(verdict, lent.ErrAborted) && r.Status >= 400:
		return false, nil
	case errors.Is(verdict, lent.ErrAborted):
		return false, fmt.Errorf("%w: the handler answered %d after a statement failed: answer an error, or use a savepoint (tx.Begin)", errHandler, r.Status)
	case verdict != nil:
		return false, fmt.Errorf("%w: %w", errHandler, verdict)
	}
	return true, nil
}

func (g *Guard) commit(ctx context.Context, l *lent.Loan, c *claim, answer response) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), endTimeout)
	defer cancel()
	if c != nil {
		sealed, err := answer.seal(c.secret)
		if err != nil {
			return err
		}
		if err := l.Restore(ctx); err != nil {
			return err
		}
		var trip pgx.Batch
		trip.Queue(g.sql.store, c.id[:], sealed)
		if err := l.Send(ctx, &trip); err != nil {
			return err
		}
	}
	return l.Commit(ctx)
}
