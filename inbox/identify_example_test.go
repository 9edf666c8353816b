package inbox_test

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
)

func ExampleIdentifyBy() {
	cfg := inbox.Config{Consumer: "stock"}
	// One of:
	cfg.Identify = inbox.IdentifyBy("shop", inbox.Header("event-type"), inbox.Header("event-id"))
	cfg.Identify = inbox.IdentifyBy("shop", inbox.JSONField("type"), inbox.JSONField("meta.id"))
	cfg.Identify = inbox.IdentifyBy("", nil, inbox.RecordKey)

	id, err := cfg.Identify(inbox.Record{Key: "order-17"})
	fmt.Println(id.BizID, err)
	// Output: order-17 <nil>
}

func ExampleIdentity_IdempotencyKey() {
	id := inbox.Identity{Source: "shop", Type: "payment.requested", BizID: "order-17"}
	fmt.Println(id.IdempotencyKey("billing/charge"))
	// Output: 969fd8c1-fbd3-80dd-a5b7-b6d15ef0f5e7
}

func ExampleInbox_Import() {
	added, err := in.Import(ctx, func(yield func(inbox.Identity, error) bool) {
		rows, _ := pool.Query(ctx, `SELECT event_id FROM processed`)
		defer rows.Close()
		for rows.Next() {
			id := inbox.Identity{Source: "shop", Type: "order.placed"}
			if err := rows.Scan(&id.BizID); !yield(id, err) {
				return
			}
		}
		if err := rows.Err(); err != nil {
			yield(inbox.Identity{}, err)
		}
	})
	fmt.Println(added, err)
}

func ExampleMirrored() {
	var source inbox.Source // reads eu.orders
	err := in.Run(ctx, inbox.Mirrored(source, map[string]string{"eu.orders": "orders"}))
	fmt.Println(err)
}

func ExampleTombstone() {
	inbox.Handle(in, "order.placed", inbox.JSON[*OrderPlaced], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o *OrderPlaced) error {
		if o == nil {
			_, err := tx.Exec(ctx, `DELETE FROM orders WHERE id = $1`, m.Key)
			return err
		}
		_, err := tx.Exec(ctx, `INSERT INTO orders (id, sku) VALUES ($1, $2)`, m.Key, o.SKU)
		return err
	})

	// For the tombstones of other types, one of:
	inbox.Handle(in, inbox.Tombstone, inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		_, err := tx.Exec(ctx, `DELETE FROM orders WHERE id = $1`, m.Key)
		return err
	})
	in.Ignore(inbox.Tombstone)
}

// Two tenants may each have an invoice 1001.
func ExampleIdentity_ForTenant() {
	invoice := inbox.Identity{Source: "billing", Type: "invoice.paid", BizID: "1001"}
	fmt.Println(invoice.ForTenant("acme") == invoice.ForTenant("globex"))
	// Output: false
}
