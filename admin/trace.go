package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// Step is one thing that happened to an event, or the state that it is in.
type Step struct {
	// At is by the clock of Database. A state that lasts has the present time.
	At time.Time `json:"at"`
	// What is, in an outbox: "scheduled", "enqueued", "pending", "published",
	// "replayed", "parked", "held" or "discarded". With a Consumer it is
	// "applied", "retrying", "parked", "held", "discarded", "intercepted",
	// "mismatch" for another payload under an identity that was claimed already, or
	// "not applied" for a published event of which the consumer has no claim.
	What       string `json:"what"`
	Database   string `json:"database"`
	Consumer   string `json:"consumer,omitempty"`
	ID         string `json:"id,omitempty"`
	Source     string `json:"source"`
	Type       string `json:"type"`
	Occurrence string `json:"occurrence,omitempty"`
	Topic      string `json:"topic,omitempty"`
	Key        string `json:"key,omitempty"`
	// Detail says why, by whom or until when.
	Detail string `json:"detail,omitempty"`
}

// Trace returns the timeline of one biz ID, from the outbox and the inboxes of
// every database, as far as retention has kept it. An event without a biz ID of
// its own is found by its ULID. It reads up to 1,000 rows of each table. Where a
// consumer's database cannot be read, the rest comes with an error that matches
// [ErrPartial].
func (a *Admin) Trace(ctx context.Context, bizID string) ([]Step, error) {
	if bizID == "" {
		return nil, invalid("the biz ID is empty: give the one that the producer set, or the event's ULID")
	}
	type found struct {
		steps     []Step
		consumers []consumer
	}
	databases, unread := gather(ctx, a, func(ctx context.Context, s store, consumers []consumer) (found, error) {
		steps, err := s.trace(ctx, bizID)
		return found{steps, consumers}, err
	})
	if failed(unread) {
		return nil, unread
	}
	now, err := a.own.Now(ctx)
	if err != nil {
		return nil, err
	}
	steps := []Step{}
	var consumers []consumer
	for _, s := range databases {
		steps, consumers = append(steps, s.steps...), append(consumers, s.consumers...)
	}
	for _, c := range consumers {
		steps = append(steps, notApplied(c, steps, now.UTC())...)
	}
	publishedBeforeClaimed(steps)
	// Where times are equal, an outbox's step comes before an inbox's.
	slices.SortStableFunc(steps, func(a, b Step) int { return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.Consumer, b.Consumer)) })
	return steps, unread
}

// trace returns the steps in one database's outbox, then those in its inboxes.
func (s store) trace(ctx context.Context, bizID string) (steps []Step, err error) {
	var published []operatordb.Step
	if isText(bizID) { // The outbox holds only text.
		if published, err = s.outbox().Trace(ctx, bizID); err != nil {
			return nil, err
		}
	}
	received, err := s.inboxes().Trace(ctx, identity.Typed(bizID))
	return convert(append(published, received...), func(p operatordb.Step) Step { return Step(p) }), err
}

// notApplied returns a step for each published event that c should have claimed.
func notApplied(c consumer, steps []Step, now time.Time) (missing []Step) {
	type operation struct{ source, typ, occurrence string }
	seen := map[operation]bool{}
	for _, s := range steps {
		if s.Consumer == c.Name && s.Database == c.Database {
			seen[operation{s.Source, s.Type, s.Occurrence}] = true
		}
	}
	for _, s := range steps {
		op := operation{identity.Stored(s.Source), identity.Stored(s.Type), identity.Stored(s.Occurrence)}
		if s.What == "published" && c.takes(s.Topic, s.Type) && !seen[op] {
			seen[op] = true
			s.At, s.What, s.Database, s.Consumer = now, "not applied", c.Database, c.Name
			missing = append(missing, s)
		}
	}
	return missing
}

// publishedBeforeClaimed mends the order of a quick event's steps. The relay
// records a publication a moment after the fact, by when a consumer may have
// applied the event, which is proof that it was out.
func publishedBeforeClaimed(steps []Step) {
	enqueued, claimed := map[string]time.Time{}, map[string]time.Time{}
	for _, s := range steps {
		if first, ok := claimed[s.ID]; s.Consumer != "" && (!ok || s.At.Before(first)) {
			claimed[s.ID] = s.At
		} else if s.What == "enqueued" {
			enqueued[s.ID] = s.At
		}
	}
	for i, s := range steps {
		if first := claimed[s.ID]; s.What == "published" && first.Before(s.At) && first.After(enqueued[s.ID]) {
			steps[i].At = first
		}
	}
}
