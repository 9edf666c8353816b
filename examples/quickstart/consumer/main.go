// Consumer takes each order out of the stock, once however often it arrives.
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/quickstart/events"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/kafka"
)

func main() {
	if os.Getenv("DATABASE_URL") == "" || os.Getenv("KAFKA_BROKERS") == "" {
		log.Fatal("set DATABASE_URL and KAFKA_BROKERS")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := consume(ctx); err != nil {
		log.Fatal(err)
	}
}

func consume(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS stock AS SELECT 'A' AS sku, 100 AS available`); err != nil {
		return err
	}
	cluster := kafka.Config{Brokers: []string{os.Getenv("KAFKA_BROKERS")}}
	if err := kafka.EnsureTopics(ctx, cluster, 3, events.OrderPlaced.Topic()); err != nil {
		return err
	}
	source, err := kafka.NewSource(cluster, kafka.SourceConfig{Topics: []string{events.OrderPlaced.Topic()}})
	if err != nil {
		return err
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "stock"})
	if err != nil {
		return err
	}

	events.OrderPlaced.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o events.Order) error {
		_, err := tx.Exec(ctx, `UPDATE stock SET available = available - $2 WHERE sku = $1`, o.SKU, o.Quantity)
		return err
	})
	return in.Run(ctx, source)
}
