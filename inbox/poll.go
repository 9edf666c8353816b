package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	pollEvery   = time.Second
	pollSpacing = 100 * time.Millisecond
)

// keepPolling gives turns to the keys whose oldest row in inbox_aside is due.
func (r *run) keepPolling(ctx context.Context, wait time.Duration) {
	for pace.Sleep(ctx, pollSpacing) {
		select {
		case <-ctx.Done():
			return
		case <-r.pollWanted:
		case <-time.After(wait - pollSpacing):
		}
		var err error
		if wait, err = r.poll(ctx); ctx.Err() == nil && !isConflict(err) {
			r.health.polled(err)
		}
	}
}

func (r *run) pollSoon() {
	select {
	case r.pollWanted <- struct{}{}:
	default:
	}
}

// poll returns how long the next one may wait.
func (r *run) poll(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	p, err := r.in.store.Poll(ctx)
	if err != nil {
		return pollEvery, err
	}
	r.intercepts.Store(&p.Intercepts)
	r.tooManyKeys.Store(p.FailingKeys >= r.in.cfg.MaxFailingKeys)
	r.dispatcher.addDue(p.Due)
	return min(pollEvery, p.NextDue), nil
}
