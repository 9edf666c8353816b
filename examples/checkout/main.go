// Command checkout runs five orders through the saga in package shop, and waits
// until money and stock balance. It needs only DATABASE_URL: the three services
// share that database, and read its outbox with no broker.
package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/examples/checkout/shop"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
)

// timeout is how long the saga waits for each reply.
const timeout = 3 * time.Second

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Getenv("DATABASE_URL"))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "checkout:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, url string) error {
	if url == "" {
		return errors.New("DATABASE_URL is empty: set it to a PostgreSQL database in which the example may make tables")
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return errors.New("DATABASE_URL is invalid: give one such as postgres://app@localhost/shop")
	}
	defer pool.Close()
	if err := migrations.Apply(ctx, pool, migrations.Config{}); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, shop.Tables); err != nil {
		return err
	}
	box, err := outbox.New(outbox.Config{Source: "shop"})
	if err != nil {
		return err
	}

	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	serve := func(name string, register func(*inbox.Inbox), topics ...string) {
		group.Go(func() error {
			in, err := inbox.New(pool, inbox.Config{Consumer: name})
			if err != nil {
				return err
			}
			register(in)
			return in.Run(ctx, inbox.FromOutbox(pool, topics...))
		})
	}
	bank := shop.Bank{Slowness: timeout + 2*time.Second}
	serve("orders", func(in *inbox.Inbox) { shop.Checkout(in, box, timeout) }, shop.OrdersTopic, shop.RepliesTopic, shop.DeadlinesTopic)
	serve("warehouse", func(in *inbox.Inbox) { shop.Warehouse(in, box) }, shop.WarehouseTopic)
	serve("payments", func(in *inbox.Inbox) { shop.Payments(in, box, bank.Transfer) }, shop.PaymentsTopic)
	group.Go(func() error {
		defer stop()
		return placeAndWatch(ctx, pool, box, &bank)
	})
	return group.Wait()
}

func placeAndWatch(ctx context.Context, pool *pgxpool.Pool, box *outbox.Outbox, bank *shop.Bank) error {
	prefix := fmt.Sprint(time.Now().Unix(), "-")
	for _, o := range []shop.Order{
		{ID: "fine", Quantity: 1, Address: "1 Main St"},
		{ID: "too-many", Quantity: 1_000_000, Address: "1 Main St"},
		{ID: "declined", Quantity: 1, Address: "1 Main St", Card: shop.DeclinedCard},
		{ID: "no-address", Quantity: 1},
		{ID: "slow-bank", Quantity: 1, Address: "1 Main St", Card: shop.SlowCard},
	} {
		o.ID, o.SKU, o.Cents = prefix+o.ID, "sku-0", 1200
		if err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return shop.Place(ctx, tx, box, o) }); err != nil {
			return err
		}
	}
	// The books balance for a moment after the timeout too, before the slow charge lands.
	unbalanced := errors.New("the slow charge has not landed")
	for tick := time.Tick(200 * time.Millisecond); ctx.Err() == nil; <-tick {
		if _, charged := bank.Holds(prefix + "slow-bank"); !charged {
			continue
		}
		var byStatus map[string]int
		if byStatus, unbalanced = shop.Audit(ctx, pool, pool, bank, prefix); unbalanced == nil {
			for _, status := range slices.Sorted(maps.Keys(byStatus)) {
				fmt.Println(byStatus[status], status)
			}
			fmt.Printf("Money and stock balance. See a late charge and its refund: relay sagas show %sslow-bank\n", prefix)
			return nil
		}
	}
	return unbalanced
}
