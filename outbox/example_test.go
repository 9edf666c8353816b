package outbox_test

import (
	"context"
	"database/sql"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/outbox"
)

// What the application has already.
var (
	ctx     context.Context
	pool    *pgxpool.Pool
	box     *outbox.Outbox
	tx      pgx.Tx
	sqlTx   *sql.Tx
	orderID string
)

func Example() {
	box, err := outbox.New(outbox.Config{Source: "order-service"})
	if err != nil {
		log.Fatal(err)
	}
	event, err := outbox.JSON(outbox.Event{Topic: "orders", Type: "order.placed", BizID: orderID}, map[string]int{"quantity": 2})
	if err != nil {
		log.Fatal(err)
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO orders (id) VALUES ($1)", orderID); err != nil {
			return err
		}
		_, err := box.Enqueue(ctx, tx, event)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleOutbox_EnqueueSQL() {
	id, err := box.EnqueueSQL(ctx, sqlTx, outbox.Event{Topic: "orders", Type: "order.shipped", BizID: orderID})
	log.Println(id, err)
}

// A batch is one transaction and one round trip.
func ExampleOutbox_EnqueueInBatch() {
	var batch pgx.Batch
	batch.Queue("INSERT INTO orders (id) VALUES ($1)", orderID)
	if _, err := box.EnqueueInBatch(ctx, &batch, outbox.Event{Topic: "orders", Type: "order.placed", BizID: orderID}); err != nil {
		log.Fatal(err)
	}
	if err := pool.SendBatch(ctx, &batch).Close(); err != nil {
		log.Fatal(err)
	}
}

func ExampleOutbox_Cancel() {
	reminder := outbox.Event{Topic: "orders", Type: "order.unpaid", BizID: orderID, Delay: 30 * time.Minute}
	if _, err := box.Enqueue(ctx, tx, reminder); err != nil {
		log.Fatal(err)
	}

	// Later, in the transaction that records the payment:
	inTime, err := box.Cancel(ctx, tx, reminder)
	log.Println(inTime, err)
}

func ExampleOutbox_Publisher() {
	m := message.NewMessageWithContext(ctx, orderID, []byte(`{"quantity":2}`))
	m.Metadata.Set("ce_type", "order.placed")
	if err := box.Publisher(tx).Publish("orders", m); err != nil {
		log.Fatal(err)
	}
}

func ExampleOutbox_Recur() {
	nightly := outbox.Event{Topic: "reports", Type: "report.due", BizID: "nightly-report"}
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return box.Recur(ctx, tx, nightly, outbox.Recurrence{Cron: "30 2 * * *", TimeZone: "Europe/Berlin"})
	})
	if err != nil {
		log.Fatal(err)
	}
}
