package httponce

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/session"
)

// A sweep can delete several times what was written since the last one, so
// cleanup keeps up at any rate and works off a backlog.
const (
	sweepRows     = 250
	sweepEvery    = 50 // writes
	sweepInterval = time.Minute
	sweepTimeout  = 2 * time.Second
)

type sweepClock struct {
	mu     sync.Mutex
	writes int
	last   time.Time
}

// due counts a write, and reports whether its request is the one to sweep.
func (c *sweepClock) due() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writes++; c.writes < sweepEvery && time.Since(c.last) < sweepInterval {
		return false
	}
	c.writes, c.last = 0, time.Now()
	return true
}

// sweep deletes one batch of what has expired, if it is time to. It follows a
// committed write on that write's connection, so a busy pool cannot starve it.
// Expiry itself does not depend on it.
func (g *Guard) sweep(ctx context.Context, l *lent.Loan) {
	if !g.sweeps.due() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sweepTimeout)
	defer cancel()
	var trip pgx.Batch
	trip.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	trip.Queue(session.Pin)
	trip.Queue(g.sql.sweep, sweepRows)
	trip.Queue(`COMMIT`)
	if err := l.Send(ctx, &trip); err != nil {
		g.cfg.Logger.WarnContext(ctx, "cannot delete expired responses and tokens", "error", err)
	}
}
