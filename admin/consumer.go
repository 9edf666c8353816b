package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// A database that has gone silent delays the others' answers this long: where a
// consumer was found in another, for its first reply, and for all of them.
const (
	namesakeTimeout = 2 * time.Second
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

// answer is what one database gave, or why it gave nothing.
type answer[T any] struct {
	value T
	err   error
}

// ask reads one database, with its consumers. Only its first reply has a time limit.
func ask[T any](ctx context.Context, db store, read func(context.Context, store, []consumer) (T, error)) (a answer[T]) {
	contact, cancel := context.WithTimeout(ctx, contactTimeout)
	defer cancel()
	consumers, err := db.consumers(contact)
	if err == nil {
		a.value, err = read(ctx, db, consumers)
	}
	if a.err = err; errors.Is(err, context.DeadlineExceeded) {
		a.err = fmt.Errorf("database %s does not answer: %w", db.Database, context.DeadlineExceeded)
	}
	return a
}

// askAll reads all databases at once, and returns an answer for each of a.stores.
func askAll[T any](ctx context.Context, a *Admin, read func(context.Context, store, []consumer) (T, error)) []answer[T] {
	answers := make([]answer[T], len(a.stores))
	var asking sync.WaitGroup
	for i, db := range a.stores {
		asking.Go(func() { answers[i] = ask(ctx, db, read) })
	}
	asking.Wait()
	return answers
}

// sortOut returns the values of the databases that answered, with an ErrPartial if some did not.
func sortOut[T any](answers []answer[T]) (values []T, err error) {
	var failures []error
	for _, a := range answers {
		if a.err == nil {
			values = append(values, a.value)
		} else {
			failures = append(failures, a.err)
		}
	}
	if err = errors.Join(failures...); err != nil && len(values) > 0 {
		err = partialError{err}
	}
	return values, err
}

// gather reads all databases at once, each with its consumers, and returns their
// results in order. If only consumers' databases fail, it returns the others'
// results with an ErrPartial.
func gather[T any](ctx context.Context, a *Admin, read func(context.Context, store, []consumer) (T, error)) ([]T, error) {
	answers := askAll(ctx, a, func(ctx context.Context, db store, consumers []consumer) (T, error) {
		if db != a.own {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, consumerTimeout)
			defer cancel()
		}
		return read(ctx, db, consumers)
	})
	if err := answers[0].err; err != nil {
		return nil, err
	}
	return sortOut(answers)
}

func justConsumers(_ context.Context, _ store, consumers []consumer) ([]consumer, error) {
	return consumers, nil
}

// consumers fails as gather does.
func (a *Admin) consumers(ctx context.Context) ([]consumer, error) {
	found, err := gather(ctx, a, justConsumers)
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

// consumer finds the one database in which the named consumer has run. A database
// that cannot be read must not keep an operator from the consumers of the others. So
// once the consumer is found, the rest get only a moment to report one of the same name.
func (a *Admin) consumer(ctx context.Context, name string) (consumer, error) {
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	type reply struct {
		db store
		answer[[]consumer]
	}
	replies := make(chan reply, len(a.stores))
	for _, db := range a.stores {
		asking.Go(func() { replies <- reply{db, ask(ctx, db, justConsumers)} })
	}
	var (
		matches  []consumer
		names    []string
		failures []error
		enough   <-chan time.Time
	)
	for pending := slices.Clone(a.stores); len(pending) > 0; {
		if len(matches) > 0 && a.silent.lately(pending) {
			break
		}
		select {
		case <-enough:
			a.silent.note(pending)
			pending = nil
		case r := <-replies:
			i := slices.Index(pending, r.db)
			pending, failures = slices.Delete(pending, i, i+1), append(failures, r.err)
			for _, c := range r.value {
				if names = append(names, c.Name); c.Name == identity.Typed(strings.TrimSpace(name)) {
					matches, enough = append(matches, c), time.After(namesakeTimeout)
				}
			}
		}
	}
	switch err := errors.Join(failures...); {
	case len(matches) > 1:
		return consumer{}, invalid("consumer %.80q runs in both %s and %s: give only one of them", name, matches[0].store, matches[1].store)
	case len(matches) == 1:
		return matches[0], nil
	case err != nil && len(a.stores) == 1:
		return consumer{}, err
	case err != nil:
		return consumer{}, fmt.Errorf("consumer %.80q is in none of the databases that can be read: %w", name, err)
	}
	slices.Sort(names)
	return consumer{}, invalid("consumer %.80q has never run in the databases given, which know %q: check the name, or add its database", name, names)
}

// silences remembers which databases have kept a caller waiting in vain, so that each
// page of a long list does not wait for them again.
type silences struct{ at sync.Map } // from store to time.Time

func (s *silences) note(stores []store) {
	for _, db := range stores {
		s.at.Store(db, time.Now())
	}
}

// lately reports whether all the stores were silent a short while ago.
func (s *silences) lately(stores []store) bool {
	return !slices.ContainsFunc(stores, func(db store) bool {
		at, ok := s.at.Load(db)
		return !ok || time.Since(at.(time.Time)) > consumerTimeout
	})
}
