// The stock service reserves stock for each order once, however often the
// order's event arrives, and enqueues its reply in the same transaction
// (reserve.go). A relay on its database publishes the replies.
package main

import (
	"context"
	"embed"
	"flag"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

// name is part of the identity of all that this service sends and applies, so it never changes.
const name = "stock-service"

//go:embed migrations/*.sql
var migrations embed.FS

type service struct {
	pool   *pgxpool.Pool
	outbox *outbox.Outbox
	topic  string
}

func main() {
	mode := flag.String("inbox-mode", "single", "single: a transaction per order; shared: many orders in one; batch: set-based SQL")
	filter := flag.Bool("inbox-filter", false, "turn recent duplicates away before they reach PostgreSQL")
	app.Main(name, "127.0.0.1:8082", func(a *app.App) (app.Service, error) { return build(a, strings.ToLower(*mode), *filter) })
}

func build(a *app.App, mode string, filter bool) (app.Service, error) {
	box, err := outbox.New(outbox.Config{Source: name})
	if err != nil {
		return app.Service{}, err
	}
	s := &service{pool: a.Pool, outbox: box, topic: a.StockTopic}

	// Claims must outlast the topic's records, which Kafka keeps for 7 days by default.
	config := inbox.Config{Consumer: name, Retention: 30 * 24 * time.Hour, Logger: a.Log}
	if filter {
		if config.Filter, err = inbox.NewMemoryFilter(0, 0); err != nil {
			return app.Service{}, err
		}
	}
	switch mode {
	case "single", "batch":
	case "shared":
		// A shared transaction locks products in the order that their messages
		// came, so two at once would deadlock. The inbox recovers, but slowly.
		config.SharedTransaction, config.Concurrency = 100, 1
	default:
		return app.Service{}, fmt.Errorf("INBOX_MODE %.40q is unknown: use single, shared or batch", mode)
	}
	in, err := inbox.New(a.Pool, config)
	if err != nil {
		return app.Service{}, err
	}
	if mode == "batch" {
		events.OrderPlaced.WithTopic(a.OrdersTopic).HandleBatch(in, s.reserveAll)
	} else {
		events.OrderPlaced.WithTopic(a.OrdersTopic).Handle(in, s.reserve)
	}
	events.ReservationCancelled.WithTopic(a.OrdersTopic).Handle(in, release)

	source, err := kafka.NewSource(a.Kafka, kafka.SourceConfig{Topics: []string{a.OrdersTopic}, Group: a.Group})
	if err != nil {
		return app.Service{}, err
	}
	return app.Service{
		Migrations: migrations,
		Routes: map[string]app.Handler{
			"PUT /stock/{sku}": s.putStock,
			"GET /stock/{sku}": s.getStock,
		},
		Consume: func(ctx context.Context) error { return in.Run(ctx, source) },
	}, nil
}
