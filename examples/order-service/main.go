// The order service takes orders over HTTP. It stores each with its events in one
// transaction (orders.go), and moves its status on the stock service's reply, on
// payment and at the deadline (status.go). A relay on its database publishes the
// events.
package main

import (
	"context"
	"embed"
	"errors"
	"flag"
	"net/http"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/machine"
	"github.com/pgonce/pgonce/outbox"
)

// name is part of the identity of all that this service sends and applies, so it never changes.
const name = "order-service"

//go:embed migrations/*.sql
var migrations embed.FS

type service struct {
	pool      *pgxpool.Pool
	outbox    *outbox.Outbox
	orders    *machine.Machine
	payWithin time.Duration
	// The stock service reads topic, and this one reads ownTopic.
	topic, ownTopic string
}

type options struct {
	payWithin, stuckAfter time.Duration
	stockDatabaseURL      string
}

func main() {
	var o options
	flag.DurationVar(&o.payWithin, "pay-within", 15*time.Minute, "how long after it is placed an unpaid order is cancelled")
	flag.DurationVar(&o.stuckAfter, "stuck-after", 5*time.Minute, "how long an order may be pending before its event is sent again")
	flag.StringVar(&o.stockDatabaseURL, "stock-database-url", "", "lets the sweep read the stock service's inbox, and send only what that lacks")
	app.Main(name, "127.0.0.1:8081", func(a *app.App) (app.Service, error) { return build(a, o) })
}

func build(a *app.App, o options) (_ app.Service, err error) {
	if o.payWithin <= 0 || o.stuckAfter < time.Second {
		return app.Service{}, errors.New("PAY_WITHIN must be over 0 and STUCK_AFTER at least 1s: give a duration such as 15m")
	}
	s := &service{pool: a.Pool, payWithin: o.payWithin, topic: a.OrdersTopic, ownTopic: a.StockTopic}
	if s.outbox, err = outbox.New(outbox.Config{Source: name}); err != nil {
		return app.Service{}, err
	}
	if s.orders, err = machine.New(lifeCycle); err != nil {
		return app.Service{}, err
	}
	guard, err := httponce.New(a.Pool, httponce.Config{Caller: customerOf, MaxRequestBytes: app.MaxBodyBytes, Logger: a.Log})
	if err != nil {
		return app.Service{}, err
	}
	stuck, err := newSweeper(a, o)
	if err != nil {
		return app.Service{}, err
	}

	in, err := inbox.New(a.Pool, inbox.Config{Consumer: name, Logger: a.Log})
	if err != nil {
		return app.Service{}, err
	}
	events.StockReserved.WithTopic(a.StockTopic).Handle(in, s.confirm)
	events.StockRejected.WithTopic(a.StockTopic).Handle(in, s.reject)
	events.PaymentDue.WithTopic(a.StockTopic).Handle(in, s.cancel)

	return app.Service{
		Migrations: migrations,
		Routes: map[string]app.Handler{
			"POST /orders":          a.Behind(guard.OptionalKey, s.postOrder),
			"POST /orders/{id}/pay": s.payOrder,
			"GET /orders/{id}":      s.getOrder,
		},
		Consume: func(ctx context.Context) error {
			ctx, stop := context.WithCancel(ctx)
			var sweeping sync.WaitGroup
			defer sweeping.Wait()
			defer stop()
			sweeping.Go(func() { stuck.run(ctx) })
			return consumeReplies(ctx, a, in)
		},
	}, nil
}

// customerOf stands in for authentication, which this example lacks. A real
// service returns the account that it has verified.
func customerOf(r *http.Request) string { return "customer:" + r.Header.Get("Authorization") }
