package admin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// maxTraced is how many operations of a key a trace shows.
const maxTraced = 200

// spellings returns the forms in which the tables may hold what an operator typed.
func spellings(name string) []string {
	all := []string{identity.Typed(name)}
	if isText(name) {
		all = append(all, name, identity.Stored(name))
	}
	if _, err := ulid.ParseStrict(name); err == nil {
		all = append(all, strings.ToUpper(name))
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// newest keeps the biz IDs that were seen last.
type newest struct {
	ages map[string]float64
	// more says that older ones were dropped.
	more bool
}

func (n *newest) add(found []operatordb.Sighting) {
	for _, f := range found {
		if age, seen := n.ages[f.BizID]; !seen || f.Age < age {
			n.ages[f.BizID] = f.Age
		}
	}
	if len(n.ages) > maxTraced {
		byAge := slices.SortedFunc(maps.Keys(n.ages), func(a, b string) int { return cmp.Compare(n.ages[a], n.ages[b]) })
		for _, bizID := range byAge[maxTraced:] {
			delete(n.ages, bizID)
		}
		n.more = true
	}
}

// search finds the operations whose key or event's ID is among names. No index
// helps with that, so unless it is to be thorough it reads only the newest events.
func search(ctx context.Context, stores []store, names []string, thorough bool, o TraceOptions) (*newest, error) {
	found := &newest{ages: map[string]float64{}}
	for _, s := range stores {
		if !thorough {
			recent, err := s.outbox().SearchNewest(ctx, names)
			if err != nil {
				return nil, err
			}
			found.add(recent)
			continue
		}
		if err := s.outbox().Search(ctx, names, o.Archives, found.add); err != nil {
			return nil, err
		}
		if err := s.inboxes().Search(ctx, names, found.add); err != nil {
			return nil, err
		}
		if err := s.SearchHistory(ctx, names, found.add); err != nil {
			return nil, err
		}
	}
	if !thorough || len(found.ages) > 0 {
		return found, nil
	}
	// The claims come last: they are the most, and only an ID can be found there.
	for _, s := range stores {
		if err := s.inboxes().SearchClaims(ctx, names, o.Archives, found.add); err != nil {
			return nil, err
		}
	}
	return found, nil
}
