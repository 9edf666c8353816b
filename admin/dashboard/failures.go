package dashboard

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/admin"
)

const (
	// groupedOnRequest bounds the messages that a page sorts into groups, for each consumer.
	groupedOnRequest = 100_000
	// otherOutboxTimeout keeps a database that is silent from holding up the answers of the others.
	otherOutboxTimeout = 5 * time.Second
)

// failures are groups of failed messages, the largest first.
type failures struct {
	Groups []group
	// Err says what is left out.
	Err error
	// filter is the rest of the choice, as pairs for href. A group's links keep it.
	filter []string
}

type group struct {
	admin.ParkedGroup
	// Outbox is empty for a consumer's group.
	Outbox string
}

// Link leads to path with a group's messages chosen.
func (f failures) Link(path string, g group, pairs ...string) string {
	return href(path, slices.Concat(f.filter, []string{"outbox", g.Outbox, "consumer", g.Consumer, "group", g.ID}, pairs)...)
}

func groupsOf(ctx context.Context, o outbox, sel admin.Selector, options admin.ParkedGroupOptions) (f failures) {
	found, err := o.Admin.ParkedGroups(ctx, sel, options)
	for _, g := range found {
		shown := group{ParkedGroup: g}
		if g.Consumer == "" {
			shown.Outbox = o.Name
		}
		f.Groups = append(f.Groups, shown)
	}
	f.Err = err
	return f
}

// failuresEverywhere looks in every inbox and every outbox.
func failuresEverywhere(ctx context.Context, outboxes []outbox, sel admin.Selector, most int) (all failures) {
	parts := make([]failures, len(outboxes))
	var asking sync.WaitGroup
	for i := 1; i < len(outboxes); i++ {
		asking.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, otherOutboxTimeout)
			defer cancel()
			parts[i] = groupsOf(ctx, outboxes[i], sel, admin.ParkedGroupOptions{MaxMessages: most})
		})
	}
	parts[0] = groupsOf(ctx, outboxes[0], sel, admin.ParkedGroupOptions{Everywhere: true, MaxMessages: most})
	asking.Wait()
	for _, part := range parts {
		all.Groups = append(all.Groups, part.Groups...)
		if parts[0].Err == nil { // Otherwise that has the same errors.
			all.Err = errors.Join(all.Err, part.Err)
		}
	}
	all.Err = cmp.Or(parts[0].Err, all.Err)
	slices.SortStableFunc(all.Groups, func(a, b group) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(b.Retrying, a.Retrying))
	})
	return all
}

func (d *dashboard) failures(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return answer{page: "failures"}, err
	}
	var f failures
	if c.Consumer != "" || r.Form.Get("outbox") != "" {
		f = groupsOf(ctx, c.outbox, c.Selector, admin.ParkedGroupOptions{MaxMessages: groupedOnRequest})
	} else {
		f = failuresEverywhere(ctx, d.outboxes, c.Selector, groupedOnRequest)
	}
	if failed(f.Err) && len(f.Groups) == 0 {
		return answer{page: "failures"}, f.Err
	}
	f.filter = pairsOf(r.Form)
	return answer{page: "failures", data: f}, f.Err
}
