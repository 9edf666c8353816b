package pgoncetest

import (
	"cmp"
	"slices"
)

// longestChain bounds the events that cause each other with no delay.
const longestChain = 1000

// chains follows which event has caused which, at one stop of the clock. That tells
// a chain that never ends from a long backlog.
type chains struct {
	byID    map[string]*link
	longest *link
}

// link is the last event of a chain. A nil link is an empty chain.
type link struct {
	typ    string
	cause  *link
	events int
}

// add takes one round's events. One that names no cause, as one from SQL, may have any.
func (c *chains) add(events []event) {
	before := c.longest
	for _, e := range events {
		cause := c.byID[e.Cause]
		if e.Cause == "" {
			cause = before
		}
		l := &link{e.Type, cause, cause.length() + 1}
		if c.byID[e.ID] = l; l.events > c.longest.length() {
			c.longest = l
		}
	}
}

func (l *link) length() int { return cmp.Or(l, &link{}).events }

// recentTypes leaves out the chain's first half, which may only have led to the loop.
func (l *link) recentTypes() (types []string) {
	for half := l.length() / 2; l.length() > half; l = l.cause {
		types = append(types, l.typ)
	}
	slices.Sort(types)
	return slices.Compact(types)
}
