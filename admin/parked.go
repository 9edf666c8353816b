package admin

import (
	"context"
	"strings"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	maxListed = 10_000
	maxNote   = 1000
)

// aside is what the outbox and the inboxes both do with the messages that they
// have set aside. Each change returns how many it took.
type aside interface {
	List(ctx context.Context, sel operatordb.Selector, limit int, bodies bool) ([]operatordb.Message, error)
	Retry(ctx context.Context, sel operatordb.Selector, force bool) (int64, error)
	Discard(ctx context.Context, sel operatordb.Selector, by, reason string, waiting bool) (int64, error)
	Park(ctx context.Context, sel operatordb.Selector, reason string) (int64, error)
}

// locate finds the outbox or the inbox that sel is about, and returns sel in its
// stored form. Unless readOnly is set, sel must narrow the choice or have All.
func (a *Admin) locate(ctx context.Context, sel Selector, readOnly bool) (aside, operatordb.Selector, error) {
	chosen, err := sel.stored()
	if err == nil && !readOnly {
		err = sel.requireChoice()
	}
	if err != nil || sel.Consumer == "" {
		return a.own.outbox(), chosen, err
	}
	c, err := a.consumer(ctx, sel.Consumer, readOnly)
	chosen.Consumer = c.Name
	return c.inboxes(), chosen, err
}

func checkLimit(limit int) error {
	if limit < 1 || limit > maxListed {
		return invalid("limit %d is out of range: give 1 to %d", limit, maxListed)
	}
	return nil
}

// Parked lists up to limit (at most 10,000) of the chosen messages that are set
// aside, without their payloads: the parked ones first, each group oldest first.
// The others are held, pending, retrying or intercepted, as Message.State says.
func (a *Admin) Parked(ctx context.Context, sel Selector, limit int) ([]Message, error) {
	if err := checkLimit(limit); err != nil {
		return nil, err
	}
	return a.list(ctx, sel, limit, false)
}

// Show returns the first message that Parked would list, with its Headers and Payload.
func (a *Admin) Show(ctx context.Context, sel Selector) (m Message, found bool, err error) {
	first, err := a.list(ctx, sel, 1, true)
	if err != nil || len(first) == 0 {
		return Message{}, false, err
	}
	return first[0], true, nil
}

func (a *Admin) list(ctx context.Context, sel Selector, limit int, bodies bool) ([]Message, error) {
	box, chosen, err := a.locate(ctx, sel, true)
	if err != nil {
		return nil, err
	}
	found, err := box.List(ctx, chosen, limit, bodies)
	return convert(found, func(m operatordb.Message) Message { return Message(m) }), err
}

// RetryOptions says how far a retry may go.
type RetryOptions struct {
	// Force also takes the Unprovable messages, which sets aside the promise that
	// they are applied only once.
	Force bool
}

// Retry gives the chosen parked messages a fresh start, and returns how many.
// Each runs in its key's order, and then the ones held behind it. In an inbox it
// also cuts short the wait of retrying messages and withdraws interceptions.
func (a *Admin) Retry(ctx context.Context, sel Selector, r RetryOptions) (int64, error) {
	box, chosen, err := a.locate(ctx, sel, false)
	if err != nil {
		return 0, err
	}
	return box.Retry(ctx, chosen, r.Force)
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
// It sets aside the promise that every committed event is delivered. In an inbox
// it leaves a claim, even where that had been deleted, so a replay of the message is
// a duplicate. In the outbox, an event that is not parked may be on its way to the
// broker already.
func (a *Admin) Discard(ctx context.Context, sel Selector, d DiscardOptions) (int64, error) {
	by, reason := note(d.By), note(d.Reason)
	if by == "" || reason == "" {
		return 0, invalid("a discard is recorded: say who discards and give a reason")
	}
	box, chosen, err := a.locate(ctx, sel, false)
	if err != nil {
		return 0, err
	}
	return box.Discard(ctx, chosen, by, reason, d.Waiting || sel.ID != "" || sel.Seq != 0)
}

// Park stops the chosen messages until they are retried or discarded, and
// returns how many. It takes those that Parked lists as pending or retrying. In
// the outbox it takes only the first unpublished event of a key, and while no
// relay is active also one that Parked does not list.
//
// For a message that crashes its consumer, give the Consumer, Source, Type,
// BizID and any Occurrence, as the consumer's log has them. Unless it is applied
// already, it is then parked on arrival, before its decoder or handler runs.
func (a *Admin) Park(ctx context.Context, sel Selector, reason string) (int64, error) {
	box, chosen, err := a.locate(ctx, sel, false)
	if err != nil {
		return 0, err
	}
	return box.Park(ctx, chosen, strings.TrimSuffix("parked by an operator: "+note(reason), ": "))
}

func note(text string) string { return safe.Text(strings.TrimSpace(text), maxNote) }
