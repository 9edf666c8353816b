package main

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/examples/internal/events"
	"github.com/pgonce/pgonce/httponce"
)

// place stores an order with its event and its deadline in one transaction: all or none.
func (s *service) place(ctx context.Context, tx pgx.Tx, order events.Order) error {
	_, err := tx.Exec(ctx, `INSERT INTO orders (id, sku, quantity, status) VALUES ($1, $2, $3, $4)`,
		order.ID, order.SKU, order.Quantity, pending)
	if err != nil {
		return err
	}
	if _, err := events.OrderPlaced.WithTopic(s.topic).Enqueue(ctx, tx, s.outbox, order); err != nil {
		return err
	}
	// The deadline is this service's message to itself.
	_, err = events.PaymentDue.WithTopic(s.ownTopic).Enqueue(ctx, tx, s.outbox, order, event.After(s.payWithin))
	return err
}

// postOrder runs in the guard's transaction, which commits before the answer is
// sent. With an Idempotency-Key, a repeat gets that answer and does not get here.
func (s *service) postOrder(w http.ResponseWriter, r *http.Request) error {
	var request struct {
		SKU      string `json:"sku"`
		Quantity int64  `json:"quantity"`
	}
	if err := app.Read(w, r, &request); err != nil {
		return err
	}
	order := events.Order{ID: ulid.Make().String(), SKU: request.SKU, Quantity: request.Quantity}
	if err := order.Validate(); err != nil {
		return app.Fail(http.StatusBadRequest, err.Error())
	}
	if err := s.place(r.Context(), httponce.Tx(r.Context()), order); err != nil {
		return err
	}
	w.Header().Set("Location", "/orders/"+order.ID)
	return app.Respond(w, http.StatusCreated, map[string]string{"id": order.ID, "status": pending})
}

var errNoOrder = app.Fail(http.StatusNotFound, "no such order: use the id that POST /orders gave")

func (s *service) getOrder(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	if !events.IsName(id) {
		return errNoOrder
	}
	var order struct {
		events.Order
		Status string `json:"status"`
	}
	err := s.pool.QueryRow(r.Context(), `SELECT id, sku, quantity, status FROM orders WHERE id = $1`, strings.ToUpper(id)).
		Scan(&order.ID, &order.SKU, &order.Quantity, &order.Status)
	if errors.Is(err, pgx.ErrNoRows) {
		return errNoOrder
	} else if err != nil {
		return err
	}
	return app.Respond(w, http.StatusOK, order)
}
