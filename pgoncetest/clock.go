package pgoncetest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// sameMoment is how close two times must be for the clock to stop once for both.
// Events that were scheduled with one delay are microseconds apart.
const sameMoment = 10 * time.Millisecond

// mostStops bounds one Advance.
const mostStops = 20_000

// clock is the harness's time, and what waits for it in the outbox. It stands still
// between calls of Advance, so a test does the same on a slow machine.
type clock struct {
	now time.Time
	// dueAt has each scheduled event's time on this clock, by its ID.
	dueAt    map[string]time.Time
	upcoming outboxstore.Upcoming
	// seenAt has the time on this clock at which each position appeared in the log.
	seenAt map[int64]time.Time
}

// sinceSeen is how far the clock has moved since an event entered the log. The
// event's time goes back by as much, so that it is as old as it would be in production.
func (c *clock) sinceSeen(position int64) time.Duration {
	if _, seen := c.seenAt[position]; !seen {
		c.seenAt[position] = c.now
	}
	return c.now.Sub(c.seenAt[position])
}

func (h *Harness) startClock(ctx context.Context) (err error) {
	h.clock.upcoming, err = h.outbox.Upcoming(ctx, time.Time{}, time.Time{})
	h.clock.now, h.clock.seenAt = h.clock.upcoming.ReadAt.UTC(), map[int64]time.Time{}
	return err
}

// Now is the harness's clock, by which recurring events tick. It starts at the
// database's time, and only Advance moves it.
func (h *Harness) Now() time.Time { return h.clock.now }

// Advance moves the harness's clock, without sleeping. The clock stops at each
// scheduled event, saga's deadline, retry, tick and turn under a rate limit on the
// way, in the order of their times, and
// the inboxes that were given to [Harness.Start] settle there. So what one
// handler cancels never arrives, and what it schedules does, if there is time left.
//
// time.Now and PostgreSQL's now() do not move. An event with a DeliverAt waits for as
// long as that time was ahead of them when it was enqueued.
//
// The error is that of [Harness.Settle] at the end, so a failure that a retry has
// overcome on the way is none.
func (h *Harness) Advance(d time.Duration) error {
	h.t.Helper()
	if d < 0 {
		h.must(errors.New("Advance is given a negative duration: the clock only moves forward"))
	}
	end := h.clock.now.Add(d.Round(time.Microsecond))
	h.readUpTo = 0 // The test may have committed an event late, or started another inbox.
	for stops, until := 0, h.clock.now; ; stops++ {
		if err := h.settle(until); err != nil {
			return err
		}
		if !h.clock.now.Before(end) {
			return h.unfinished()
		}
		next, what := h.nextStop(end)
		if stops == h.mostStops {
			return fmt.Errorf("the clock has stopped %d times and has %s to go, and next comes %s: end that chain, or advance by less",
				stops, end.Sub(h.clock.now).Round(time.Millisecond), what)
		}
		h.moveTo(next)
		if until = next.Add(sameMoment); until.After(end) {
			until = end
		}
	}
}

// nextStop returns the first time at which something falls due, or else end.
func (h *Harness) nextStop(end time.Time) (next time.Time, what string) {
	next, what = end, "the end"
	consider := func(at time.Time, kind, typ string) {
		if !at.IsZero() && at.Before(next) {
			next, what = at, fmt.Sprintf("%s of type %q", kind, typ)
		}
	}
	u := &h.clock.upcoming
	for _, e := range u.Scheduled {
		consider(h.clock.dueAt[e.ID], "a scheduled event", e.Type)
	}
	consider(u.TickAt, "a tick", u.TickType)
	for _, c := range h.consumers {
		consider(c.waits.NextAt, "a retry or a turn", c.waits.NextType)
	}
	return next.UTC(), what
}

func (h *Harness) moveTo(next time.Time) {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	for _, c := range h.distinctConsumers() {
		h.must(c.store.Age(ctx, next.Sub(h.clock.now)))
		// An inbox cleans up once a minute.
		if next.Truncate(time.Minute).After(h.clock.now) {
			h.must(c.controls.CleanUp(ctx))
		}
	}
	h.clock.now = next
}

// releaseDue does a relay's work: it moves the scheduled events and the ticks that
// are due by until into the log.
func (h *Harness) releaseDue(ctx context.Context, until time.Time) error {
	for {
		due, err := h.lookAhead(ctx, until)
		tickAt := h.clock.upcoming.TickAt
		switch {
		case err != nil:
		case len(due) > 0:
			err = h.outbox.ReleaseEarly(ctx, due, identity.Parts{})
		case !tickAt.IsZero() && !tickAt.After(until):
			_, err = h.outbox.ReleaseTicks(ctx, until, outboxstore.Limit{Events: 1000, Bytes: 64 << 20})
		default:
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// lookAhead puts newly scheduled events on the clock, and returns the IDs of those that are due by until.
func (h *Harness) lookAhead(ctx context.Context, until time.Time) (due []string, err error) {
	c := &h.clock
	if c.upcoming, err = h.outbox.Upcoming(ctx, c.upcoming.ReadAt, c.now); err != nil {
		return nil, err
	}
	dueAt := make(map[string]time.Time, len(c.upcoming.Scheduled))
	var latest time.Time
	for _, e := range c.upcoming.Scheduled {
		at, known := c.dueAt[e.ID]
		if !known {
			// For is short by the moment that enqueuing took, which must not change the order.
			if at = c.now.Add(e.For); at.Before(latest) && latest.Sub(at) < time.Second {
				at = latest
			}
			latest = at
		}
		if dueAt[e.ID] = at; !at.After(until) {
			due = append(due, e.ID)
		}
	}
	c.dueAt = dueAt
	return due, nil
}
