package webhook_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/webhook"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "to-billing"})
	if err != nil {
		log.Fatal(err)
	}
	billing, err := webhook.New("billing", os.Getenv("WEBHOOK_URL"), webhook.Config{Secrets: []string{os.Getenv("WEBHOOK_SECRET")}})
	if err != nil {
		log.Fatal(err)
	}
	billing.Handle(in, inbox.AnyType)
	in.SetPolicy(inbox.AnyType, inbox.Policy{Timeout: 10 * time.Second, Concurrency: 32, BreakAfter: 5})
	if err := in.Run(ctx, inbox.FromOutbox(pool, "orders")); err != nil {
		log.Fatal(err)
	}
}

// Each tenant has an endpoint of its own, and one that is down delays no other.
func ExampleEndpoint_Post() {
	var in *inbox.Inbox                        // from inbox.New
	var endpoints map[string]*webhook.Endpoint // by tenant

	inbox.HandleEffect(in, inbox.AnyType, inbox.Raw, func(ctx context.Context, m inbox.Message, _ []byte) (struct{}, error) {
		endpoint := endpoints[m.Tenant]
		if endpoint == nil {
			return struct{}{}, fmt.Errorf("tenant %q has no endpoint", m.Tenant)
		}
		return struct{}{}, endpoint.Post(ctx, m)
	}, nil)
	in.SetPolicy(inbox.AnyType, inbox.Policy{GroupBy: inbox.ByTenant, Concurrency: 5, BreakAfter: 5})
}
