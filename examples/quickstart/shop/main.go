// Shop places the orders that it is given and takes each out of the stock, in one
// program on one database. It runs until it is stopped.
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
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
)

const tables = `
	CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY);
	CREATE TABLE IF NOT EXISTS stock AS SELECT 'A' AS sku, 100 AS available`

func main() {
	if os.Getenv("DATABASE_URL") == "" {
		log.Fatal("set DATABASE_URL, and give any orders' IDs, as in: shop order-1")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, orderIDs []string) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := migrations.Apply(ctx, pool, migrations.Config{}); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, tables); err != nil {
		return err
	}
	box, err := outbox.New(outbox.Config{Source: "shop"})
	if err != nil {
		return err
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "stock"})
	if err != nil {
		return err
	}

	for _, id := range orderIDs {
		if err := place(ctx, pool, box, events.Order{ID: id, SKU: "A", Quantity: 2}); err != nil {
			return err
		}
	}
	events.OrderPlaced.Handle(in, takeFromStock)
	return in.Run(ctx, inbox.FromOutbox(pool, "orders"))
}

// place commits the order's row and its event together.
func place(ctx context.Context, pool *pgxpool.Pool, box *outbox.Outbox, order events.Order) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO orders (id) VALUES ($1) ON CONFLICT DO NOTHING", order.ID); err != nil {
			return err
		}
		_, err := events.OrderPlaced.Enqueue(ctx, tx, box, order)
		return err
	})
}

// takeFromStock runs in the transaction that claims the order, so its update commits once.
func takeFromStock(ctx context.Context, tx pgx.Tx, _ inbox.Message, o events.Order) error {
	var left int
	err := tx.QueryRow(ctx, `UPDATE stock SET available = available - $2 WHERE sku = $1 RETURNING available`, o.SKU, o.Quantity).Scan(&left)
	if err == nil {
		log.Printf("%s leaves %d in stock", o.ID, left)
	}
	return err
}
