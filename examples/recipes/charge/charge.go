// Package charge is a recipe for a call that no transaction can undo: it
// charges a card once for each order. Its table is in schema.sql.
package charge

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

// keyLifetime is safely less than the time for which the provider remembers a key.
const keyLifetime = 23 * time.Hour

// Billing charges for orders.
type Billing struct {
	Outbox *outbox.Outbox
	// Topic carries Billing's own events. Its inbox reads it, beside that of the orders.
	Topic    string
	Provider Provider
}

// Payment is the payload of every event here. The biz ID is the order's.
type Payment struct {
	Cents int64 `json:"cents"`
}

// Register adds Billing's handlers to an inbox.
func (b Billing) Register(in *inbox.Inbox) {
	inbox.Handle(in, "order.placed", inbox.JSON[Payment], b.intend)
	inbox.HandleEffect(in, "payment.requested", inbox.JSON[Payment], b.charge, b.record)
	in.SetPolicy("payment.requested", inbox.Policy{
		Timeout: 10 * time.Second, Concurrency: 20, BreakAfter: 5,
		// While the outcome is unknown, ask again for as long as the provider knows the key.
		MaxAttempts: 10_000, MaxRetryDelay: time.Minute, ExpireAfter: keyLifetime,
	})
	in.Ignore("payment.paid", "payment.declined")
}

// intend commits all that the call will need, so that each try sends the same request.
func (b Billing) intend(ctx context.Context, tx pgx.Tx, m inbox.Message, p Payment) error {
	if _, err := tx.Exec(ctx, `INSERT INTO payments (order_id, cents) VALUES ($1, $2)`, m.BizID, p.Cents); err != nil {
		return err
	}
	return b.announce(ctx, tx, "payment.requested", m.BizID, p)
}

// charge may run any number of times. The key makes all of them one charge.
func (b Billing) charge(ctx context.Context, m inbox.Message, p Payment) (Result, error) {
	return b.Provider.Charge(ctx, m.IdempotencyKey("billing/charge"), m.BizID, p.Cents)
}

// record takes effect once.
func (b Billing) record(ctx context.Context, tx pgx.Tx, m inbox.Message, p Payment, result Result) error {
	_, err := tx.Exec(ctx, `UPDATE payments SET status = $2, charge_id = $3 WHERE order_id = $1`, m.BizID, result.Status, result.ID)
	if err != nil {
		return err
	}
	return b.announce(ctx, tx, "payment."+result.Status, m.BizID, p)
}

func (b Billing) announce(ctx context.Context, tx pgx.Tx, typ, orderID string, p Payment) error {
	event, err := outbox.JSON(outbox.Event{Topic: b.Topic, Type: typ, BizID: orderID}, p)
	if err == nil {
		_, err = b.Outbox.Enqueue(ctx, tx, event)
	}
	return err
}
