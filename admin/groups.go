package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pgonce/pgonce/admin/internal/cause"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// maxGroups bounds the groups of the outbox, and of each inbox.
const maxGroups = 1000

// ParkedGroup is the messages of one type that have failed for one cause, in the
// outbox or in one inbox.
type ParkedGroup struct {
	// ID is what Selector.Group takes. It depends only on Type and Error. Past
	// 1,000 groups, the remaining messages are summed up in one that has no ID.
	ID       string `json:"id"`
	Consumer string `json:"consumer,omitempty"`
	Type     string `json:"type"`
	// Error is what their errors have in common, with <*> for an ID, a number, an
	// address, a time or a quoted value.
	Error string `json:"error"`
	// Count is how many are parked. Retrying ones have failed too, but are still tried.
	Count    int64 `json:"count"`
	Retrying int64 `json:"retrying"`
	// More says that the counts may be too low, because of ParkedGroupOptions.MaxMessages.
	More bool `json:"more,omitempty"`
	// First and Last are when the earliest and the latest of them were parked or set aside.
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
	// Example is the whole error of one of them, and BizID names that one.
	Example string `json:"example"`
	BizID   string `json:"biz_id"`
}

// ParkedGroupOptions says how far [Admin.ParkedGroups] looks.
type ParkedGroupOptions struct {
	// Everywhere takes every consumer as well as the outbox, where the Selector names no consumer.
	Everywhere bool
	// MaxMessages, if set, makes the cost independent of the incident's size. Of the outbox
	// and of each inbox, only about so many parked messages are read, and as many
	// retrying ones, the newest first.
	MaxMessages int
}

// ParkedGroups counts the chosen messages that have failed, by type and cause, the
// largest group first. Where it looks everywhere and a database cannot be read,
// the rest comes with an error that matches [ErrPartial].
func (a *Admin) ParkedGroups(ctx context.Context, sel Selector, g ParkedGroupOptions) (groups []ParkedGroup, err error) {
	if g.Everywhere && sel.Consumer == "" {
		groups, err = a.groupsEverywhere(ctx, sel, g.MaxMessages)
	} else if s, locateErr := a.locate(ctx, sel); locateErr != nil {
		err = locateErr
	} else {
		groups, err = s.groups(ctx, g.MaxMessages)
	}
	if failed(err) {
		return nil, err
	}
	slices.SortStableFunc(groups, func(a, b ParkedGroup) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(b.Retrying, a.Retrying), cmp.Compare(a.ID, b.ID))
	})
	return append([]ParkedGroup{}, groups...), err
}

func (a *Admin) groupsEverywhere(ctx context.Context, sel Selector, most int) ([]ParkedGroup, error) {
	inOutbox, err := sel.storedForAside()
	if err != nil {
		return nil, err
	}
	sel.Consumer = "any" // An inbox stores long names in another form.
	inInbox, _ := sel.storedForAside()
	databases, err := sortOut(askAll(ctx, a, func(ctx context.Context, db store, consumers []consumer) (all []ParkedGroup, err error) {
		sides := convert(consumers, func(c consumer) aside { return db.aside(c.Name, inInbox) })
		if db == a.own {
			sides = append(sides, db.aside("", inOutbox))
		}
		for _, side := range sides {
			groups, err := side.groups(ctx, most)
			if err != nil {
				return nil, err
			}
			all = append(all, groups...)
		}
		return all, nil
	}))
	return slices.Concat(databases...), err
}

func (s aside) groups(ctx context.Context, most int) ([]ParkedGroup, error) {
	t := tally{at: map[[2]string]int{}}
	cutShort := false
	for _, parked := range []bool{true, false} {
		read := 0
		span := operatordb.Span{Parked: parked, Failed: !parked, Backwards: true, Limit: batchSize}
		err := s.walk(ctx, span, func(entries []operatordb.Entry) (bool, error) {
			for _, e := range entries {
				if read++; most > 0 && read > most {
					cutShort = true
					return false, nil
				}
				t.add(e, parked)
			}
			return true, nil
		})
		if err != nil {
			return nil, err
		}
	}
	for i := range t.groups {
		t.groups[i].Consumer, t.groups[i].More = s.chosen.Consumer, cutShort
	}
	return t.groups, nil
}

// tally sorts messages into groups.
type tally struct {
	groups []ParkedGroup
	at     map[[2]string]int // the index in groups, by type and cause
}

func (t *tally) add(e operatordb.Entry, parked bool) {
	key := [2]string{e.Type, cause.Of(e.Reason)}
	i, known := t.at[key]
	if !known {
		i = min(len(t.groups), maxGroups)
		fresh := ParkedGroup{Error: "other errors, too many to tell apart", First: e.Since, Example: e.Reason, BizID: e.BizID}
		if i < maxGroups {
			fresh.ID, fresh.Type, fresh.Error = cause.ID(key[0], key[1]), key[0], key[1]
			t.at[key] = i
		}
		if i == len(t.groups) {
			t.groups = append(t.groups, fresh)
		}
	}
	g := &t.groups[i]
	if parked {
		g.Count++
	} else {
		g.Retrying++
	}
	if e.Since.Before(g.First) {
		g.First = e.Since
	}
	if e.Since.After(g.Last) {
		g.Last = e.Since
	}
}
