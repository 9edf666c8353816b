package admin

import (
	"context"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/safe"
)

const maxNote = 1000

// RetryOptions says how far a retry may go.
type RetryOptions struct {
	// Force also takes the Unprovable messages, which gives up the promise that
	// they are applied only once.
	Force bool
	// By says who asks, for Trace. The default is the database's role.
	By string
}

// Retry gives the chosen parked messages a fresh start, and returns how many.
// Each runs in its key's order, and then the ones held behind it. In an inbox it
// also cuts short the wait of retrying messages.
//
// An intercepted message may crash its consumer again, so it is taken only where sel
// has its ID, BizID or Seq, or has Intercepted. If it has not arrived yet, its
// interception is withdrawn.
//
// It works in batches. After an error the count says how far it got.
func (a *Admin) Retry(ctx context.Context, sel Selector, r RetryOptions) (int64, error) {
	s, err := a.locateToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	// The interception goes first. Should its message arrive just before, the retry below finds it parked.
	var withdrawn int64
	if table, ok := s.interceptions(); ok {
		if withdrawn, err = table.Withdraw(ctx, s.chosen); err != nil {
			return 0, err
		}
	}
	n, err := s.change(ctx, sel.Consumer != "", func(b operatordb.Batch) (int64, error) {
		return s.table.Retry(ctx, s.chosen, b, note(r.By), r.Force)
	})
	return withdrawn + n, err
}

// DiscardOptions is the decision to give messages up. It is kept with the time.
type DiscardOptions struct {
	// By and Reason are required.
	By, Reason string
	// Waiting also takes the held, pending and retrying messages that are
	// chosen. Without it they are taken only by their ID or Seq.
	Waiting bool
}

// Discard gives up the chosen parked messages for good, and returns how many.
// The ones held behind them then go ahead.
//
// It gives up the promise that every committed event is delivered. In an inbox
// it leaves a claim, even where that had been deleted, so a replay of the message is
// a duplicate. In the outbox, an event that is not parked may be on its way to the
// broker already.
//
// Discarding a copy that Reprocess has queued leaves the event as it was before. Like
// Retry and Park, it leaves alone the copies of a reprocess that is unfinished.
//
// It works in batches. After an error the count says how far it got.
func (a *Admin) Discard(ctx context.Context, sel Selector, d DiscardOptions) (int64, error) {
	by, reason := note(d.By), note(d.Reason)
	if by == "" || reason == "" {
		return 0, invalid("a discard is recorded: say who discards and give a reason")
	}
	s, err := a.locateToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	return s.change(ctx, d.Waiting || sel.ID != "" || sel.Seq != 0, func(b operatordb.Batch) (int64, error) {
		return s.table.Discard(ctx, s.chosen, b, by, reason)
	})
}

// Park stops the chosen messages until they are retried or discarded, and
// returns how many. It takes those that Parked lists as pending or retrying. In
// the outbox it takes only the first unpublished event of a key, and while no
// relay is active also one that Parked does not list.
//
// For a message that crashes its consumer, give the Consumer, Source, Type,
// BizID and any Occurrence and Tenant, as the consumer's log has them. Unless it is applied
// already, it is then parked on arrival, before its decoder or handler runs.
func (a *Admin) Park(ctx context.Context, sel Selector, reason string) (int64, error) {
	if _, err := sel.stored(); err != nil {
		return 0, err
	}
	s, err := a.locateToChange(ctx, sel)
	if err != nil {
		return 0, err
	}
	return s.table.Park(ctx, s.chosen, strings.TrimSuffix(operatordb.ParkedByOperator+": "+note(reason), ": "))
}

func note(text string) string { return safe.Text(strings.TrimSpace(text), maxNote) }

// DatabaseTime reads the clock of a consumer's database or, if consumer is empty, of the
// outbox's. That clock stamps the messages, so count a [Selector]'s Since and Until from
// it wherever this machine's clock may differ.
func (a *Admin) DatabaseTime(ctx context.Context, consumer string) (time.Time, error) {
	s, err := a.locate(ctx, Selector{Consumer: consumer})
	if err != nil {
		return time.Time{}, err
	}
	return s.db.Now(ctx)
}
