// Package tenants is a consumer whose handlers never mention a tenant. One
// middleware tells PostgreSQL whose message is being handled, and row-level
// security (schema.sql) keeps each statement to that tenant's rows.
package tenants

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
)

// Invoice is the payload of both events. Its number is unique only within its tenant.
type Invoice struct {
	Number string `json:"number"`
	Cents  int64  `json:"cents"`
}

// Register adds the middleware and the handlers.
func Register(in *inbox.Inbox) {
	in.Use(setTenant)
	inbox.Handle(in, "invoice.issued", inbox.JSON[Invoice], issue)
	inbox.HandleBatch(in, "invoice.paid", inbox.JSON[Invoice], markPaid)
}

func setTenant(ctx context.Context, tx pgx.Tx, messages []inbox.Message, next func(context.Context) error) error {
	tenant := messages[0].Tenant // A batch has one tenant.
	if tenant == "" {
		return inbox.Permanent(errors.New("the event has no tenant"))
	}
	if _, err := tx.Exec(ctx, `SELECT set_config('app.tenant', $1, true)`, tenant); err != nil {
		return err
	}
	return next(ctx)
}

func issue(ctx context.Context, tx pgx.Tx, _ inbox.Message, invoice Invoice) error {
	_, err := tx.Exec(ctx, `INSERT INTO invoices (number, cents) VALUES ($1, $2)`, invoice.Number, invoice.Cents)
	return err
}

func markPaid(ctx context.Context, tx pgx.Tx, _ []inbox.Message, invoices []Invoice) error {
	numbers := make([]string, len(invoices))
	for i, invoice := range invoices {
		numbers[i] = invoice.Number
	}
	_, err := tx.Exec(ctx, `UPDATE invoices SET paid = true WHERE number = ANY ($1)`, numbers)
	return err
}
