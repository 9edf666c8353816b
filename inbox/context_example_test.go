package inbox_test

import (
	"context"
	"log"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

var followUps *outbox.Outbox

func ExampleInbox_Use() {
	in.Use(func(ctx context.Context, _ pgx.Tx, messages []inbox.Message, next func(context.Context) error) error {
		began := time.Now()
		err := next(ctx)
		slog.InfoContext(ctx, "handled", "type", messages[0].Type, "messages", len(messages), "took", time.Since(began), "error", err)
		return err
	})
}

func ExampleConfig_onParked() {
	in, err := inbox.New(pool, inbox.Config{
		Consumer: "stock",
		OnParked: func(ctx context.Context, m inbox.Message, reason string) {
			slog.ErrorContext(ctx, "an order needs a person", "tenant", m.Tenant, "order", m.BizID, "reason", reason)
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	in.Ignore("order.viewed")
}

func ExampleMessage_OwnHeaders() {
	inbox.Handle(in, "order.placed", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		_, err := followUps.Enqueue(ctx, tx, outbox.Event{Topic: "stock", Type: "stock.reserved", Key: m.Key, Headers: m.OwnHeaders()})
		return err
	})
}

func ExampleCausedBy() {
	inbox.HandleBatch(in, "order.placed", inbox.Raw, func(ctx context.Context, tx pgx.Tx, messages []inbox.Message, _ [][]byte) error {
		for _, m := range messages {
			reply := outbox.Event{Topic: "stock", Type: "stock.reserved", Key: m.Key}
			if _, err := followUps.EnqueueQueued(inbox.CausedBy(ctx, m), tx, reply); err != nil {
				return err
			}
		}
		return nil
	})
}
