package inbox_test

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
)

func ExampleHandleEffect() {
	type Shipped struct{ Order, Email string }
	// sendMail stands for the client of a mail provider.
	var sendMail func(ctx context.Context, idempotencyKey, address string) (mailID string, err error)

	pool, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "mail"})
	if err != nil {
		log.Fatal(err)
	}

	inbox.HandleEffect(in, "order.shipped", inbox.JSON[Shipped],
		func(ctx context.Context, m inbox.Message, s Shipped) (string, error) {
			return sendMail(ctx, m.IdempotencyKey("mail/shipped"), s.Email)
		},
		func(ctx context.Context, tx pgx.Tx, _ inbox.Message, s Shipped, mailID string) error {
			_, err := tx.Exec(ctx, `UPDATE orders SET mail_id = $2 WHERE id = $1`, s.Order, mailID)
			return err
		})
	in.SetPolicy("order.shipped", inbox.Policy{
		Timeout: 5 * time.Second, Concurrency: 5, PerSecond: 20, BreakAfter: 5, GroupBy: inbox.ByTenant,
	})
}
