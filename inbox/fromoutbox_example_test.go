package inbox_test

import (
	"context"
	"log"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
)

func ExampleFromOutbox() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://app@localhost/shop")
	if err != nil {
		log.Fatal(err)
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "mail"})
	if err != nil {
		log.Fatal(err)
	}
	inbox.Handle(in, "order.placed", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		_, err := tx.Exec(ctx, `INSERT INTO confirmations (order_id) VALUES ($1)`, m.Key)
		return err
	})
	err = in.Run(ctx, inbox.FromOutbox(pool, "orders"))
	log.Print(err)
}

// The outbox is another service's, in a schema of its own.
func ExampleFromOutboxWith() {
	var in *inbox.Inbox
	var shopPool *pgxpool.Pool
	source := inbox.FromOutboxWith(shopPool, inbox.OutboxConfig{Schema: "shop", Retention: 30 * 24 * time.Hour}, "orders", "refunds")
	log.Print(in.Run(context.Background(), source))
}
