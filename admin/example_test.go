package admin_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel"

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
	for _, problem := range status.Verdict.Problems {
		fmt.Println(problem.Severity, problem.Summary, problem.NextStep)
	}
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
	for _, finding := range fleet.Doctor(ctx, admin.DoctorOptions{}) {
		fmt.Println(finding.Schema, finding.Level, finding.Detail)
	}

	// Changes are made to one outbox at a time.
	acme, err := fleet.Outbox("shop", "tenant_acme")
	if err != nil {
		log.Panic(err)
	}
	if _, err := acme.Retry(ctx, admin.Selector{All: true}, admin.RetryOptions{}); err != nil {
		log.Panic(err)
	}
}

// A service that watches many outboxes has gauges and a health check, which share one reading.
func ExampleFleet_CachedStatus() {
	var fleet *admin.Fleet // from NewFleet

	stop, err := fleet.Observe(otel.GetMeterProvider())
	check(err)
	defer func() { check(stop()) }()

	http.HandleFunc("GET /outboxes/health", func(w http.ResponseWriter, r *http.Request) {
		if verdict := fleet.CachedStatus(r.Context()).Verdict; !verdict.OK {
			http.Error(w, verdict.Summary, http.StatusServiceUnavailable)
		}
	})
	check(http.ListenAndServe("127.0.0.1:8080", nil))
}
