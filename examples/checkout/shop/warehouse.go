package shop

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

const (
	reserveSQL = `
		WITH taken AS (UPDATE checkout_stock SET on_hand = on_hand - $3 WHERE sku = $2 AND on_hand >= $3 RETURNING sku)
		INSERT INTO checkout_movement (order_id, sku, reserved) SELECT $1, sku, $3 FROM taken`
	parcelSQL = `INSERT INTO checkout_movement (order_id, sku, parcels) VALUES ($1, $2, $3)`
)

// Warehouse reserves and ships, and undoes both. It knows nothing of sagas.
func Warehouse(in *inbox.Inbox, box *outbox.Outbox) {
	reserveStock.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		taken, err := tx.Exec(ctx, reserveSQL, o.ID, o.SKU, o.Quantity)
		if err != nil {
			return err
		}
		if taken.RowsAffected() == 0 {
			return refuse(ctx, tx, box, o, "out of stock")
		}
		_, err = stockReserved.Enqueue(ctx, tx, box, o)
		return err
	})
	releaseStock.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		return inbox.Queue(ctx, tx, reserveSQL, o.ID, o.SKU, -o.Quantity)
	})
	shipParcel.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		if o.Address == "" {
			return refuse(ctx, tx, box, o, "no address")
		}
		if _, err := parcelShipped.Enqueue(ctx, tx, box, o); err != nil {
			return err
		}
		return inbox.Queue(ctx, tx, parcelSQL, o.ID, o.SKU, 1)
	})
	recallParcel.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		return inbox.Queue(ctx, tx, parcelSQL, o.ID, o.SKU, -1)
	})
}

func refuse(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, o Order, why string) error {
	o.Refusal = why
	_, err := orderRefused.Enqueue(ctx, tx, box, o)
	return err
}
