// Package events is the contract between the two services.
package events

import (
	"errors"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/pgonce/pgonce/event"
)

// The events, on their default topics. The stock service reads "orders", and the order service "stock".
var (
	OrderPlaced   = event.JSON("orders", "order.placed", oncePerOrder)
	StockReserved = event.JSON("stock", "stock.reserved", oncePerOrder)
	StockRejected = event.JSON("stock", "stock.rejected", oncePerOrder)
	// PaymentDue is scheduled by the order service, for itself.
	PaymentDue = event.JSON("stock", "order.payment_due", oncePerOrder)
	// ReservationCancelled gives back what StockReserved took.
	ReservationCancelled = event.JSON("orders", "reservation.cancelled", oncePerOrder)
)

// The key keeps one order's events in order on their topic, whatever their types.
// Each of them happens once in an order's life, so a second one is a duplicate.
var oncePerOrder = event.Options[Order]{Key: orderID, OncePer: orderID}

func orderID(o Order) string { return o.ID }

// Order asks for a quantity of one product.
type Order struct {
	ID       string `json:"id"`
	SKU      string `json:"sku"`
	Quantity int64  `json:"quantity"`
}

// Validate names the field that is wrong, if any is. It runs in the consumer too,
// since anyone may write to a topic: a negative quantity would make stock from nothing.
func (o Order) Validate() error {
	switch {
	case !IsName(o.ID):
		return errors.New("id must be 1 to 64 printable characters")
	case !IsName(o.SKU):
		return ErrBadSKU
	case o.Quantity < 1:
		return errors.New("quantity must be 1 or more")
	}
	return nil
}

// ErrBadSKU explains a SKU that IsName refuses.
var ErrBadSKU = errors.New("sku must be 1 to 64 printable characters")

// IsName reports whether s can be an order's ID or a SKU. It keeps out what a
// text column cannot hold.
func IsName(s string) bool {
	return strings.TrimSpace(s) != "" && utf8.ValidString(s) && utf8.RuneCountInString(s) <= 64 &&
		!strings.ContainsFunc(s, unicode.IsControl)
}
