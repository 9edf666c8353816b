package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

const (
	pollEvery   = time.Second
	pollSpacing = 100 * time.Millisecond
	// mostDueKeys bounds the keys that wait in memory for their rows to be run.
	mostDueKeys = 10_000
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
	pace.Signal(r.pollWanted)
}

// poll returns how long the next one may wait.
func (r *run) poll(ctx context.Context) (time.Duration, error) {
	r.polling.Lock()
	defer r.polling.Unlock()
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	dueKeys := r.dispatcher.dueKeys()
	p, err := r.in.store.Poll(ctx, &r.pollCursor, dueKeys < mostDueKeys, r.limits.reached())
	if err != nil {
		return pollEvery, err
	}
	r.clockOffset.Store(int64(time.Until(p.Now)))
	r.intercepts.Store(&p.Intercepts)
	r.setPauses(ctx, p.Paused)
	// There is no hurry for the next page if the workers have plenty, or had all of this one.
	if known := r.dispatcher.addDue(p.Due); p.More && known < inboxstore.PageSize && dueKeys < mostDueKeys/2 {
		return 0, nil
	}
	return min(pollEvery, p.NextDue), nil
}

// databaseTime is the time by the database's clock, which all instances agree on.
func (r *run) databaseTime() time.Time { return time.Now().Add(time.Duration(r.clockOffset.Load())) }
