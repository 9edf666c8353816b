package pgoncetest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/inbox"
)

// Start runs an inbox on some topics until the test ends. It works only during
// Settle and Advance, and begins with the outbox's first event. The inbox must use
// the harness's schema, and have all its handlers.
func (h *Harness) Start(in *inbox.Inbox, topics ...string) {
	h.t.Helper()
	c := h.start(in, topics, true)
	h.t.Cleanup(c.stop)
	h.consumers = append(h.consumers, c)
}

// Settle gives the outbox's events to the inboxes that were given to Start, and
// then those that their handlers enqueue, until nothing is left to do. The clock
// stands still, so even a handler's first retry waits for [Harness.Advance].
//
// The error names each message that is parked, held or waiting for a retry, a
// recurring event that is invalid, or a chain of events that does not end. To wait
// under a rate limit is no error: [Harness.Advance] lets the next turns come.
func (h *Harness) Settle() error {
	h.t.Helper()
	return h.Advance(0)
}

// settle does all that is due by until. Its only error is an endless chain.
func (h *Harness) settle(until time.Time) error {
	h.t.Helper()
	chains := chains{byID: map[string]*link{}}
	for began := time.Now(); ; {
		events, worked := h.round(until)
		if !worked {
			return nil
		}
		chains.add(events)
		// A chain that branches runs out of time long before it gets too long.
		if chains.longest.length() >= h.longestChain || time.Since(began) > callTimeout {
			return fmt.Errorf("the inboxes do not settle: %d events have caused each other with no delay, lately those of the types %q: end that chain, or give it a delay",
				chains.longest.length(), chains.longest.recentTypes())
		}
	}
}

// round releases what is due, and gives each inbox one step. It returns the events that are new in the log.
func (h *Harness) round(until time.Time) (events []event, worked bool) {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	h.must(h.releaseDue(ctx, until))
	events, err := h.events(ctx, h.readUpTo, false)
	h.must(err)
	if len(events) > 0 {
		h.readUpTo = events[len(events)-1].position
	}
	for _, c := range h.consumers {
		did, err := c.step(ctx, events, h.clock.now, until)
		h.must(err)
		worked = worked || did
	}
	return events, worked
}

// step has the inbox run what is due in inbox_aside, and the events that are new to it.
func (c *consumer) step(ctx context.Context, events []event, now, until time.Time) (worked bool, err error) {
	var fresh []inbox.Message
	for _, e := range events {
		if slices.Contains(c.topics, e.Topic) && !c.given[e.position] {
			c.given[e.position], fresh = true, append(fresh, e.Message)
		}
	}
	if c.waits, err = c.store.KeepWaits(ctx, time.Time{}, now, until); err != nil {
		return false, err
	}
	if worked, err = c.work(ctx, fresh); err != nil || !worked {
		return false, err
	}
	// The waits that it has begun go on the clock before another instance can poll.
	c.waits, err = c.store.KeepWaits(ctx, c.waits.ReadAt, now, now)
	return true, err
}

// distinctConsumers has one instance of each consumer.
func (h *Harness) distinctConsumers() (distinct []*consumer) {
	for _, c := range h.consumers {
		if !slices.ContainsFunc(distinct, func(other *consumer) bool { return other.name == c.name }) {
			distinct = append(distinct, c)
		}
	}
	return distinct
}

// unfinished says what the inboxes have been given and have not applied.
func (h *Harness) unfinished() error {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	var all []error
	for _, c := range h.distinctConsumers() {
		failures, err := h.failures(ctx, c.name, c.topics, nil)
		h.must(err)
		if n := c.controls.Queued(); n > 0 {
			failures = append(failures, fmt.Errorf("%d keys have messages that it does not take: it is paused, or has reached a cap", n))
		}
		for _, failure := range failures {
			all = append(all, fmt.Errorf("inbox %s: %w", c.name, failure))
		}
	}
	for _, invalid := range h.clock.upcoming.Invalid {
		all = append(all, errors.New(invalid))
	}
	return errors.Join(all...)
}
