package shop

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// held is what the other services have for one order.
type held struct{ Reserved, Parcels, Cents int }

// Audit counts by status the orders whose IDs start with prefix. It returns an error
// unless each is either shipped and paid for or undone altogether, and no stock is missing.
func Audit(ctx context.Context, orders, warehouse *pgxpool.Pool, bank *Bank, prefix string) (byStatus map[string]int, err error) {
	var id, status string
	var h held
	moved := map[string]held{}
	rows, _ := warehouse.Query(ctx, `SELECT order_id, sum(reserved), sum(parcels) FROM checkout_movement WHERE starts_with(order_id, $1) GROUP BY order_id`, prefix)
	if _, err := pgx.ForEachRow(rows, []any{&id, &h.Reserved, &h.Parcels}, func() error { moved[id] = h; return nil }); err != nil {
		return nil, err
	}

	var faults []error
	byStatus = map[string]int{}
	rows, _ = orders.Query(ctx, `SELECT id, status, quantity, cents FROM checkout_order WHERE starts_with(id, $1) ORDER BY id`, prefix)
	_, err = pgx.ForEachRow(rows, []any{&id, &status, &h.Reserved, &h.Cents}, func() error {
		var want held
		if byStatus[status]++; status == "shipped" {
			want = held{Reserved: h.Reserved, Parcels: 1, Cents: h.Cents}
		}
		got := moved[id]
		if got.Cents, _ = bank.Holds(id); got != want || status == "pending" {
			faults = append(faults, fmt.Errorf("order %s is %s, with %+v", id, status, got))
		}
		delete(moved, id)
		return nil
	})
	if err != nil {
		return nil, err
	}
	for id := range moved {
		faults = append(faults, fmt.Errorf("the warehouse has worked for order %s, which does not exist", id))
	}

	var missing int
	err = warehouse.QueryRow(ctx, `
		SELECT count(*) FROM checkout_stock LEFT JOIN (SELECT sku, sum(reserved) AS reserved FROM checkout_movement GROUP BY sku) AS m USING (sku)
		WHERE supplied <> on_hand + coalesce(reserved, 0)`).Scan(&missing)
	if missing > 0 {
		faults = append(faults, fmt.Errorf("the stock of %d articles does not add up", missing))
	}
	if len(faults) > 0 {
		err = fmt.Errorf("the ledger has %d faults, such as: %w", len(faults), errors.Join(faults[:min(len(faults), 5)]...))
	}
	return byStatus, err
}
