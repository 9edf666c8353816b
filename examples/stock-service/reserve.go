package main

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/inbox"
)

// reserve has no defence of its own against a duplicate, and needs none: the
// deduction, the reply and the inbox's claim commit together in tx.
func (s *service) reserve(ctx context.Context, tx pgx.Tx, _ inbox.Message, order events.Order) error {
	deducted, err := tx.Exec(ctx, `UPDATE stock SET available = available - $2 WHERE sku = $1 AND available >= $2`,
		order.SKU, order.Quantity)
	if err != nil {
		return err
	}
	_, err = s.reply(deducted.RowsAffected() == 1).Enqueue(ctx, tx, s.outbox, order)
	return err
}

// reply tells the outcome. Too little stock, or an unknown SKU, is an outcome
// and commits. An error from a handler would mean "try again".
func (s *service) reply(reserved bool) event.Kind[events.Order] {
	if reserved {
		return events.StockReserved.WithTopic(s.topic)
	}
	return events.StockRejected.WithTopic(s.topic)
}
