package inbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/session"
)

// This file is what a package that builds on an inbox needs, as saga does.

// Config returns the inbox's configuration, with its defaults filled in.
func (in *Inbox) Config() Config { return in.cfg }

// HandleAlso is [Handle] for a function that need not be its type's only one. A type
// may have any number of these, with or without one from Handle. They run in the
// order in which they were registered, in one transaction and under one claim. So
// if one fails, the work of all is undone and all run again.
//
// The one claim matters in a rolling update. An old replica that handles the type
// without the new function claims the message, and that function never sees it. So
// deploy it everywhere before the messages that it needs begin to come, or give it
// a consumer of its own.
//
// Each function gets the tombstones that it would get alone: see [Tombstone].
func HandleAlso[T any](in *Inbox, typ string, decode func([]byte) (T, error), fn func(context.Context, pgx.Tx, Message, T) error) {
	r := pgxRoute(decode, fn)
	r.shares = true
	in.register(typ, decode != nil && fn != nil, r)
}

// canJoin reports whether two routes for one type can run in one transaction.
func canJoin(a, b *route) bool {
	return (a.shares || b.shares) && a.joinable && b.joinable
}

// join returns the route that runs a type's functions so far, and then one more.
func (rs routes) join(typ string, next *route) *route {
	first := rs[typ]
	parts := first.parts
	if parts == nil {
		parts = []*route{first}
	}
	parts = append(slices.Clip(parts), next)
	takesNil := first.takesNil || next.takesNil
	return &route{
		joinable: true, shares: first.shares && next.shares, takesNil: takesNil, parts: parts,
		one: func(ctx context.Context, l *lent.Loan, m *Message) error {
			run := parts
			if m.Payload == nil && takesNil && typ != Tombstone {
				run = rs.shareTombstone(parts)
			}
			for _, part := range run {
				if err := part.one(ctx, l, m); err != nil {
					return err
				}
			}
			return nil
		},
	}
}

// RequireTopic has Run refuse a source that does not read topic. purpose says what
// would never arrive, such as "the deadlines of saga checkout". Call it before Run.
func (in *Inbox) RequireTopic(topic, purpose string) {
	in.setUp(fmt.Sprintf("topic %q was required", topic), func() error {
		in.required = append(in.required, requiredTopic{topic, purpose})
		return nil
	})
}

type requiredTopic struct{ topic, purpose string }

func (in *Inbox) checkRequiredTopics(source Source) (err error) {
	// The source with which pgoncetest delivers chosen messages has no subscription to check.
	if test, ok := source.(interface{ Handpicked() bool }); len(in.required) == 0 || ok && test.Handpicked() {
		return nil
	}
	topics := source.Topics()
	if m, ok := source.(mirrored); ok {
		topics = slices.AppendSeq(slices.Clone(topics), maps.Values(m.originals))
	}
	for _, r := range in.required {
		if !slices.Contains(topics, r.topic) {
			err = errors.Join(err, fmt.Errorf("the source does not read topic %q, which carries %s: add it to the source's topics, or declare the topic that it really comes on", r.topic, r.purpose))
		}
	}
	return err
}

// AddCleanup has Run remove expired rows of another table, about once a minute.
// removeBatch gets a transaction of its own, and is called until it returns 0.
// Every instance does this, so it should skip locked rows. Call it before Run.
func (in *Inbox) AddCleanup(removeBatch func(context.Context, pgx.Tx) (removed int64, err error)) {
	in.setUp("a cleanup was added", func() error {
		if removeBatch == nil {
			return errors.New("a cleanup is nil: pass a function to AddCleanup")
		}
		in.cleanups = append(in.cleanups, removeBatch)
		return nil
	})
}

func (in *Inbox) runAddedCleanups(ctx context.Context) (errs error) {
	in.mu.Lock()
	cleanups := in.cleanups
	in.mu.Unlock()
	for _, removeBatch := range cleanups {
		_, err := removeAll(ctx, func(ctx context.Context) (n int64, err error) {
			err = session.Transact(ctx, in.pool, func(tx pgx.Tx) (err error) {
				n, err = removeBatch(ctx, tx)
				return err
			})
			return n, err
		})
		errs = errors.Join(errs, err)
	}
	return errs
}
