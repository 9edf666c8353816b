package event_test

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"log"
	"math"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

// What an application has at hand.
var (
	ctx   = context.Background()
	tx    pgx.Tx
	box   *outbox.Outbox
	in    *inbox.Inbox
	order Order
)

type Order struct {
	ID       string `json:"id"`
	Revision int    `json:"revision"`
	Cents    int64  `json:"cents"`
}

func (o Order) Validate() error {
	if o.Cents <= 0 {
		return errors.New("cents must be 1 or more")
	}
	return nil
}

func orderID(o Order) string { return o.ID }

var OrderPlaced = event.JSON("orders", "order.placed", event.Options[Order]{Key: orderID, OncePer: orderID})

var OrderUpdated = event.JSON("orders", "order.updated", event.Options[Order]{
	Key:     orderID,
	OncePer: func(o Order) string { return fmt.Sprintf("%s/%d", o.ID, o.Revision) },
})

var (
	InvoiceDue  = event.JSON("invoices", "invoice.due", event.Options[Order]{Key: orderID})
	OrderUnpaid = event.JSON("orders", "order.unpaid", event.Options[Order]{Key: orderID, OncePer: orderID})
)

func Example() {
	// The producer, in the transaction that stores the order:
	if _, err := OrderPlaced.Enqueue(ctx, tx, box, order); err != nil {
		log.Fatal(err)
	}

	// A consumer:
	OrderPlaced.Handle(in, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order) error {
		_, err := InvoiceDue.Enqueue(ctx, tx, box, o)
		return err
	})
}

func ExampleOptions_oncePer() {
	for revision := range 2 {
		e, err := OrderUpdated.Event(ctx, Order{ID: "order-1", Revision: revision, Cents: 500})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(e.Key, e.BizID)
	}
	// Output:
	// order-1 order-1/0
	// order-1 order-1/1
}

func ExampleKind_HandleBatch() {
	OrderPlaced.HandleBatch(in, func(ctx context.Context, tx pgx.Tx, messages []inbox.Message, orders []Order) (err error) {
		invoices := make([]outbox.Event, len(orders))
		for i, m := range messages {
			if invoices[i], err = InvoiceDue.Event(inbox.CausedBy(ctx, m), orders[i]); err != nil {
				return err
			}
		}
		_, err = box.EnqueueMany(ctx, tx, invoices)
		return err
	})
}

func ExampleKind_Cancel() {
	if _, err := OrderUnpaid.Enqueue(ctx, tx, box, order, event.After(30*time.Minute)); err != nil {
		log.Fatal(err)
	}

	// Later, in the transaction that records the payment:
	inTime, err := OrderUnpaid.Cancel(ctx, tx, box, Order{ID: order.ID})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(inTime)
}

// charge stands for a payment provider's client.
var charge func(ctx context.Context, idempotencyKey string, cents int64) (receipt string, err error)

func ExampleHandleEffect() {
	event.HandleEffect(in, InvoiceDue,
		func(ctx context.Context, m inbox.Message, o Order) (receipt string, err error) {
			return charge(ctx, m.IdempotencyKey("billing/charge"), o.Cents)
		},
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, o Order, receipt string) error {
			_, err := tx.Exec(ctx, `INSERT INTO payments VALUES ($1, $2)`, o.ID, receipt)
			return err
		})
	in.SetPolicy(InvoiceDue.Type(), inbox.Policy{Timeout: 5 * time.Second, PerSecond: 20})
}

func ExampleSendOption() {
	inEurope := func(e *outbox.Event) { e.Headers = map[string]string{"region": "eu"} }
	if _, err := OrderPlaced.Enqueue(ctx, tx, box, order, inEurope); err != nil {
		log.Fatal(err)
	}
}

func ExampleFrom() {
	type OrderV1 struct {
		ID    string  `json:"id"`
		Total float64 `json:"total"`
	}
	var orderPlacedV1 = event.JSON("orders", "order.placed", event.Options[OrderV1]{})

	var OrderPlaced = event.JSON("orders", "order.placed", event.Options[Order]{
		Key: orderID, OncePer: orderID,
		Version: 2,
		Upgrade: event.From(orderPlacedV1, func(old OrderV1) (Order, error) {
			return Order{ID: old.ID, Cents: int64(math.Round(old.Total * 100))}, nil
		}),
	})

	fmt.Println(OrderPlaced.Decode(inbox.Message{
		Identity: inbox.Identity{Type: "order.placed"},
		Payload:  []byte(`{"id": "order-1", "total": 19.99}`),
	}))
	// Output: {order-1 0 1999} <nil>
}

func ExampleKind_Recur() {
	monthly := outbox.Recurrence{Cron: "0 6 1 * *", TimeZone: "Europe/Berlin"}
	if err := InvoiceDue.Recur(ctx, tx, box, order.ID, order, monthly); err != nil {
		log.Fatal(err)
	}
}

func ExampleKind_StopRecurring() {
	found, err := InvoiceDue.StopRecurring(ctx, tx, box, order.ID)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(found)
}

func ExampleAt() {
	newYear := time.Date(2031, time.January, 1, 0, 0, 0, 0, time.UTC)
	if _, err := InvoiceDue.Enqueue(ctx, tx, box, order, event.At(newYear)); err != nil {
		log.Fatal(err)
	}
}

func ExampleNew() {
	asXML := event.Codec[Order]{
		ContentType: "application/xml",
		Encode:      func(o Order) ([]byte, error) { return xml.Marshal(o) },
		Decode: func(payload []byte) (o Order, err error) {
			err = xml.Unmarshal(payload, &o)
			return o, err
		},
	}
	e, err := event.New("orders", "order.exported", asXML, event.Options[Order]{Key: orderID}).Event(ctx, Order{ID: "order-1", Cents: 500})
	fmt.Println(string(e.Payload), err)
	// Output: <Order><ID>order-1</ID><Revision>0</Revision><Cents>500</Cents></Order> <nil>
}
