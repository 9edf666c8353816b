// Consumer reads the topic "orders" from the RabbitMQ at RABBITMQ_URL, and
// adds one row for each event to the table "received" at DATABASE_URL.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/rabbitmq"
)

const createTable = `CREATE TABLE IF NOT EXISTS received (
	seq bigint GENERATED ALWAYS AS IDENTITY, key text, biz_id text, payload bytea)`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil && ctx.Err() == nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	source, err := rabbitmq.NewSource(rabbitmq.Config{URL: os.Getenv("RABBITMQ_URL")}, rabbitmq.SourceConfig{Topics: []string{"orders"}})
	if err != nil {
		return err
	}

	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil || os.Getenv("DATABASE_URL") == "" {
		return errors.New("set DATABASE_URL, as in postgres://user:password@host/database")
	}
	defer pool.Close()
	if err := migrations.Apply(ctx, pool, migrations.Config{}); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, createTable); err != nil {
		return err
	}

	in, err := inbox.New(pool, inbox.Config{Consumer: "example"})
	if err != nil {
		return err
	}
	inbox.Handle(in, inbox.AnyType, inbox.Raw, record)
	return in.Run(ctx, source)
}

func record(ctx context.Context, tx pgx.Tx, m inbox.Message, payload []byte) error {
	_, err := tx.Exec(ctx, `INSERT INTO received (key, biz_id, payload) VALUES ($1, $2, $3)`, m.Key, m.BizID, payload)
	return err
}
