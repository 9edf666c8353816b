package shop

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

// Transfer asks a payment provider to take money from a card or, with negative
// cents, to give it back. The provider does so once for each idempotency key.
type Transfer func(ctx context.Context, idempotencyKey string, o Order, cents int) (accepted bool, err error)

// Payments charges and refunds. Both are effects, so no transaction is open during a call.
func Payments(in *inbox.Inbox, box *outbox.Outbox, transfer Transfer) {
	event.HandleEffect(in, chargeCard,
		func(ctx context.Context, m inbox.Message, o Order) (bool, error) {
			accepted, err := transfer(ctx, m.IdempotencyKey("payments/charge"), o, o.Cents)
			if err != nil {
				// The card may have been charged. Keep asking, since only a reply can lead to a refund.
				return false, inbox.RetryAfter(2*time.Second, err)
			}
			return accepted, nil
		},
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order, accepted bool) error {
			if !accepted {
				return refuse(ctx, tx, box, o, "card declined")
			}
			_, err := cardCharged.Enqueue(ctx, tx, box, o)
			return err
		})
	event.HandleEffect(in, refundCard, func(ctx context.Context, m inbox.Message, o Order) (bool, error) {
		accepted, err := transfer(ctx, m.IdempotencyKey("payments/refund"), o, -o.Cents)
		if err == nil && !accepted {
			// The saga has ended and waits for no reply, so the refund is parked for a person to see.
			err = inbox.Permanent(errors.New("the provider has refused the refund: pay it back another way, then discard this message"))
		}
		return accepted, err
	}, nil)
}

// A Bank refuses DeclinedCard, and takes its time to charge SlowCard.
const (
	DeclinedCard = "declined"
	SlowCard     = "slow"
)

// Bank stands in for a payment provider. Its zero value is ready.
type Bank struct {
	// Slowness is how long a charge of SlowCard takes.
	Slowness time.Duration

	mu      sync.Mutex
	keys    map[string]bool
	byOrder map[string]int
}

// Transfer is a [Transfer].
func (b *Bank) Transfer(_ context.Context, idempotencyKey string, o Order, cents int) (bool, error) {
	if o.Card == SlowCard && cents > 0 {
		time.Sleep(b.Slowness) // A real bank goes on too, whether or not its caller waits.
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.keys == nil {
		b.keys, b.byOrder = map[string]bool{}, map[string]int{}
	}
	accepted := o.Card != DeclinedCard
	if accepted && !b.keys[idempotencyKey] {
		b.keys[idempotencyKey] = true
		b.byOrder[o.ID] += cents
	}
	return accepted, nil
}

// Holds returns the cents that the bank has taken for an order, less those that it has given back,
// and whether it has ever taken any.
func (b *Bank) Holds(order string) (cents int, charged bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	cents, charged = b.byOrder[order]
	return cents, charged
}
