package saga_test

import (
	"context"
	"encoding/json"
	"log"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

type Booking struct {
	ID    string
	Cents int
}

var (
	byID = event.Options[Booking]{Key: func(b Booking) string { return b.ID }}

	SeatHeld    = event.JSON("seats", "seat.held", byID)
	FreeSeat    = event.JSON("seat-commands", "seat.free", byID)
	BookingPaid = event.JSON("payments", "booking.paid", byID)
	Refund      = event.JSON("payment-commands", "booking.refund", byID)

	ctx  context.Context
	pool *pgxpool.Pool
	in   *inbox.Inbox
	box  *outbox.Outbox
)

// A seat is held for 15 minutes. A payment that comes later is refunded.
func Example() {
	booking := saga.New[Booking](in, box, "booking")
	saga.Start(booking, SeatHeld, func(s *saga.Step[Booking], b Booking) error {
		s.State = b
		saga.Compensate(s, FreeSeat, b)
		s.Await("payment")
		s.SetDeadline("payment", 15*time.Minute)
		return nil
	})
	saga.On(booking, BookingPaid, func(s *saga.Step[Booking], _ Booking) error { return s.Finish() })
	saga.OnDeadline(booking, "payment", func(s *saga.Step[Booking]) error { return s.Fail("not paid in time") })
	saga.OnLate(booking, BookingPaid, func(s *saga.Step[Booking], b Booking) error { return saga.Send(s, Refund, b) })

	err := in.Run(ctx, inbox.FromOutbox(pool, "seats", "payments", booking.Topic()))
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleFindBy() {
	type Payment struct{ ID, BookingID string }
	PaymentReceived := event.JSON("payments", "payment.received", event.Options[Payment]{Key: func(p Payment) string { return p.ID }})
	booking := saga.New[Booking](in, box, "booking")

	saga.FindBy(booking, PaymentReceived, func(p Payment) (id string, ours bool) { return p.BookingID, p.BookingID != "" })
}

func ExampleOptions() {
	saga.New(in, box, "booking", saga.Options[Booking]{
		Version: 2,
		Upgrade: func(_ int, stored []byte) (Booking, error) {
			var old struct {
				ID    string
				Euros int
			}
			err := json.Unmarshal(stored, &old)
			return Booking{ID: old.ID, Cents: 100 * old.Euros}, err
		},
	})
}
