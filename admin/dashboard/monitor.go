package dashboard

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/admin"
)

const (
	readTimeout = 20 * time.Second
	minPause    = 1500 * time.Millisecond
	maxPause    = 5 * time.Second
	// A browser waits overdueAfter for a new reading. Then it gets the last one, marked
	// as overdue, unless that is older than maxAge.
	overdueAfter = 2 * time.Second
	maxAge       = time.Minute
	// groupedLive bounds the messages that a reading sorts into groups, for each consumer.
	groupedLive = 2000
)

// reading is what every browser sees until the next one. It does not change.
type reading struct {
	At time.Time
	survey
	Failures failures
	Charts   []chart
	// Unscraped has the consumers' metrics that could not be read.
	Unscraped []error
}

// monitor takes a reading when one is asked for and the last has expired.
type monitor struct {
	outboxes []outbox
	sources  []*source
	// history belongs to the one goroutine that takes a reading.
	history []sample

	mu      sync.Mutex
	last    *reading
	expires time.Time
	// changed says that an action has ended since the newest reading began.
	changed bool
	// taken is nil unless a reading is under way. It is closed when that ends.
	taken chan struct{}
	began time.Time
}

func (m *monitor) expire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.changed = true
}

// read returns the newest reading. overdue says that the next one is taking long,
// so that something may be wrong which this one does not show.
func (m *monitor) read(ctx context.Context) (r *reading, overdue bool, err error) {
	m.mu.Lock()
	if m.taken == nil && (m.changed || time.Now().After(m.expires)) {
		m.taken, m.began, m.changed = make(chan struct{}), time.Now(), false
		// Others wait for this reading, so it outlives the browser that asked.
		go m.renew(context.WithoutCancel(ctx))
	}
	last, taken, began := m.last, m.taken, m.began
	m.mu.Unlock()
	if taken == nil {
		return last, false, nil
	}
	var late <-chan time.Time
	if last != nil && time.Since(last.At) < maxAge {
		late = time.After(overdueAfter - time.Since(began))
	}
	select {
	case <-taken:
		m.mu.Lock()
		defer m.mu.Unlock()
		return m.last, false, nil
	case <-late:
		return last, true, nil
	case <-ctx.Done():
		return nil, false, ctx.Err()
	}
}

// renew pauses four times as long as a reading took, so a struggling database is asked less often.
func (m *monitor) renew(ctx context.Context) {
	r := m.take(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	close(m.taken)
	m.last, m.taken, m.expires = r, nil, time.Now().Add(min(max(minPause, 4*time.Since(r.At)), maxPause))
}

func (m *monitor) take(ctx context.Context) *reading {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	r := &reading{At: time.Now()}
	s := sample{at: r.At, mark: unknown, backlog: unknown, lag: unknown, relayed: unknown, applied: unknown, duplicates: unknown}

	// All are asked at once, so a server that is silent costs one timeout and not several.
	var asking sync.WaitGroup
	scraped := make([]struct {
		applied, duplicates float64
		err                 error
	}, len(m.sources))
	for i, source := range m.sources {
		asking.Go(func() { scraped[i].applied, scraped[i].duplicates, scraped[i].err = source.rates(ctx) })
	}
	asking.Go(func() { r.Failures = failuresEverywhere(ctx, m.outboxes, admin.Selector{}, groupedLive) })
	r.survey = takeSurvey(ctx, m.outboxes, false)
	asking.Wait()

	for _, one := range scraped {
		s.applied, s.duplicates = plus(s.applied, one.applied), plus(s.duplicates, one.duplicates)
		if one.err != nil {
			r.Unscraped = append(r.Unscraped, one.err)
		}
	}
	if own := r.Outboxes[0]; own.Readable() {
		s.mark, s.backlog, s.estimated = float64(own.Mark), float64(own.Pending), slices.Contains(own.Estimated, "pending")
	}
	for _, c := range r.Consumers() {
		if c.LagUnknown == "" {
			s.lag = plus(s.lag, float64(c.Lag))
		}
	}
	if len(m.history) > 0 {
		before := m.history[len(m.history)-1]
		s.relayed = rate(s.mark-before.mark, s.at.Sub(before.at))
	}
	m.history = slices.DeleteFunc(append(m.history, s), func(old sample) bool { return s.at.Sub(old.at) > window })
	r.Charts = charts(m.history, len(m.sources) > 0)
	return r
}
