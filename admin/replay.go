package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
)

// copyBytes is after how many bytes of payload a transaction of copies commits.
const copyBytes = 16 << 20

// ReplayOptions chooses published events to send again.
type ReplayOptions struct {
	// Selector narrows the events. Its Consumer stays empty: every consumer of
	// a topic gets the replay.
	Selector
	// Since and Until bound the time at which the events were enqueued; Until
	// is exclusive. Either may be zero.
	Since, Until time.Time
	// DryRun changes nothing.
	DryRun bool
	// Progress, if set, is told the share of the work that is done, from 0 to 1.
	Progress func(done float64)
}

// Replay appends a copy of each chosen event to the outbox, in the original
// order, for the active relay to send, and returns how many. It takes only
// events that have been published, or are only for readers, and that retention has kept. After an error
// the count says how far it got; running it again is harmless.
//
// A copy has the event's ID, identity and time, so a consumer skips what it has
// claimed. For one that has not, Replay gives up the promise of order: the
// copy arrives after newer events of its key.
func (a *Admin) Replay(ctx context.Context, r ReplayOptions) (replayed int64, err error) {
	if r.Consumer != "" {
		return 0, invalid("a replay goes to every consumer of its topics: leave the consumer out, or reconcile that consumer with repair")
	}
	if r.Since.IsZero() && r.Until.IsZero() {
		if err := r.requireChoice(); err != nil {
			return 0, err
		}
	}
	err = a.walk(ctx, r, func(w outboxstore.Window) error {
		events, err := w.Replayable(ctx)
		if err != nil {
			return err
		}
		n := int64(len(events))
		if !r.DryRun {
			n, err = a.appendCopies(ctx, events)
		}
		replayed += n
		return err
	})
	return replayed, err
}

// walk calls visit for each window of the log that may hold a chosen event, and reports the progress.
func (a *Admin) walk(ctx context.Context, r ReplayOptions, visit func(outboxstore.Window) error) error {
	if !r.Until.IsZero() && !r.Since.Before(r.Until) {
		return invalid("the time range is empty: since (%s) must be before until (%s)", r.Since.Format(time.RFC3339), r.Until.Format(time.RFC3339))
	}
	chosen, err := r.stored()
	if err != nil {
		return err
	}
	return a.own.outbox().Walk(ctx, chosen, r.Since, r.Until, func(w outboxstore.Window) error {
		err := visit(w)
		if err == nil && r.Progress != nil {
			r.Progress(w.Done)
		}
		return err
	})
}

func (a *Admin) appendCopies(ctx context.Context, events []outboxstore.Published) (copied int64, err error) {
	for len(events) > 0 {
		// A sequence that was reset would put a copy below the mark, where the relay
		// never reads. The copy keeps its old time, so no later check would find it.
		if faults, err := sequenceFaults(ctx, a.own, false); err != nil {
			return copied, err
		} else if len(faults) > 0 {
			return copied, fmt.Errorf("%s: %s", faults[0].Detail, faults[0].Fix)
		}
		var positions []int64
		for bytes := 0; len(events) > 0 && bytes < copyBytes; events = events[1:] {
			positions, bytes = append(positions, events[0].Position), bytes+events[0].Bytes
		}
		n, err := a.own.outbox().AppendCopies(ctx, positions)
		if err != nil {
			return copied, err
		}
		copied += n
	}
	return copied, nil
}
