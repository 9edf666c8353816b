// Package pace bounds how fast pgonce retries and how often it says so.
package pace

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Backoff returns jittered waits that double from first up to about limit.
func Backoff(first, limit time.Duration) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: first, MaxInterval: limit, Multiplier: 2, RandomizationFactor: 0.2}
}

// Sleep waits for d. It returns false as soon as ctx is done.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return true
	}
}

// Linger returns a context that ends grace after ctx does, for work in flight.
func Linger(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		Sleep(lingering, grace)
		cancel()
	})
	return lingering, func() { stop(); cancel() }
}

// Trouble remembers why something keeps failing, for readiness checks, and
// keeps the log short while it does. The zero value is healthy.
type Trouble struct {
	mu     sync.Mutex
	err    error
	logged time.Time
}

// Fail records err and reports whether to log it: at most every 30 seconds.
func (t *Trouble) Fail(err error) (log bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = err
	if time.Since(t.logged) < 30*time.Second {
		return false
	}
	t.logged = time.Now()
	return true
}

// Clear records a success and reports whether it ends a run of failures.
func (t *Trouble) Clear() (recovered bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	recovered, t.err = t.err != nil, nil
	return recovered
}

// Err returns the last failure, or nil after a success.
func (t *Trouble) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

// Signal wakes whoever waits on c, which has room for one value, and never blocks.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
