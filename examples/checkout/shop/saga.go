package shop

import (
	"time"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

type step = saga.Step[Order]

// Checkout reserves, charges and ships. If a service refuses, or does not answer in
// time, all that has succeeded is undone.
func Checkout(in *inbox.Inbox, box *outbox.Outbox, timeout time.Duration) {
	checkout := saga.New(in, box, "checkout", saga.Options[Order]{Topic: DeadlinesTopic})
	ask := func(s *step, command event.Kind[Order], reply string) error {
		s.Await(reply)
		s.SetDeadline("reply", timeout)
		return saga.Send(s, command, s.State)
	}

	saga.Start(checkout, orderPlaced, func(s *step, o Order) error {
		s.State = o
		return ask(s, reserveStock, "stock")
	})
	saga.On(checkout, stockReserved, func(s *step, o Order) error {
		saga.Compensate(s, releaseStock, o)
		return ask(s, chargeCard, "payment")
	})
	saga.On(checkout, cardCharged, func(s *step, o Order) error {
		saga.Compensate(s, refundCard, o)
		return ask(s, shipParcel, "shipment")
	})
	saga.On(checkout, parcelShipped, func(s *step, _ Order) error { return confirm(s) })
	saga.On(checkout, orderRefused, func(s *step, o Order) error { return cancel(s, o.Refusal) })
	saga.OnDeadline(checkout, "reply", func(s *step) error { return cancel(s, "timed out") })

	// A service may still succeed after the deadline has failed the saga.
	saga.OnLate(checkout, stockReserved, func(s *step, o Order) error { return saga.Send(s, releaseStock, o) })
	saga.OnLate(checkout, cardCharged, func(s *step, o Order) error { return saga.Send(s, refundCard, o) })
	saga.OnLate(checkout, parcelShipped, func(s *step, o Order) error { return saga.Send(s, recallParcel, o) })
	saga.OnLate(checkout, orderRefused, func(*step, Order) error { return nil }) // nothing to undo
}
