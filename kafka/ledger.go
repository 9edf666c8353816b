package kafka

import (
	"sync"

	"github.com/pgonce/pgonce/internal/place"
)

// ledger lists a partition's delivered records that may not be acknowledged
// yet, in offset order. Finished ones leave it at once, so a slow record costs
// one line however many pass it.
type ledger struct {
	// changed has a value after a record has finished.
	changed chan struct{}

	mu sync.Mutex
	// ring closes the list. It resumes after the last record delivered.
	ring line
	ledgerState
}

type ledgerState struct {
	// records and bytes count what has not finished.
	records, bytes int
	// givenUp is the first error that a record finished with.
	givenUp error
}

type line struct {
	prev, next *line
	// resume is the position after the record that was delivered before this one.
	resume   place.Position
	size     int
	finished bool
}

func newLedger(start place.Position) *ledger {
	l := &ledger{changed: make(chan struct{}, 1)}
	l.ring = line{prev: &l.ring, next: &l.ring, resume: start}
	return l
}

// position returns the furthest point before which every record is done.
func (l *ledger) position() place.Position {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ring.next.resume
}

func (l *ledger) state() ledgerState {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ledgerState
}

// open enters records, which follow all earlier ones, and returns a line for each.
func (l *ledger) open(records []fetched) []line {
	lines := make([]line, len(records))
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range records {
		added := &lines[i]
		*added = line{prev: l.ring.prev, next: &l.ring, resume: l.ring.resume, size: records[i].size}
		added.prev.next, l.ring.prev, l.ring.resume = added, added, records[i].after
		l.records++
		l.bytes += added.size
	}
	return lines
}

// finish reports whether this was the line's first outcome. A line that failed
// stays in the list, so that the position never passes it.
func (l *ledger) finish(done *line, err error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if done.finished {
		return false
	}
	done.finished = true
	l.records--
	l.bytes -= done.size
	if err == nil {
		done.prev.next, done.next.prev = done.next, done.prev
		done.prev, done.next = nil, nil
	} else if l.givenUp == nil {
		l.givenUp = err
	}
	nudge(l.changed)
	return true
}

// nudge wakes whoever waits on a channel with room for one value.
func nudge(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
