package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http/httptest"
	"regexp"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/checkout/shop"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// In this mode a run takes the shop of examples/checkout through the same faults, and
// each of its messages is an order. The producer's database has the orders and their
// sagas, and the consumer's has the warehouse and the payments, with a relay of its own.
const checkoutMode = "checkout"

const (
	minCheckouts      = 100
	checkoutsPerRound = 5000
	// shopConsumers counts two instances for each database, and the relay of the replies.
	shopConsumers = 5
)

// notForCheckout matches the faults that read the usual workload's topic. Most of them also
// lose commits, after which a warehouse may rightly answer otherwise than it did before.
var notForCheckout = regexp.MustCompile(`consumer's (standby away|asynchronous|database restored)|unclean`)

// suitsCheckout also rules out the faults that write entries of the usual workload.
func suitsCheckout(f fault) bool { return f.entries == 0 && !notForCheckout.MatchString(f.name) }

// hirer adds a member to a team.
type hirer func(team *[]*member, name string, at *site, path string, args ...string) error

// openShop makes the shop's tables, topics and bank, and prepares its members.
func (w *world) openShop(ctx context.Context, self string, add hirer) (err error) {
	w.bank = &shop.Bank{Slowness: workload.ReplyTimeout + time.Second}
	// The bank is another company's, so no fault strikes it.
	bank := httptest.NewServer(workload.ServeBank(w.bank))
	w.closers = append(w.closers, func() error { bank.Close(); return nil })
	err = w.db.CreateShop(ctx)
	for _, topic := range []string{shop.OrdersTopic, shop.WarehouseTopic, shop.PaymentsTopic, shop.RepliesTopic, shop.DeadlinesTopic} {
		err = errors.Join(err, stack.CreateTopic(ctx, w.kafka.DirectBrokers(), topic, brokerCount, nil))
	}
	for i := range workload.Producers {
		err = errors.Join(err, add(&w.producers, fmt.Sprint("customer-", i), w.producerSite, self, "place"))
	}
	for i := range 2 {
		err = errors.Join(err,
			add(&w.consumers, fmt.Sprint("orders-", i), w.producerSite, self, "check-out"),
			add(&w.consumers, fmt.Sprint("fulfilment-", i), w.consumerSite, self, "fulfil", "--bank", bank.URL))
	}
	// It has no standby, and shares the consumers' faults. While it is away, replies come late.
	return errors.Join(err, add(&w.consumers, "replies", w.consumerSite, w.relayPath, "run", "--name", "replies"))
}

// drainShop waits until every event has been applied, and none is left to cause another.
func (r *run) drainShop(ctx context.Context) error {
	if err := stopAll(r.producers); err != nil {
		return err
	}
	err := r.until(ctx, "every event is applied", func(ctx context.Context) error {
		// Claims and events only grow, and an event is written with its cause's claim or
		// with that cause's leaving inbox_aside. So in this order, no event can slip through.
		var counts [4]int64
		for i, table := range []string{"inbox", "inbox_aside", "outbox_scheduled", "outbox"} {
			for _, db := range []*pgxpool.Pool{r.db.Producer, r.db.Consumer} {
				var n int64
				if err := db.QueryRow(ctx, `SELECT count(*) FROM pgonce.`+table).Scan(&n); err != nil {
					return err
				}
				counts[i] += n
			}
		}
		if claimed, aside, scheduled, events := counts[0], counts[1], counts[2], counts[3]; claimed != events || aside+scheduled > 0 {
			return fmt.Errorf("%d of %d are claimed, %d are aside and %d scheduled", claimed, events, aside, scheduled)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return stopAll(slices.Concat(r.relays, r.consumers))
}

// shopReport is what a run of checkouts did and found.
type shopReport struct {
	options
	faults map[string]int64
	// orders counts them by status, and entries the sagas' history by what happened.
	orders, entries map[string]int
	// open counts the sagas that have not ended.
	open int
	// unbalanced is the audit's error.
	unbalanced error
}

func (r *run) concludeShop(ctx context.Context) (err error) {
	rep := shopReport{options: r.options}
	rep.orders, rep.unbalanced = shop.Audit(ctx, r.db.Producer, r.db.Consumer, r.bank, "")
	if rep.faults, err = r.tally.Sums(); err != nil {
		return err
	}
	err = r.db.Producer.QueryRow(ctx, `
		SELECT (SELECT count(*) FROM pgonce.saga WHERE ended_at IS NULL), coalesce(jsonb_object_agg(what, n), '{}')
		FROM (SELECT entry ->> 'what' AS what, count(*) AS n FROM pgonce.saga, unnest(history) AS entry GROUP BY 1) AS counts`).
		Scan(&rep.open, &rep.entries)
	if err != nil {
		return err
	}
	rep.print(r.out, time.Since(r.began))
	return rep.verdict()
}

// verdict fails a run with a defect, and one that did not test what it claims to.
func (r shopReport) verdict() error {
	var d demands
	var placed int64
	for _, n := range r.orders {
		placed += int64(n)
	}
	d.demand(placed == r.messages, "%d orders were placed, not %d", placed, r.messages)
	d.demand(r.open == 0, "%d sagas have not ended", r.open)
	d.demand(r.entries["unhandled"]+r.entries["early"] == 0, "an event came that no order has caused, or came twice")
	for _, status := range []string{"shipped", "cancelled: out of stock", "cancelled: card declined", "cancelled: no address", "cancelled: timed out"} {
		d.demand(r.orders[status] > 0, "no order is %s", status)
	}
	d.demand(r.entries["late"] > 0, "no reply came late")
	for _, name := range r.faultNames() {
		d.demand(r.faults[name] > 0, "a fault never happened: %s", name)
	}
	return errors.Join(r.unbalanced, d.unmet)
}

func (r shopReport) print(out io.Writer, elapsed time.Duration) {
	p := printer{out}
	p.heading("Faults injected")
	for _, name := range r.faultNames() {
		p.line(name, r.faults[name], "")
	}
	section := func(heading string, counts map[string]int) {
		p.heading(heading)
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			p.line(name, int64(counts[name]), "")
		}
	}
	section("Orders", r.orders)
	section("The sagas' history", r.entries)
	if r.unbalanced == nil {
		p.heading("Each order is shipped or fully compensated, and money and stock balance")
	}
	p.heading(fmt.Sprintf("Seed %d, mode %s, %s elapsed", r.seed, r.mode, elapsed.Round(time.Second)))
}
