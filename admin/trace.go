package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// Step is one thing that happened to an event, or the state that it is in.
type Step struct {
	// At is by the clock of Database. A state that lasts has the present time.
	At time.Time `json:"at"`
	// What is, in an outbox: "scheduled", "enqueued", "pending", "published",
	// "replayed", "parked", "held", "retried", "discarded", "erased" or "archived";
	// "left alone" by a relay that excludes its topic, or "unread" by a [Reader].
	// With a Consumer it is "applied", "failed", "retrying", "parked", "held",
	// "retried", "reprocessed", "reprocess discarded", "discarded", "intercepted", "archived",
	// "mismatch" for another payload under an identity that was claimed already, or
	// "not applied" for a published event of which the consumer has no claim.
	// Two belong to no event: "erasure" is an operator's request to erase, and
	// "omitted" says that there may be more than is shown, and how to see it.
	What       string `json:"what"`
	Database   string `json:"database"`
	Consumer   string `json:"consumer,omitempty"`
	ID         string `json:"id,omitempty"`
	Source     string `json:"source"`
	Type       string `json:"type"`
	BizID      string `json:"biz_id,omitempty"`
	Occurrence string `json:"occurrence,omitempty"`
	Tenant     string `json:"tenant,omitempty"`
	Topic      string `json:"topic,omitempty"`
	Key        string `json:"key,omitempty"`
	// Correlation and Cause are as a handler gets them. They are set for the events
	// that the trace has followed, as long as an outbox has those.
	Correlation string `json:"correlation,omitempty"`
	Cause       string `json:"cause,omitempty"`
	// Detail says why, by whom or until when.
	Detail string `json:"detail,omitempty"`
}

// TraceOptions narrows a trace, or makes it look further at the cost of reading whole tables.
type TraceOptions struct {
	// Tenant shows only this tenant's events. A tenant's key is found only with it.
	Tenant string
	// Search looks through all events for a key and for follow-ups, even if the name is also a biz ID.
	Search bool
	// Archives also reads outbox_archive and inbox_archive.
	Archives bool
}

// Trace returns the timeline of a biz ID, a key, an event's ID or a correlation,
// from the outbox and the inboxes of every database, as far as retention has kept
// it. For all but a key it includes the events that share the correlation, in any
// of those outboxes. A ULID may be in lower case.
// Where a consumer's database cannot be read, the rest comes with an error that
// matches [ErrPartial].
//
// A biz ID is found by an index, and then only the newest 10,000 events are searched
// for a key of that name and for its correlation. Any other name takes a search of
// whole tables. The timeline has the newest 200 operations of a key or a
// correlation, and up to 2,000 events.
func (a *Admin) Trace(ctx context.Context, name string) ([]Step, error) {
	return a.TraceWith(ctx, name, TraceOptions{})
}

