package inbox

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

// silentAfter is how long PostgreSQL may leave a statement unanswered before Ready says so.
const silentAfter = 5 * time.Second

// health is what Ready reports. It logs each kind of trouble at most every 30 seconds.
type health struct {
	log      *slog.Logger
	stopping <-chan struct{}
	// waiting has each worker's wait for PostgreSQL.
	waiting []stopwatch

	poll, work, caps             pace.Trouble
	polledAt, failedAt, cappedAt atomic.Pointer[time.Time]
}

func (h *health) check() error {
	select {
	case <-h.stopping:
		return errStopping
	default:
	}
	if err := h.poll.Err(); err != nil {
		return fmt.Errorf("PostgreSQL: %w", err)
	}
	switch at := h.polledAt.Load(); {
	case at == nil:
		return errors.New("connecting to PostgreSQL")
	case time.Since(*at) > silentAfter:
		return fmt.Errorf("PostgreSQL has not answered for %s, or the pool has no free connection", time.Since(*at).Round(time.Second))
	}
	for i := range h.waiting {
		if waited := h.waiting[i].elapsed(); waited > silentAfter {
			return fmt.Errorf("a transaction has waited %s for PostgreSQL: its connection is silent, or another instance has its claim", waited.Round(time.Second))
		}
	}
	// Trouble that has not come back went away with its message.
	if err := h.work.Err(); err != nil && within(&h.failedAt, statementTimeout+silentAfter) {
		return fmt.Errorf("PostgreSQL: %w", err)
	}
	if within(&h.cappedAt, limitLasts) {
		return h.caps.Err()
	}
	return nil
}

// stopwatch times one wait, for another goroutine to read.
type stopwatch struct{ since atomic.Pointer[time.Time] }

func (s *stopwatch) start() { s.since.Store(new(time.Now())) }
func (s *stopwatch) stop()  { s.since.Store(nil) }

func (s *stopwatch) elapsed() time.Duration {
	if since := s.since.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func within(at *atomic.Pointer[time.Time], d time.Duration) bool {
	t := at.Load()
	return t != nil && time.Since(*t) < d
}

func (h *health) polled(err error) {
	if err != nil {
		if h.poll.Fail(err) {
			h.log.Warn("cannot reach the inbox's tables; retrying", "error", describe(err))
		}
		return
	}
	h.polledAt.Store(new(time.Now()))
	if h.poll.Clear() {
		h.log.Info("the inbox's tables can be reached again")
	}
}

func (h *health) workFailed(err error) {
	if h.work.Fail(err) {
		h.log.Warn("a transaction failed for want of PostgreSQL; retrying at no cost in attempts", "error", describe(err))
	}
	h.failedAt.Store(new(time.Now()))
}

func (h *health) workSucceeded() {
	if h.failedAt.Load() != nil {
		h.failedAt.Store(nil)
	}
}

func (h *health) capped(why error) {
	if h.caps.Fail(why) {
		h.log.Error("consumption is paused at a cap", "error", why.Error())
	}
	h.cappedAt.Store(new(time.Now()))
}
