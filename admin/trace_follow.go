package admin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// chain is the events that share a correlation with those that a trace names.
type chain struct {
	// named has the events that the trace names, and others the newest of the rest, by ID.
	named, others map[string]outboxstore.Link
	// more says that older ones were dropped, and unsearched that some may be where the search did not go.
	more, unsearched bool
}

func (c *chain) add(found []outboxstore.Link) {
	for _, l := range found {
		if _, ok := c.named[l.ID]; !ok {
			c.others[l.ID] = l
		}
	}
	if len(c.others) > maxTraced {
		byAge := slices.SortedFunc(maps.Values(c.others), func(a, b outboxstore.Link) int { return cmp.Compare(a.Age, b.Age) })
		for _, l := range byAge[maxTraced:] {
			delete(c.others, l.ID)
		}
		c.more = true
	}
}

func (c *chain) link(id string) outboxstore.Link { return cmp.Or(c.named[id], c.others[id]) }

// follow finds, in every outbox, the events whose correlation is one of names, or
// that of an event whose biz ID or ID is. steps has those events' steps.
func follow(ctx context.Context, stores []store, names []string, steps []Step, thorough bool, o TraceOptions) (*chain, error) {
	c := &chain{named: map[string]outboxstore.Link{}, others: map[string]outboxstore.Link{}}
	// Another producer's event is in no outbox, and its follow-ups know it by its ID.
	ids, bizIDs := map[string]bool{}, map[string]bool{}
	var began time.Time
	for _, s := range steps {
		if slices.Contains(names, s.BizID) || slices.Contains(names, s.ID) {
			ids[cmp.Or(s.ID, s.BizID)], bizIDs[s.BizID] = true, true
			if began.IsZero() || s.At.Before(began) {
				began = s.At
			}
		}
	}
	correlations := slices.AppendSeq(slices.Clone(names), maps.Keys(ids))
	for _, s := range stores {
		err := s.outbox().LinksOf(ctx, operatordb.Traced{BizIDs: slices.Collect(maps.Keys(bizIDs)), Tenant: o.Tenant}, func(found []outboxstore.Link) {
			for _, l := range found {
				if ids[l.ID] {
					c.named[l.ID], correlations = l, append(correlations, spellings(l.Correlation)...)
				}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	slices.Sort(correlations)
	correlations = slices.Compact(correlations)

	for _, s := range stores {
		var err error
		if thorough {
			err = s.outbox().Follow(ctx, correlations, o.Tenant, o.Archives, c.add)
		} else {
			err = s.outbox().FollowNewest(ctx, correlations, o.Tenant, c.add)
		}
		if err != nil {
			return nil, err
		}
	}
	for i := 0; i < len(stores) && !thorough && !c.unsearched; i++ {
		var err error
		if c.unsearched, err = stores[i].outbox().MayHaveMore(ctx, c.start(began)); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// start is when the chain began, given when the named events did. It is zero if
// the chain's first event was not found.
func (c *chain) start(named time.Time) time.Time {
	var namedAge, rootAge float64
	for _, l := range c.named {
		root := c.link(l.Correlation)
		if root.ID == "" {
			return time.Time{}
		}
		namedAge, rootAge = max(namedAge, l.Age), max(rootAge, root.Age)
	}
	return named.Add(-time.Duration((rootAge - namedAge) * float64(time.Second)))
}

// narrow labels each step with its correlation and cause, and drops the steps of
// other operations that only share a biz ID with an event of the chain. own has
// the biz IDs that the trace is about in any case.
func (c *chain) narrow(steps []Step, names, own []string) []Step {
	inChain := map[identity.Parts]bool{}
	// An event's ID names one tenant's operation, though others may have its biz ID.
	tenants := map[string]bool{}
	for i, s := range steps {
		if l := c.link(s.ID); l.ID != "" {
			steps[i].Correlation, steps[i].Cause, inChain[s.operation()] = l.Correlation, l.Cause, true
		}
		if tenant, _ := identity.Unfold(s.Source); slices.Contains(names, s.ID) && !slices.Contains(names, s.BizID) {
			tenants[tenant] = true
		}
	}
	return slices.DeleteFunc(steps, func(s Step) bool {
		tenant, _ := identity.Unfold(s.Source)
		isOwn := slices.Contains(own, s.BizID) && (len(tenants) == 0 || tenants[tenant])
		return !isOwn && !inChain[s.operation()] && s.What != "erasure"
	})
}

// operation is the step's identity as an inbox stores it. Its source must still have the tenant folded in.
func (s Step) operation() identity.Parts {
	parts := identity.Parts{Source: s.Source, Type: s.Type, BizID: s.BizID, Occurrence: s.Occurrence}
	if s.Consumer == "" {
		return parts.Stored()
	}
	return parts
}
