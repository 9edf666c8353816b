package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/examples/internal/events"
)

// sweeper looks for orders that are stuck in pending, as they are when the broker
// has lost their event, and has that event sent again. The copy keeps its
// identity, so it is harmless where the first was only slow, and every replica
// may sweep.
type sweeper struct {
	pool       *pgxpool.Pool
	stockDB    *pgxpool.Pool // optional
	admin      *admin.Admin
	log        *slog.Logger
	stuckAfter time.Duration
}

func newSweeper(a *app.App, o options) (s *sweeper, err error) {
	s = &sweeper{pool: a.Pool, log: a.Log, stuckAfter: o.stuckAfter}
	config := admin.Config{Logger: a.Log}
	if o.stockDatabaseURL != "" {
		if s.stockDB, err = app.OpenPool(context.Background(), "STOCK_DATABASE_URL", o.stockDatabaseURL, ""); err != nil {
			return nil, err
		}
		config.Consumers = []admin.Database{{Pool: s.stockDB}}
	}
	s.admin, err = admin.New(a.Pool, config)
	return s, err
}

func (s *sweeper) run(ctx context.Context) {
	if s.stockDB != nil {
		defer s.stockDB.Close()
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(s.stuckAfter):
		}
		if err := s.sweep(ctx); err != nil && ctx.Err() == nil {
			s.log.Error("the sweep failed, and will run again", "error", err)
		}
	}
}

const findStuck = `
	SELECT id, created_at FROM orders
	WHERE status = 'pending' AND created_at < now() - make_interval(secs => $1)
	ORDER BY created_at LIMIT 1000`

type stuckOrder struct {
	ID        string
	CreatedAt time.Time
}

func (s *sweeper) sweep(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	rows, err := s.pool.Query(ctx, findStuck, s.stuckAfter.Seconds())
	if err != nil {
		return err
	}
	stuck, err := pgx.CollectRows(rows, pgx.RowToStructByPos[stuckOrder])
	if err != nil || len(stuck) == 0 {
		return err
	}
	s.log.Warn("orders are stuck in pending", "count", len(stuck), "oldest", stuck[0].ID)
	if s.stockDB != nil {
		return s.reconcile(ctx, stuck[0].CreatedAt)
	}
	// Replay takes only what has been published, so nothing piles up while Kafka is down.
	for _, order := range stuck {
		placed := admin.Selector{Type: events.OrderPlaced.Type(), BizID: order.ID}
		if _, err := s.admin.Replay(ctx, admin.ReplayOptions{Selector: placed}); err != nil {
			return err
		}
	}
	return nil
}

// reconcile need not guess. It reads the stock service's inbox, and sends again
// only what has not arrived there.
func (s *sweeper) reconcile(ctx context.Context, since time.Time) error {
	report, err := s.admin.Reconcile(ctx, admin.ReconcileOptions{
		Consumer: "stock-service", Since: since, Grace: s.stuckAfter, Repair: true,
		// A compensation of your own would go here.
		OnMissing: func(_ context.Context, m admin.Message) error {
			s.log.Warn("the stock service has not got an event", "type", m.Type, "order", m.BizID)
			return nil
		},
	})
	if err == nil {
		s.log.Info("reconciled", "report", report)
	}
	return err
}
