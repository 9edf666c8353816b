package workload

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/examples/checkout/shop"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

const (
	// ReplyTimeout is how long a checkout waits for each reply. Several faults last longer.
	ReplyTimeout = 8 * time.Second
	// mostUnderWay keeps a small machine from falling so far behind that every order times out.
	mostUnderWay = 300
)

// CreateShop adds the shop's tables, and the writer that counts its orders.
func (d Databases) CreateShop(ctx context.Context) error {
	_, err := d.Consumer.Exec(ctx, shop.Tables)
	if err == nil {
		_, err = d.Producer.Exec(ctx, shop.Tables+`; INSERT INTO writer VALUES (0, 0)`)
	}
	return err
}

const endedSQL = `SELECT count(*) FROM pgonce.saga WHERE ended_at IS NOT NULL`

// CheckedOut counts the sagas that have ended.
func CheckedOut(ctx context.Context, db *pgxpool.Pool) (n int64, err error) {
	err = db.QueryRow(ctx, endedSQL).Scan(&n)
	return n, err
}

// order returns the order with a number. Most are shipped, and some fail in each way.
func order(n int) shop.Order {
	o := shop.Order{ID: fmt.Sprint("order-", n), SKU: fmt.Sprint("sku-", n%19), Quantity: 1 + n%3, Cents: 100 + n%900, Address: "1 Main St"}
	switch n % 20 {
	case 1:
		o.Quantity = 1_000_000
	case 2:
		o.Card = shop.DeclinedCard
	case 3:
		o.Address = ""
	case 4:
		o.Card = shop.SlowCard
	}
	return o
}

// PlaceOrders places orders as far as they are allowed, until ctx is done.
func PlaceOrders(ctx context.Context, pool *pgxpool.Pool) error {
	box, err := outbox.New(outbox.Config{Source: "orders"})
	if err != nil {
		return err
	}
	for pace.Sleep(ctx, 100*time.Millisecond) {
		attempt, cancel := context.WithTimeout(ctx, 30*time.Second)
		err := pgx.BeginFunc(attempt, pool, func(tx pgx.Tx) error { return placeSome(attempt, tx, box) })
		if cancel(); err != nil && ctx.Err() == nil {
			slog.WarnContext(ctx, "placing orders failed", "error", err)
			session.LeaveIfReadOnly(pool, err)
		}
	}
	return nil
}

// placeSome counts its orders in their transaction, so it need not learn whether that has committed.
func placeSome(ctx context.Context, tx pgx.Tx, box *outbox.Outbox) error {
	var from, to int
	err := tx.QueryRow(ctx, `SELECT written, least(written + 10, (SELECT entries FROM allowance), (`+endedSQL+`) + $1) FROM writer FOR UPDATE`, mostUnderWay).
		Scan(&from, &to)
	if err != nil || to <= from {
		return err
	}
	for n := from; n < to; n++ {
		if err := shop.Place(ctx, tx, box, order(n)); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, `UPDATE writer SET written = $1`, to)
	return err
}

// CheckOut runs the sagas until ctx is done.
func CheckOut(ctx context.Context, pool *pgxpool.Pool, brokers []string) error {
	return serve(ctx, pool, brokers, "orders", func(in *inbox.Inbox, box *outbox.Outbox) { shop.Checkout(in, box, ReplyTimeout) },
		shop.OrdersTopic, shop.RepliesTopic, shop.DeadlinesTopic)
}

// Fulfil runs the warehouse and the payments until ctx is done.
func Fulfil(ctx context.Context, pool *pgxpool.Pool, brokers []string, bankURL string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve(ctx, pool, brokers, "warehouse", shop.Warehouse, shop.WarehouseTopic) })
	group.Go(func() error {
		return serve(ctx, pool, brokers, "payments", func(in *inbox.Inbox, box *outbox.Outbox) {
			shop.Payments(in, box, bankAt(bankURL))
			// A call that dies with its process is made again only when its lease has ended.
			in.SetPolicy("card.charge", inbox.Policy{Timeout: ReplyTimeout + 3*time.Second})
			in.SetPolicy("card.refund", inbox.Policy{Timeout: 3 * time.Second})
		}, shop.PaymentsTopic)
	})
	return group.Wait()
}

func serve(ctx context.Context, pool *pgxpool.Pool, brokers []string, name string, register func(*inbox.Inbox, *outbox.Outbox), topics ...string) error {
	box, err := outbox.New(outbox.Config{Source: name})
	if err != nil {
		return err
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: name, Concurrency: 4})
	if err != nil {
		return err
	}
	register(in, box)
	source, err := kafka.NewSource(kafka.Config{Brokers: brokers}, kafka.SourceConfig{Topics: topics, SessionTimeout: SessionTimeout})
	if err != nil {
		return err
	}
	return in.Run(ctx, source)
}

type transfer struct {
	Key   string
	Order shop.Order
	Cents int
}

// ServeBank lets other processes use a bank.
func ServeBank(bank *shop.Bank) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var t transfer
		if err := json.NewDecoder(r.Body).Decode(&t); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		accepted, _ := bank.Transfer(r.Context(), t.Key, t.Order, t.Cents) // It never fails.
		_ = json.NewEncoder(w).Encode(accepted)
	}
}

func bankAt(url string) shop.Transfer {
	return func(ctx context.Context, key string, o shop.Order, cents int) (accepted bool, err error) {
		body, err := json.Marshal(transfer{key, o, cents})
		if err != nil {
			return false, err
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
		if err != nil {
			return false, err
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return false, err
		}
		defer response.Body.Close()
		err = json.NewDecoder(response.Body).Decode(&accepted)
		return accepted, err
	}
}
