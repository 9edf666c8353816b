package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// A consumer's database that has gone silent delays the others' answers this long:
// for its first reply, and for all of them.
const (
	contactTimeout  = 5 * time.Second
	consumerTimeout = 30 * time.Second
)

// consumer is an inbox, and what it took when it last started.
type consumer struct {
	store
	inboxstore.Registered
}

// takes reports whether the consumer keeps a claim for such an event. A type
// that it neither handles nor ignores counts, because it gets parked.
func (c consumer) takes(topic, typ string) bool {
	const anyType = "*"
	return slices.Contains(c.Topics, topic) && !slices.Contains(c.Ignored, typ) && (slices.Contains(c.Handled, typ) || !slices.Contains(c.Ignored, anyType))
}

func (s store) consumers(ctx context.Context) ([]consumer, error) {
	found, err := s.inboxes().Consumers(ctx)
	return convert(found, func(r inboxstore.Registered) consumer { return consumer{s, r} }), err
}

// gather reads all databases at once, each with its consumers, and returns their
// results in order. If only consumers' databases fail, it returns the others'
// results with an ErrPartial.
func gather[T any](ctx context.Context, a *Admin, read func(context.Context, store, []consumer) (T, error)) ([]T, error) {
	results, failures := make([]T, len(a.stores)), make([]error, len(a.stores))
	reading, ctx := errgroup.WithContext(ctx)
	reading.Go(func() error {
		consumers, err := a.own.consumers(ctx)
		if err == nil {
			results[0], err = read(ctx, a.own, consumers)
		}
		return err
	})
	for i := 1; i < len(a.stores); i++ {
		reading.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, consumerTimeout)
			defer cancel()
			contact, cancel := context.WithTimeout(ctx, contactTimeout)
			defer cancel()
			consumers, err := a.stores[i].consumers(contact)
			if err == nil {
				results[i], err = read(ctx, a.stores[i], consumers)
			}
			if errors.Is(err, context.DeadlineExceeded) {
				err = fmt.Errorf("database %s does not answer: %w", a.stores[i].Database, context.DeadlineExceeded)
			}
			failures[i] = err
			return nil
		})
	}
	if err := reading.Wait(); err != nil {
		return nil, err
	}
	var answered []T
	for i, err := range failures {
		if err == nil {
			answered = append(answered, results[i])
		}
	}
	if err := errors.Join(failures...); err != nil {
		return answered, partialError{err}
	}
	return answered, nil
}

// consumers fails as gather does.
func (a *Admin) consumers(ctx context.Context) ([]consumer, error) {
	found, err := gather(ctx, a, func(_ context.Context, _ store, consumers []consumer) ([]consumer, error) { return consumers, nil })
	return slices.Concat(found...), err
}

// reachAll fails unless every database answers.
func (a *Admin) reachAll(ctx context.Context) error {
	_, err := a.consumers(ctx)
	if unread, partial := errors.AsType[partialError](err); partial {
		return fmt.Errorf("nothing has changed, because a consumer's database cannot be read; to go on without it, leave it out: %w", unread.causes)
	}
	return err
}

// consumer finds the one database in which the named consumer has run. One that
// cannot be read may hold a consumer of the same name, so it is passed over only
// for a caller that only reads.
func (a *Admin) consumer(ctx context.Context, name string, readOnly bool) (consumer, error) {
	all, err := a.consumers(ctx)
	unread, partial := errors.AsType[partialError](err)
	if err != nil && !partial {
		return consumer{}, err
	}
	var matches []consumer
	var names []string
	for _, c := range all {
		names = append(names, c.Name)
		if c.Name == identity.Typed(strings.TrimSpace(name)) {
			matches = append(matches, c)
		}
	}
	switch {
	case len(matches) > 1:
		return consumer{}, invalid("consumer %.80q runs in both %s and %s: give only one of them", name, matches[0].store, matches[1].store)
	case len(matches) == 1 && (err == nil || readOnly):
		return matches[0], nil
	case err != nil:
		return consumer{}, fmt.Errorf("consumer %.80q may run in a database that cannot be read; if it does not, leave that one out: %w", name, unread.causes)
	}
	return consumer{}, invalid("consumer %.80q has never run in the databases given, which know %q: check the name, or add its database", name, names)
}
