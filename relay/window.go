package relay

import (
	"context"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/wire"
)

// The relay reads no more while this much is in flight.
const (
	windowEvents = 16_000
	windowBytes  = 16 << 20
)

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// read is one read of the log. Its progress may be stored once its events, and
// those of all earlier reads, are settled: acknowledged or set aside.
type read struct {
	progress cursor.Progress
	// newest is the latest enqueue time among its events.
	newest    time.Time
	unsettled int
}

// event is an event in flight. read is nil if it is in outbox_aside.
type event struct {
	wire.Event
	read *read
	// reason is why the broker has rejected it, if it has.
	reason string
}

// window bounds what is in flight, and turns events that settle in any order
// into progress in the order of the reads.
type window struct {
	// progressed and shrunk are signals, each with one receiver.
	progressed, shrunk chan struct{}

	mu            sync.Mutex
	events, bytes int
	reads         []*read
	// settled and newest sum up the reads that may be stored.
	settled cursor.Progress
	newest  time.Time
}

func newWindow(c *cursor.Cursor) *window {
	stored := cursor.Progress{Mark: c.Mark(), MarkID: c.MarkID()}
	return &window{progressed: make(chan struct{}, 1), shrunk: make(chan struct{}, 1), settled: stored}
}

func (w *window) add(p cursor.Progress, newest time.Time, events []*event) {
	r := &read{progress: p, newest: newest, unsettled: len(events)}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range events {
		e.read = r
		w.bytes += e.Size()
	}
	w.events += len(events)
	w.reads = append(w.reads, r)
	w.collect()
}

// settle records that events are acknowledged or set aside.
func (w *window) settle(events []*event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range events {
		e.read.unsettled--
		w.bytes -= e.Size()
	}
	w.events -= len(events)
	w.collect()
	signal(w.shrunk)
}

func (w *window) collect() {
	for len(w.reads) > 0 && w.reads[0].unsettled == 0 {
		w.settled.Add(w.reads[0].progress)
		w.newest = later(w.newest, w.reads[0].newest)
		w.reads[0] = nil
		w.reads = w.reads[1:]
		signal(w.progressed)
	}
}

func (w *window) takeProgress() (p cursor.Progress, newest time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.settled.Take(), w.newest
}

func (w *window) waitForRoom(ctx context.Context) {
	w.waitUntil(ctx, w.hasRoom)
}

func (w *window) halfFull() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.events >= windowEvents/2 || w.bytes >= windowBytes/2
}

// hasRoom needs mu to be held.
func (w *window) hasRoom() bool { return w.events < windowEvents && w.bytes < windowBytes }

func (w *window) waitUntilEmpty(ctx context.Context) {
	w.waitUntil(ctx, func() bool { return w.events == 0 })
}

func (w *window) waitUntil(ctx context.Context, condition func() bool) {
	for {
		w.mu.Lock()
		met := condition()
		w.mu.Unlock()
		if met {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-w.shrunk:
		}
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
