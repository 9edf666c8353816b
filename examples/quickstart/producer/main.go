// Producer places one order: its row and its event commit together.
package main

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/quickstart/events"
	"github.com/pgonce/pgonce/outbox"
)

func main() {
	if len(os.Args) != 2 || os.Getenv("DATABASE_URL") == "" {
		log.Fatal("set DATABASE_URL, and give the order's ID, as in: producer order-1")
	}
	if err := place(context.Background(), events.Order{ID: os.Args[1], SKU: "A", Quantity: 2}); err != nil {
		log.Fatal(err)
	}
}

func place(ctx context.Context, order events.Order) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, "CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY)"); err != nil {
		return err
	}
	box, err := outbox.New(outbox.Config{Source: "shop"})
	if err != nil {
		return err
	}

	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO orders (id) VALUES ($1)", order.ID); err != nil {
			return err
		}
		_, err := events.OrderPlaced.Enqueue(ctx, tx, box, order)
		return err
	})
}
