package admin_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/kafka"
)

func ExampleAdmin_Status() {
	var orders *pgxpool.Pool // the producer's database

	operations, err := admin.New(orders, admin.Config{})
	if err != nil {
		log.Fatal(err)
	}
	status, err := operations.Status(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(status.Pending, "pending,", status.Parked, "parked")
}

func ExampleAdmin_ReconcileEvery() {
	ctx := context.Background()
	var orders, stock *pgxpool.Pool // the producer's database and the consumer's
	cancelOrder := func(_ context.Context, id string) error {
		fmt.Println("cancel order", id, "unless it is cancelled already")
		return nil
	}

	operations, err := admin.New(orders, admin.Config{
		Consumers: []admin.Database{{Pool: stock}},
		Kafka:     &kafka.Config{Brokers: []string{"localhost:9092"}},
	})
	if err != nil {
		log.Fatal(err)
	}
	err = operations.ReconcileEvery(ctx, 10*time.Minute, 24*time.Hour, admin.ReconcileOptions{
		Consumer: "stock",
		OnMissing: func(ctx context.Context, m admin.Message) error {
			return cancelOrder(ctx, m.BizID)
		},
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleFleet() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	fleet, err := admin.NewFleet(map[string]*pgxpool.Pool{"shop": pool}, []string{"tenant_*"}, admin.Config{})
	if err != nil {
		log.Panic(err)
	}
	// The verdict also names whatever could not be read.
	status, _ := fleet.Status(ctx)
	for _, problem := range status.Verdict.Problems {
		fmt.Println(problem.Schema, problem.Summary)
	}
}
