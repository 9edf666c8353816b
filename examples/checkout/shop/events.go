// Package shop is a checkout across three services: orders, a warehouse and
// payments. Start with saga.go. Each service could have a database of its own.
package shop

import (
	"fmt"

	"github.com/pgonce/pgonce/event"
)

// The topics. Each service reads one, and orders also reads the replies.
const (
	OrdersTopic    = "checkout.orders"
	WarehouseTopic = "checkout.warehouse"
	PaymentsTopic  = "checkout.payments"
	RepliesTopic   = "checkout.replies"
	DeadlinesTopic = "checkout.deadlines"
)

// Order is the saga's state. To keep the example short, it is also every event's payload.
type Order struct {
	ID       string `json:"id"`
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
	Cents    int    `json:"cents"`
	Card     string `json:"card"`
	Address  string `json:"address"`
	// Refusal says why a service has refused.
	Refusal string `json:"refusal,omitempty"`
}

// Validate runs when an event is enqueued, and again before it is handled.
func (o Order) Validate() error {
	if o.Quantity < 1 || o.Cents < 1 {
		return fmt.Errorf("the quantity is %d and the price is %d cents: both must be at least 1", o.Quantity, o.Cents)
	}
	return nil
}

// Every event has the order's ID as its key, by which the saga is found. A command
// and the one that undoes it share a topic, so they cannot overtake each other.
var (
	orderPlaced = declare(OrdersTopic, "order.placed")

	reserveStock = declare(WarehouseTopic, "stock.reserve")
	releaseStock = declare(WarehouseTopic, "stock.release")
	shipParcel   = declare(WarehouseTopic, "parcel.ship")
	recallParcel = declare(WarehouseTopic, "parcel.recall")
	chargeCard   = declare(PaymentsTopic, "card.charge")
	refundCard   = declare(PaymentsTopic, "card.refund")

	stockReserved = declare(RepliesTopic, "stock.reserved")
	cardCharged   = declare(RepliesTopic, "card.charged")
	parcelShipped = declare(RepliesTopic, "parcel.shipped")
	orderRefused  = declare(RepliesTopic, "order.refused")
)

func declare(topic, typ string) event.Kind[Order] {
	return event.JSON(topic, typ, event.Options[Order]{Key: func(o Order) string { return o.ID }})
}
