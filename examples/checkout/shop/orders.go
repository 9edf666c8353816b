package shop

import (
	"context"
	_ "embed"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

// Tables makes the tables of all three services, unless they exist.
//
//go:embed tables.sql
var Tables string

// Place writes an order, and the event that starts its saga.
func Place(ctx context.Context, tx pgx.Tx, box *outbox.Outbox, o Order) error {
	_, err := tx.Exec(ctx, `INSERT INTO checkout_order (id, quantity, cents) VALUES ($1, $2, $3)`, o.ID, o.Quantity, o.Cents)
	if err == nil {
		_, err = orderPlaced.Enqueue(ctx, tx, box, o)
	}
	return err
}

func confirm(s *step) error { return errors.Join(setStatus(s, "shipped"), s.Finish()) }

func cancel(s *step, reason string) error {
	return errors.Join(setStatus(s, "cancelled: "+reason), s.Fail(reason))
}

func setStatus(s *step, status string) error {
	return inbox.Queue(s.Context(), s.Tx(), `UPDATE checkout_order SET status = $2 WHERE id = $1`, s.ID, status)
}
