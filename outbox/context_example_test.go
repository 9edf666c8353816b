package outbox_test

import (
	"context"
	"errors"
	"log"

	"github.com/pgonce/pgonce/outbox"
)

func ExampleWithTenant() {
	ctx = outbox.WithTenant(ctx, "acme") // once, as in your HTTP middleware
	_, err := box.Enqueue(ctx, tx, outbox.Event{Topic: "invoices", Type: "invoice.issued", BizID: "1001"})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleOutbox_OnEnqueue() {
	box.OnEnqueue(func(_ context.Context, event *outbox.Event) error {
		if event.Tenant == "" {
			return errors.New("every event of billing needs a tenant")
		}
		event.Headers["region"] = "eu"
		return nil
	})
}
