package kafka

import (
	"sync"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
)

// progress knows how far a partition is done. It lists the delivered records
// that are not done yet, in offset order. A record leaves the list as soon as it
// is done, so the list stays short however many records overtake a slow one.
type progress struct {
	// changed has a value after a record has finished.
	changed chan struct{}

	mu sync.Mutex
	// ring is both ends of the circular list, and stands for the next record to be
	// delivered. So ring.next.resume is the position even when the list is empty.
	ring delivery
	progressState
}

type progressState struct {
	// records and bytes count what has not finished.
	records, bytes int
	// givenUp is the first error that a record finished with.
	givenUp error
}

// delivery is one record in the list.
type delivery struct {
	prev, next *delivery
	// resume is the position after the record that was delivered before this one.
	resume   place.Position
	size     int
	finished bool
}

func newProgress(start place.Position) *progress {
	p := &progress{changed: make(chan struct{}, 1)}
	p.ring = delivery{prev: &p.ring, next: &p.ring, resume: start}
	return p
}

// position returns the furthest point before which every record is done.
func (p *progress) position() place.Position {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ring.next.resume
}

func (p *progress) state() progressState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.progressState
}

// open enters records, which follow all earlier ones, and returns a delivery for each.
func (p *progress) open(records []fetched) []delivery {
	deliveries := make([]delivery, len(records))
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range records {
		added := &deliveries[i]
		*added = delivery{prev: p.ring.prev, next: &p.ring, resume: p.ring.resume, size: records[i].size}
		added.prev.next, p.ring.prev, p.ring.resume = added, added, records[i].after
		p.records++
		p.bytes += added.size
	}
	return deliveries
}

// finish reports whether this was the delivery's first outcome. A delivery that failed
// stays in the list, so that the position never passes it.
func (p *progress) finish(done *delivery, err error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if done.finished {
		return false
	}
	done.finished = true
	p.records--
	p.bytes -= done.size
	if err == nil {
		done.prev.next, done.next.prev = done.next, done.prev
		done.prev, done.next = nil, nil
	} else if p.givenUp == nil {
		p.givenUp = err
	}
	wake(p.changed)
	return true
}

// wake signals on a channel with room for one value, and never blocks.
func wake(waiter chan<- struct{}) {
	pace.Signal(waiter)
}
