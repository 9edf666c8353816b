package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// probeEvery is how often an open breaker lets a message try.
const probeEvery = 2 * time.Second

// succeeded has the next round trip tell the breaker that its group works.
func (t *turn) succeeded() {
	if t.policy.BreakAfter > 0 {
		t.keeper.mu.Lock()
		defer t.keeper.unlockAndWake()
		t.keeper.succeeded[t.ask.Gate] = true
	}
}

// askBreaker tells the breaker of a failure, and excuses the failure if the breaker was open.
//
// It asks PostgreSQL each time. A hundred calls in flight fail together, and going by what
// this instance knew when they started would charge each of them an attempt.
func (t *turn) askBreaker(ctx context.Context, j *job, e *state.Failed) {
	// A result that cannot be committed says nothing about the system that was called.
	if t.policy.BreakAfter == 0 || j.State != state.Loaded || j.Item.called != nil || !e.CostsAttempt() || e.Permanent || !t.enter(ctx) {
		return
	}
	g := t.keeper
	f := inboxstore.Failure{Gate: t.ask.Gate, BreakAfter: t.policy.BreakAfter, Probe: probeEvery}
	// A message that has failed before may be poison, and its retries must not add up to an outage.
	if key := t.row.Key(); j.Attempts == 0 {
		f.KeyHash = new(payloadHash([]byte(key.Topic + "\x00" + key.Key)))
	}
	g.mu.Lock()
	f.AfterSuccess = g.succeeded[f.Gate]
	delete(g.succeeded, f.Gate)
	g.mu.Unlock()

	limited, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	b, err := g.run.in.store.Failed(limited, f)
	// If PostgreSQL does not answer, the message gets the benefit of the doubt.
	if err != nil || b.WasOpen {
		e.RetryAfter = new(probeEvery / 2)
		return
	}
	report := g.run.in.report
	if b.Closed {
		report.breakerClosed(ctx, f.Gate)
	}
	if b.Opened {
		typ, group := inboxstore.SplitTurnGate(f.Gate)
		report.log.ErrorContext(ctx, "breaker opened: messages wait, and one is tried every 2 seconds at no cost in attempts",
			"type", typ, "group", group, "failed_keys", f.BreakAfter, "error", e.Reason)
	}
}

func (r *reporter) breakerClosed(ctx context.Context, gate string) {
	typ, group := inboxstore.SplitTurnGate(gate)
	r.log.InfoContext(ctx, "breaker closed: a message has succeeded", "type", typ, "group", group)
}
