package main

import (
	"context"
	"net/http"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/machine"
)

// An order's statuses.
const (
	pending   = "pending"
	confirmed = "confirmed"
	rejected  = "rejected"
	paid      = "paid"
	cancelled = "cancelled"
)

var lifeCycle = machine.Config{
	Table:   "orders",
	History: true,
	Transitions: map[string][]string{
		pending:   {confirmed, rejected, cancelled},
		confirmed: {paid, cancelled},
	},
}

// payOrder needs no idempotency key: a repeat finds the order already paid.
func (s *service) payOrder(w http.ResponseWriter, r *http.Request) error {
	ctx, id := r.Context(), strings.ToUpper(r.PathValue("id"))
	if !events.IsName(r.PathValue("id")) {
		return errNoOrder
	}
	var move machine.Result
	err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) (err error) {
		move, err = s.finish(ctx, tx, id, paid)
		return err
	})
	switch {
	case err != nil:
		return err
	case move.Outcome == machine.NoSuchRow:
		return errNoOrder
	case move.Outcome == machine.NotAllowed:
		return app.Fail(http.StatusConflict, "the order is "+move.From+": only a confirmed one can be paid")
	}
	return app.Respond(w, http.StatusOK, map[string]string{"id": id, "status": paid})
}

// finish moves an order to a last status and withdraws its deadline. Where that
// has gone out already, the machine will refuse the cancellation.
func (s *service) finish(ctx context.Context, tx pgx.Tx, id, status string) (machine.Result, error) {
	move, err := s.orders.Move(ctx, tx, id, status)
	if move.Outcome == machine.Applied {
		_, err = events.PaymentDue.Cancel(ctx, tx, s.outbox, events.Order{ID: id})
	}
	return move, err
}

func (s *service) reject(ctx context.Context, tx pgx.Tx, _ inbox.Message, order events.Order) error {
	_, err := s.finish(ctx, tx, order.ID, rejected)
	return err
}

// The reservation and the deadline may come in either order. The machine runs
// them in turn, and the second sees the first and gives the stock back.

func (s *service) confirm(ctx context.Context, tx pgx.Tx, _ inbox.Message, order events.Order) error {
	move, err := s.orders.Move(ctx, tx, order.ID, confirmed)
	if err != nil || move.From != cancelled {
		return err
	}
	return s.returnStock(ctx, tx, order)
}

func (s *service) cancel(ctx context.Context, tx pgx.Tx, _ inbox.Message, order events.Order) error {
	move, err := s.orders.Move(ctx, tx, order.ID, cancelled)
	if err != nil || move.From != confirmed {
		return err
	}
	return s.returnStock(ctx, tx, order)
}

func (s *service) returnStock(ctx context.Context, tx pgx.Tx, order events.Order) error {
	_, err := events.ReservationCancelled.WithTopic(s.topic).Enqueue(ctx, tx, s.outbox, order)
	return err
}
