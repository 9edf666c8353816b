package main

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

const (
	// Batches that lock in the same order cannot deadlock.
	lockStock = `SELECT sku, available FROM stock WHERE sku = ANY($1) ORDER BY sku FOR UPDATE`

	deductStock = `
		UPDATE stock SET available = available - taken.quantity
		FROM (
			SELECT sku, sum(quantity) AS quantity
			FROM unnest($1::text[], $2::bigint[]) AS reserved (sku, quantity)
			GROUP BY sku
		) AS taken
		WHERE stock.sku = taken.sku`
)

// reserveAll has the outcomes of calling reserve for each order in turn, in
// three statements however many there are. The inbox has removed the duplicates.
func (s *service) reserveAll(ctx context.Context, tx pgx.Tx, messages []inbox.Message, orders []events.Order) error {
	left, err := lockStockFor(ctx, tx, orders)
	if err != nil {
		return err
	}
	// A running total in SQL would not do: a small order may fit after a large one has not.
	var skus []string
	var quantities []int64
	replies := make([]outbox.Event, len(orders))
	for i, order := range orders {
		fits := order.Quantity <= left[order.SKU]
		if fits {
			left[order.SKU] -= order.Quantity
			skus, quantities = append(skus, order.SKU), append(quantities, order.Quantity)
		}
		if replies[i], err = s.reply(fits).Event(inbox.CausedBy(ctx, messages[i]), order); err != nil {
			return err
		}
	}
	if _, err := tx.Exec(ctx, deductStock, skus, quantities); err != nil {
		return err
	}
	_, err = s.outbox.EnqueueMany(ctx, tx, replies)
	return err
}

// lockStockFor returns what is available of each product that orders ask for.
func lockStockFor(ctx context.Context, tx pgx.Tx, orders []events.Order) (map[string]int64, error) {
	skus := make([]string, len(orders))
	for i, order := range orders {
		skus[i] = order.SKU
	}
	rows, err := tx.Query(ctx, lockStock, skus)
	if err != nil {
		return nil, err
	}
	stock := map[string]int64{}
	var row level
	_, err = pgx.ForEachRow(rows, []any{&row.SKU, &row.Available}, func() error {
		stock[row.SKU] = row.Available
		return nil
	})
	return stock, err
}
