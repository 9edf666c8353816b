package dashboard

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/admin"
)

const (
	readTimeout = 8 * time.Second
	minPause    = 1500 * time.Millisecond
	maxPause    = 30 * time.Second
	// maxGap is the longest time between readings that a chart bridges.
	maxGap = time.Minute
	window = 5 * time.Minute
	listed = 50
)

// unknown stands for a value that was not measured. It is never drawn as zero.
var unknown = math.NaN()

func known(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// plus adds the values that are known.
func plus(a, b float64) float64 {
	switch {
	case !known(a):
		return b
	case !known(b):
		return a
	}
	return a + b
}

func rate(increase float64, elapsed time.Duration) float64 {
	if increase < 0 || elapsed <= 0 || elapsed > maxGap {
		return unknown
	}
	return increase / elapsed.Seconds()
}

// sample is one point of the charts. The last three values are per second.
type sample struct {
	at                           time.Time
	mark, backlog, lag           float64
	relayed, applied, duplicates float64
}

// reading is what every browser sees until the next one. It does not change.
type reading struct {
	At time.Time
	// Status is nil if a database could not be read.
	Status   *admin.Status
	Problems []error
	Aside    []aside
	Charts   []chart
}

// aside is the first messages that the outbox or one inbox has set aside.
type aside struct {
	Consumer string
	Parked   int64
	Messages []admin.Message
	More     bool
}

// monitor takes a reading when one is asked for and the last has expired.
type monitor struct {
	admin   *admin.Admin
	sources []*source
	changed atomic.Bool

	turn    chan struct{} // guards the rest
	last    *reading
	expires time.Time
	history []sample
}

func newMonitor(a *admin.Admin, sources []*source) *monitor {
	return &monitor{admin: a, sources: sources, turn: make(chan struct{}, 1)}
}

// read pauses four times as long as a reading took, so a struggling database is asked less often.
func (m *monitor) read(ctx context.Context) (*reading, error) {
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if began := time.Now(); m.changed.Swap(false) || began.After(m.expires) {
		// Others wait for this reading, so it outlives the browser that asked.
		m.last = m.take(context.WithoutCancel(ctx))
		m.expires = time.Now().Add(min(max(minPause, 4*time.Since(began)), maxPause))
	}
	return m.last, nil
}

func (m *monitor) take(ctx context.Context) *reading {
	r := &reading{At: time.Now()}
	s := sample{at: r.At, mark: unknown, backlog: unknown, lag: unknown, relayed: unknown, applied: unknown, duplicates: unknown}

	var scraping sync.WaitGroup
	scraped := make([]struct {
		applied, duplicates float64
		err                 error
	}, len(m.sources))
	for i, source := range m.sources {
		scraping.Go(func() { scraped[i].applied, scraped[i].duplicates, scraped[i].err = source.rates(ctx) })
	}
	m.readDatabases(ctx, r)
	scraping.Wait()

	for _, one := range scraped {
		s.applied, s.duplicates = plus(s.applied, one.applied), plus(s.duplicates, one.duplicates)
		if one.err != nil {
			r.Problems = append(r.Problems, one.err)
		}
	}
	if r.Status != nil {
		s.mark, s.backlog = float64(r.Status.Mark), float64(r.Status.Pending)
		for _, c := range r.Status.Consumers {
			if c.LagUnknown == "" {
				s.lag = plus(s.lag, float64(c.Lag))
			}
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

func (m *monitor) readDatabases(ctx context.Context, r *reading) {
	statusCtx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	status, err := m.admin.Status(statusCtx)
	if err != nil {
		r.Problems = append(r.Problems, err)
		if !errors.Is(err, admin.ErrPartial) {
			return
		}
	}
	r.Status = &status

	// This has a timeout of its own. A broker that does not answer may have used up
	// the one for the status, and what is parked must show all the same.
	ctx, cancel = context.WithTimeout(ctx, readTimeout)
	defer cancel()
	sides := []aside{{Parked: status.Parked}}
	for _, c := range status.Consumers {
		sides = append(sides, aside{Consumer: c.Name, Parked: c.Parked})
	}
	for _, side := range sides {
		messages, err := m.admin.Parked(ctx, admin.Selector{Consumer: side.Consumer}, listed+1)
		if err != nil {
			r.Problems = append(r.Problems, err)
		} else if len(messages) > 0 {
			side.Messages, side.More = messages[:min(len(messages), listed)], len(messages) > listed
			r.Aside = append(r.Aside, side)
		}
	}
}
