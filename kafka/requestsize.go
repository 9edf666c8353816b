package kafka

import (
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// A broker's first request is small, as nothing is known yet of the link or the quota.
	firstRequestBytes    = 256 << 10
	smallestRequestBytes = 8 << 10
	largestRequestBytes  = 8 << 20
	// requestTime is how long a full request should take, with the pause that a
	// quota imposes after it. Several fit into the 30 seconds that the relay gives a call.
	requestTime = 8 * time.Second
	// longestSilence caps the wait for an answer to one large event on a narrow link.
	longestSilence = time.Minute
	// ceilingAge is how long a size at which the broker hung up is not tried again.
	ceilingAge = 10 * time.Second
)

// requestSizer learns how much one broker takes in a request, and when. All topics share it.
type requestSizer struct {
	mu sync.Mutex
	// budget is the size of a full request. Only a single event may exceed it.
	budget int
	// Until ceilingEnds, the budget does not grow past ceiling.
	ceiling     int
	ceilingEnds time.Time
	// pauseEnds is the end of the throttle time that the broker asked for.
	pauseEnds time.Time
	// throttled keeps the warnings about it few.
	throttled pace.Trouble
}

func newRequestSizer() *requestSizer { return &requestSizer{budget: firstRequestBytes} }

// next returns the most bytes for the next request, and how long to wait before it.
func (s *requestSizer) next(now time.Time) (budget int, pause time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.budget, max(s.pauseEnds.Sub(now), 0)
}

// silenceAllowed is how long no byte may move before a request is given up.
// Buffers on the way can swallow a whole request at once and pass it on slowly,
// so this is twice the time that a request of its size is meant to take.
func silenceAllowed(size, budget int) time.Duration {
	expected := time.Duration(float64(requestTime) * float64(size) / float64(budget))
	return min(max(2*expected.Round(time.Second), networkTimeout), longestSilence)
}

// answered sizes the next request to take requestTime at this one's speed. It
// grows to twice this one at most, because a broker throttles only after a first burst.
func (s *requestSizer) answered(now time.Time, size int, took, throttle time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ends := now.Add(throttle); ends.After(s.pauseEnds) {
		s.pauseEnds = ends
	}
	cost := max(took+throttle, requestTime/2)
	fitting := int(float64(size) * float64(requestTime) / float64(cost))
	if cost > requestTime {
		s.shrinkTo(fitting)
		return
	}
	if now.Before(s.ceilingEnds) {
		fitting = min(fitting, s.ceiling)
	}
	s.budget = max(s.budget, min(fitting, largestRequestBytes))
}

// timedOut shrinks by much, as each further try may take long and make duplicates.
func (s *requestSizer) timedOut(size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shrinkTo(size / 8)
}

// hungUp halves a request that may be over the broker's limit. Without the
// ceiling, every second request would grow over that limit again.
func (s *requestSizer) hungUp(now time.Time, size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shrinkTo(size / 2)
	if !now.Before(s.ceilingEnds) || size/2 < s.ceiling {
		s.ceiling, s.ceilingEnds = size/2, now.Add(ceilingAge)
	}
}

// shrinkTo needs s.mu.
func (s *requestSizer) shrinkTo(size int) { s.budget = min(s.budget, max(size, smallestRequestBytes)) }