// TraceWith is Trace with options.
func (a *Admin) TraceWith(ctx context.Context, name string, o TraceOptions) ([]Step, error) {
	if name == "" {
		return nil, invalid("there is nothing to trace: give a biz ID, a key, an event's ID or a correlation")
	}
	if err := checkTenant(o.Tenant); err != nil {
		return nil, err
	}
	type found struct {
		store     store
		steps     []Step
		consumers []consumer
	}
	names := spellings(name)
	if o.Tenant != "" {
		names = append(names, spellings(folded(o.Tenant, name))...)
	}
	traced := operatordb.Traced{BizIDs: slices.Clone(names), Tenant: o.Tenant}
	databases, unread := gather(ctx, a, func(ctx context.Context, s store, consumers []consumer) (found, error) {
		steps, err := s.trace(ctx, traced, false)
		return found{s, steps, consumers}, err
	})
	if failed(unread) {
		return nil, unread
	}
	var stores []store
	var consumers []consumer
	steps := []Step{}
	for _, d := range databases {
		stores, steps, consumers = append(stores, d.store), append(steps, d.steps...), append(consumers, d.consumers...)
	}

	isBizID := slices.ContainsFunc(steps, func(s Step) bool { return s.BizID != "" })
	thorough := o.Search || o.Archives || !isBizID
	related, err := search(ctx, stores, names, thorough, o)
	if err != nil {
		return nil, err
	}
	// widen reads the steps anew, if there are more biz IDs than before.
	widen := func(bizIDs []string, always bool) error {
		known := len(traced.BizIDs)
		for _, bizID := range bizIDs {
			if !slices.Contains(traced.BizIDs, bizID) {
				traced.BizIDs = append(traced.BizIDs, spellings(bizID)...)
			}
		}
		if len(traced.BizIDs) == known && !always {
			return nil
		}
		steps = steps[:0]
		for _, s := range stores {
			more, err := s.trace(ctx, traced, o.Archives)
			if err != nil {
				return err
			}
			steps = append(steps, more...)
		}
		return nil
	}
	if err := widen(slices.Collect(maps.Keys(related.ages)), o.Archives); err != nil {
		return nil, err
	}
	own := slices.Clone(traced.BizIDs)
	chain, err := follow(ctx, stores, names, steps, thorough, o)
	if err == nil {
		err = widen(convert(slices.Collect(maps.Values(chain.others)), func(l outboxstore.Link) string { return l.BizID }), false)
	}
	if err != nil {
		return nil, err
	}
	steps = chain.narrow(steps, names, own)

	now, err := a.own.Now(ctx)
	if err != nil {
		return nil, err
	}
	for _, s := range stores {
		mismatches, err := s.unnotedMismatches(ctx, traced, consumers, steps)
		if err != nil {
			return nil, err
		}
		steps = append(steps, mismatches...)
	}
	for _, c := range consumers {
		steps = append(steps, notApplied(c, steps, now.UTC())...)
	}
	publishedBeforeClaimed(steps)
	// Where times are equal, an outbox's step comes before an inbox's.
	slices.SortStableFunc(steps, func(a, b Step) int { return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.Consumer, b.Consumer)) })
	for i, s := range steps {
		steps[i].Tenant, steps[i].Source, steps[i].Key = unfolded(s.Source, s.Key)
	}
	omit := func(applies bool, detail string) {
		if applies && len(steps) > 0 {
			steps = slices.Insert(steps, 0, Step{At: steps[0].At, What: "omitted", Database: a.own.Database, Detail: detail})
		}
	}
	omit(related.more, fmt.Sprintf("only the key's newest %d operations are shown: trace an older one by its biz ID", maxTraced))
	omit(chain.more, fmt.Sprintf("only the correlation's newest %d events are shown: trace an older one by its biz ID", maxTraced))
	omit(chain.unsearched, "only the newest events were searched for the rest of the correlation: search all, or trace the event's ID")
	return steps, unread
}

// trace returns the steps in one database: the past first, then its outbox, then its inboxes.
func (s store) trace(ctx context.Context, traced operatordb.Traced, archives bool) (steps []Step, err error) {
	readers := []func(context.Context, operatordb.Traced) ([]operatordb.Step, error){s.History, s.outbox().Trace, s.inboxes().Trace}
	if archives {
		readers = append(readers, s.outbox().TraceArchive, s.inboxes().TraceArchive)
	}
	for _, read := range readers {
		found, err := read(ctx, traced)
		if err != nil {
			return nil, err
		}
		steps = append(steps, convert(found, func(p operatordb.Step) Step { return Step(p) })...)
	}
	return steps, nil
}

// unnotedMismatches returns a step for each event of this outbox that a consumer
// has skipped, or will skip, without having noted it as a mismatch.
func (s store) unnotedMismatches(ctx context.Context, traced operatordb.Traced, consumers []consumer, steps []Step) (mismatches []Step, err error) {
	published := map[string]Step{} // by ID
	for _, step := range steps {
		if step.What == "published" && step.Database == s.Database {
			published[step.ID] = step
		}
	}
	if len(published) == 0 {
		return nil, nil
	}
	events, err := s.outbox().PublishedOf(ctx, traced)
	if err != nil {
		return nil, err
	}
	for _, c := range consumers {
		claimants := map[string]bool{}
		var lastClaim time.Time
		for _, step := range steps {
			if step.Consumer == c.Name && step.Database == c.Database {
				claimants[step.ID] = true
				if step.What == "applied" && step.At.After(lastClaim) {
					lastClaim = step.At
				}
			}
		}
		others := slices.DeleteFunc(slices.Clone(events), func(e outboxstore.Published) bool {
			return len(claimants) == 0 || claimants[e.ID] || published[e.ID].ID == "" || !c.takes(e.Topic, e.Type)
		})
		skipped, err := findSkipped(ctx, s.outbox(), c, others)
		if err != nil {
			return nil, err
		}
		for i, e := range others {
			if step := published[e.ID]; skipped[i] {
				step.What, step.Database, step.Consumer = "mismatch", c.Database, c.Name
				step.Detail = "another payload under an identity that was claimed already, so it is not applied"
				if step.At.Before(lastClaim) {
					step.At = lastClaim
				}
				mismatches = append(mismatches, step)
			}
		}
	}
	return mismatches, nil
}

// notApplied returns a step for each published event that c should have claimed.
func notApplied(c consumer, steps []Step, now time.Time) (missing []Step) {
	seen := map[identity.Parts]bool{}
	for _, s := range steps {
		if s.Consumer == c.Name && s.Database == c.Database {
			seen[s.operation()] = true
		}
	}
	for _, s := range steps {
		op := s.operation()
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
