package relay

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// The active relay pings the brokers every pingEvery, and every recheckEvery while one fails.
	pingEvery    = 2 * time.Second
	recheckEvery = time.Second
	pingTimeout  = 3 * time.Second
	// takeOverAfter is how long a standby must reach more brokers than the active
	// relay. When an outage ends for both, the standby may notice first. The active
	// relay's report follows within pingTimeout + recheckEvery + reportEvery, which is less.
	takeOverAfter = 6 * time.Second
)

// ping returns how many brokers answer, and the errors of the others.
func (r *Relay) ping(ctx context.Context) (reached int, failed map[string]error) {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	failed = map[string]error{}
	for broker, err := range r.cluster.PingBrokers(ctx) {
		if err == nil {
			reached++
		} else {
			failed[broker] = err
		}
	}
	return reached, failed
}

// watchBrokers keeps the brokers that do not answer the active relay among its troubles.
func (t *term) watchBrokers(ctx context.Context) error {
	for wait := time.Duration(0); t.cluster != nil && pace.Sleep(ctx, wait); {
		began := time.Now()
		reached, failed := t.ping(ctx)
		if ctx.Err() == nil {
			t.troubles.setBrokers(reached, failed, began)
		}
		if wait = pingEvery; len(failed) > 0 {
			wait = recheckEvery
		}
	}
	return nil
}

// watchActiveRelay takes the lease from an active relay that reaches fewer brokers
// than this one. Run then finds that the lease is its own.
//
// Errors are left to Run, which meets the same ones, or to the active relay, which
// logs that it may not use outbox_report.
func (r *Relay) watchActiveRelay(ctx context.Context, cutOffTerm func(context.Context, string) (int64, int, error)) {
	var betterSince time.Time
	var betterThan int64 // a term
	for r.cluster != nil && pace.Sleep(ctx, recheckEvery) {
		if r.Active() || !r.started.Load() {
			betterThan = 0
			continue
		}
		term, theirs, err := cutOffTerm(ctx, r.holder)
		if err != nil || term == 0 {
			betterThan = 0
			continue
		}
		switch ours, _ := r.ping(ctx); {
		case ours <= theirs:
			betterThan = 0
		case betterThan != term:
			betterThan, betterSince = term, time.Now()
		case time.Since(betterSince) >= takeOverAfter:
			if taken, _ := r.store.TakeOver(ctx, r.holder, r.leaseTime, term, ours); taken {
				r.log.Warn("taking the lease from a relay that reaches fewer brokers", "brokers_reached", ours, "by_the_other", theirs)
			}
		}
	}
}
