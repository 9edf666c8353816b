package inbox_test

import (
	"context"
	"database/sql"
	"errors"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/kafka"
)

// What an application has at hand.
var (
	ctx        = context.Background()
	pool       *pgxpool.Pool
	in         *inbox.Inbox
	router     *message.Router
	subscriber message.Subscriber
)

type OrderPlaced struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

func Example() {
	in, err := inbox.New(pool, inbox.Config{Consumer: "stock"})
	if err != nil {
		log.Fatal(err)
	}
	inbox.Handle(in, "order.placed", inbox.JSON[OrderPlaced],
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o OrderPlaced) error {
			_, err := tx.Exec(ctx, `UPDATE stock SET available = available - $2 WHERE sku = $1`, o.SKU, o.Quantity)
			return err
		})
	in.Ignore("order.viewed")

	source, err := kafka.NewSource(kafka.Config{Brokers: []string{"localhost:9092"}}, kafka.SourceConfig{Topics: []string{"orders"}})
	if err != nil {
		log.Fatal(err)
	}
	if err := in.Run(ctx, source); err != nil {
		log.Fatal(err)
	}
}

func ExampleHandleSQL() {
	inbox.HandleSQL(in, "order.placed", inbox.JSON[OrderPlaced],
		func(ctx context.Context, tx *sql.Tx, m inbox.Message, o OrderPlaced) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO reservations VALUES ($1, $2, $3)`, m.BizID, o.SKU, o.Quantity)
			return err
		})
}

func ExampleHandleBatch() {
	inbox.HandleBatch(in, "order.placed", inbox.JSON[OrderPlaced],
		func(ctx context.Context, tx pgx.Tx, _ []inbox.Message, orders []OrderPlaced) error {
			skus, quantities := make([]string, len(orders)), make([]int, len(orders))
			for i, o := range orders {
				skus[i], quantities[i] = o.SKU, o.Quantity
			}
			_, err := tx.Exec(ctx, `UPDATE stock SET sold = sold + o.total
				FROM (SELECT sku, sum(n) AS total FROM unnest($1::text[], $2::int[]) AS o(sku, n) GROUP BY sku) AS o
				WHERE stock.sku = o.sku`, skus, quantities)
			return err
		})
}

func ExampleQueue() {
	inbox.Handle(in, "order.placed", inbox.JSON[OrderPlaced],
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o OrderPlaced) error {
			return inbox.Queue(ctx, tx, `UPDATE stock SET sold = sold + $2 WHERE sku = $1`, o.SKU, o.Quantity)
		})
}

func ExampleRetryAfter() {
	inbox.Handle(in, "order.placed", inbox.JSON[OrderPlaced],
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o OrderPlaced) error {
			if o.Quantity <= 0 {
				return inbox.Permanent(errors.New("the quantity is not positive"))
			}
			tag, err := tx.Exec(ctx, `UPDATE stock SET sold = sold + $2 WHERE sku = $1`, o.SKU, o.Quantity)
			if err == nil && tag.RowsAffected() == 0 {
				return inbox.RetryAfter(time.Minute, errors.New("the catalogue has not sent this SKU yet"))
			}
			return err
		})
}

func ExampleInbox_Once() {
	id := inbox.Identity{Source: "psp", Type: "payment", BizID: "pay_7Hq2"}
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := in.Once(ctx, tx, id, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `UPDATE accounts SET balance = balance + 100 WHERE id = 7`)
			return err
		})
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleInbox_OnceMany() {
	payments := []string{"pay_7Hq2", "pay_8Jr3"}
	var ids []inbox.Identity
	for _, payment := range payments {
		ids = append(ids, inbox.Identity{Source: "psp", Type: "payment", BizID: payment})
	}
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := in.OnceMany(ctx, tx, ids, func(ctx context.Context, tx pgx.Tx, fresh []int) error {
			for _, i := range fresh {
				if _, err := tx.Exec(ctx, `INSERT INTO ledger (payment) VALUES ($1)`, payments[i]); err != nil {
					return err
				}
			}
			return nil
		})
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleConfig_identify() {
	in, err := inbox.New(pool, inbox.Config{
		Consumer: "stock",
		Identify: func(r inbox.Record) (inbox.Identity, error) {
			return inbox.Identity{Source: "legacy-shop", Type: r.Headers["kind"], BizID: r.Headers["request-id"]}, nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	in.Ignore("heartbeat")
}

func ExampleFromRouter() {
	// Run starts the router too.
	if err := in.Run(ctx, inbox.FromRouter(router, subscriber, "orders")); err != nil {
		log.Fatal(err)
	}
}

func ExampleInbox_CleanUp() {
	for range time.Tick(time.Hour) {
		removed, err := in.CleanUp(ctx)
		log.Println("expired claims removed:", removed, "error:", err)
	}
}

func ExampleNewMemoryFilter() {
	filter, err := inbox.NewMemoryFilter(50_000, time.Minute)
	if err != nil {
		log.Fatal(err)
	}
	if in, err = inbox.New(pool, inbox.Config{Consumer: "stock", Filter: filter}); err != nil {
		log.Fatal(err)
	}
}
