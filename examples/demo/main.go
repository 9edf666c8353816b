// The demo runs both example services and their relays as separate processes,
// on PostgreSQL and Kafka. It places orders while it kills processes and replays
// a topic, then reads a ledger from the databases and fails if it does not balance.
//
// The servers are throwaways, unless TEST_DATABASE_URL and TEST_KAFKA_BROKERS name others.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

type options struct {
	orders       int
	mode         string
	keep, forget bool
}

func main() {
	var o options
	flag.IntVar(&o.orders, "orders", 3000, "how many orders to place")
	flag.StringVar(&o.mode, "inbox-mode", "single", "the stock service's inbox mode: single, shared or batch")
	flag.BoolVar(&o.keep, "keep", false, "leave everything running until Ctrl-C, and print commands to try")
	flag.BoolVar(&o.forget, "forget", false, "empty the inbox before the replay, to see the ledger fail")
	flag.Parse()
	o.mode = strings.ToLower(strings.TrimSpace(o.mode))

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	out := newScreen(os.Stdout)
	err := run(ctx, o, out)
	out.clear()
	switch {
	case err != nil && ctx.Err() != nil && !errors.Is(err, errUnbalanced) && !errors.Is(err, errCleanup):
		fmt.Fprintln(os.Stderr, "demo: interrupted")
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

var errCleanup = errors.New("clean up")

func run(ctx context.Context, o options, out *screen) (err error) {
	switch {
	case flag.NArg() > 0:
		return errors.New("only flags are taken: see --help")
	case o.orders < 30 || o.orders > 1_000_000:
		return errors.New("--orders must be from 30 to 1000000")
	case !slices.Contains([]string{"single", "shared", "batch"}, o.mode):
		return errors.New("--inbox-mode must be single, shared or batch")
	}
	closing := func(close func() error) {
		if problem := close(); problem != nil {
			err = errors.Join(err, fmt.Errorf("%w: %w", errCleanup, problem))
		}
	}

	out.step("Building the programs, and starting PostgreSQL and Kafka")
	built := make(chan error, 1)
	go func() { built <- buildPrograms(ctx) }()
	servers, err := stack.OpenServers(ctx, stack.PostgresOptions{}, stack.KafkaOptions{})
	if err != nil {
		return err
	}
	defer closing(servers.Close)
	if err := <-built; err != nil {
		return err
	}

	out.step("Starting order-service, stock-service (inbox mode %s) and a relay for each", o.mode)
	s := newShop(servers, o.mode)
	defer closing(s.close)
	s.payWithin = "24h" // The demo pays for nothing, and a long run must not see its orders cancelled.
	if err := s.open(ctx); err != nil {
		return err
	}

	err = play(ctx, s, o, out)
	if o.keep && (err == nil || errors.Is(err, errUnbalanced)) {
		out.print(fmt.Sprintf(thingsToTry, s.orders.url(), s.stock.url(), s.orderRelay.url(), s.stockRelay.url()))
		<-ctx.Done()
	}
	return err
}

const thingsToTry = `
Everything is still running. Try:

  curl -X PUT %[2]s/stock/A -d '{"available":10}'
  curl %[1]s/orders -H 'Idempotency-Key: first' -d '{"sku":"A","quantity":2}'
  curl %[1]s/orders/THE_ID_FROM_ABOVE
  curl -X POST %[1]s/orders/THE_ID_FROM_ABOVE/pay
  curl %[2]s/stock/A
  curl -s %[2]s/metrics | grep pgonce_

The order relay's dashboard: %[3]s/
The stock relay's dashboard: %[4]s/

Press Ctrl-C to stop and remove it all.
`
