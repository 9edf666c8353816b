package relay_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

// Most users run the relay binary. This is its core, for embedding it or for
// using another publisher.
func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	publisher, err := kafka.NewPublisher(kafka.Config{Brokers: []string{os.Getenv("KAFKA_BROKERS")}})
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = publisher.Close() }()

	r, err := relay.New(pool, publisher, relay.Config{})
	if err != nil {
		log.Panic(err)
	}
	if err := r.Run(ctx); err != nil {
		log.Panic(err)
	}
}

// One fleet serves every tenant's schema, also those that are made later.
func ExampleFleet() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	publisher, err := kafka.NewPublisher(kafka.Config{Brokers: []string{os.Getenv("KAFKA_BROKERS")}})
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = publisher.Close() }()

	databases := map[string]*pgxpool.Pool{"shop": pool}
	fleet, err := relay.NewFleet(databases, []string{"tenant_*"}, publisher, relay.Config{})
	if err != nil {
		log.Panic(err)
	}
	if err := fleet.Run(ctx); err != nil {
		log.Panic(err)
	}
}
