package event

import (
	"errors"
	"fmt"
	"sync/atomic"
)

// Tally records which events have arrived. It is safe for concurrent use.
type Tally struct {
	seen     []atomic.Bool
	distinct atomic.Int64
}

// NewTally expects the events from 0 to count-1.
func NewTally(count int) *Tally { return &Tally{seen: make([]atomic.Bool, count)} }

// Add records an arrival and reports whether it is that event's first. An event
// that is not expected, such as one that was rolled back, is an error.
func (t *Tally) Add(id int) (first bool, err error) {
	if id < 0 || id >= len(t.seen) {
		return false, fmt.Errorf("event %d arrived but was never committed", id)
	}
	if first = !t.seen[id].Swap(true); first {
		t.distinct.Add(1)
	}
	return first, nil
}

// Distinct counts the events that have arrived, each once.
func (t *Tally) Distinct() int { return int(t.distinct.Load()) }

// All returns an error unless every event has arrived.
func (t *Tally) All() error {
	if missing := len(t.seen) - t.Distinct(); missing > 0 {
		return fmt.Errorf("%d of %d events did not arrive, the first being %d", missing, len(t.seen), t.firstMissing())
	}
	return nil
}

// Prefix is All for a run that was stopped early: it returns an error if nothing
// arrived, or if an event is missing before one that did.
func (t *Tally) Prefix() error {
	if t.Distinct() == 0 {
		return errors.New("no event arrived")
	}
	if id := t.firstMissing(); id < t.Distinct() {
		return fmt.Errorf("event %d did not arrive, though later ones did", id)
	}
	return nil
}

func (t *Tally) firstMissing() int {
	for id := range t.seen {
		if !t.seen[id].Load() {
			return id
		}
	}
	return len(t.seen)
}
