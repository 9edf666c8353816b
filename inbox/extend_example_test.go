package inbox_test

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
)

// A library adds its own work to an application's inbox, as package saga does.
// This one records each refund, beside whatever the application does with it.
func Example_buildingOnAnInbox() {
	auditRefunds := func(in *inbox.Inbox, keep time.Duration) {
		if keep <= 0 {
			in.ReportMistake(errors.New("the audit would keep nothing: give it a positive duration"))
		}
		in.RequireTopic("refunds", "the refunds to audit")
		consumer := in.Config().Consumer
		inbox.HandleAlso(in, "order.refunded", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
			return inbox.Queue(ctx, tx, `INSERT INTO audit (consumer, biz_id, at) VALUES ($1, $2, now())`, consumer, m.BizID)
		})
		in.AddCleanup(func(ctx context.Context, tx pgx.Tx) (int64, error) {
			tag, err := tx.Exec(ctx, `DELETE FROM audit WHERE id IN (
				SELECT id FROM audit WHERE at < now() - $1::interval LIMIT 1000 FOR UPDATE SKIP LOCKED)`, keep)
			return tag.RowsAffected(), err
		})
	}
	auditRefunds(in, 365*24*time.Hour)
}

func ExampleIdentity_DueAt() {
	inbox.Handle(in, "report.due", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		// After an outage a tick comes late, but still names the day that it was for.
		_, err := tx.Exec(ctx, `INSERT INTO reports (day) VALUES ($1)`, m.DueAt())
		return err
	})
}
