// Package events is what the producer and the consumer share.
package events

import "github.com/pgonce/pgonce/event"

// Order asks for a quantity of one product.
type Order struct {
	ID       string `json:"id"`
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

// OrderPlaced announces a new order.
var OrderPlaced = event.JSON("orders", "order.placed", event.Options[Order]{
	Key:     func(o Order) string { return o.ID }, // an order's events stay in order
	OncePer: func(o Order) string { return o.ID }, // an order is placed once; an update would add its revision
})
