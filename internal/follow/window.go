package follow

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// A follower reads no more while this much is in flight.
const (
	windowEvents = 16_000
	windowBytes  = 16 << 20
)

// read is one read of the log. Its progress may be stored once its events, and
// those of all earlier reads, are settled.
type read struct {
	progress cursor.Progress
	// newest is the latest enqueue time among its events.
	newest    time.Time
	unsettled int
}

// Event is an event in flight. It is settled once the broker or the inbox has it for
// good, or it is set aside.
type Event struct {
	wire.Event
	read *read
	// Reason is why the broker has rejected it, if it has.
	Reason string
}

// InWindow reports whether the event was added to a Window.
func (e *Event) InWindow() bool { return e.read != nil }

// LeaveWindow is for an event that is settled, but stays in use.
func (e *Event) LeaveWindow() { e.read = nil }

// Window bounds what is in flight, and turns events that settle in any order
// into progress in the order of the reads.
type Window struct {
	// progressed and shrunk are signals, each with one receiver.
	progressed, shrunk chan struct{}

	mu            sync.Mutex
	events, bytes int
	// sharers, if above 1, divides the bounds.
	sharers int
	reads   []*read
	// mergeAt is the number of reads at which merge runs next.
	mergeAt int
	// settled and newest sum up the reads that may be stored.
	settled cursor.Progress
	newest  time.Time
}

// NewWindow returns an empty window for a cursor that is stored.
func NewWindow(c *cursor.Cursor) *Window {
	stored := cursor.Progress{Mark: c.Mark(), MarkID: c.MarkID()}
	return &Window{progressed: make(chan struct{}, 1), shrunk: make(chan struct{}, 1), settled: stored}
}

// Add takes in a read.
func (w *Window) Add(b Batch) {
	r := &read{progress: b.Progress, newest: b.Newest, unsettled: len(b.Events)}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range b.Events {
		e.read = r
		w.bytes += e.Size()
	}
	w.events += len(b.Events)
	if len(w.reads) >= w.mergeAt {
		w.merge()
	}
	w.reads = append(w.reads, r)
	w.collect()
}

// Settle records that events are settled.
func (w *Window) Settle(events ...*Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, e := range events {
		e.read.unsettled--
		w.bytes -= e.Size()
	}
	w.events -= len(events)
	w.collect()
	pace.Signal(w.shrunk)
}

// merge joins neighbouring reads that are settled. While one event stays unsettled,
// the reads after it would otherwise pile up.
//
// Joined reads are stored together. So a gap that opens and closes within them is never
// stored, and needs no record of its closing, nor of the event that filled it.
func (w *Window) merge() {
	var merged []*read
	// before is the mark before the last of merged.
	before := w.settled.Mark
	for _, r := range w.reads {
		if last := len(merged) - 1; last >= 0 && merged[last].unsettled == 0 && r.unsettled == 0 {
			r.progress.Late = slices.DeleteFunc(r.progress.Late, func(position int64) bool { return position > before })
			merged[last].progress.Add(r.progress)
			for first, end := range r.progress.Gaps {
				if end == 0 && first > before {
					delete(merged[last].progress.Gaps, first)
				}
			}
			merged[last].newest = Later(merged[last].newest, r.newest)
		} else {
			if last >= 0 {
				before = merged[last].progress.Mark
			}
			merged = append(merged, r)
		}
	}
	w.reads, w.mergeAt = merged, 2*len(merged)+1000
}

func (w *Window) collect() {
	for len(w.reads) > 0 && w.reads[0].unsettled == 0 {
		w.settled.Add(w.reads[0].progress)
		w.newest = Later(w.newest, w.reads[0].newest)
		w.reads[0] = nil
		w.reads = w.reads[1:]
		pace.Signal(w.progressed)
	}
}

// Progressed signals that there is progress to take.
func (w *Window) Progressed() <-chan struct{} { return w.progressed }

// TakeProgress returns what may be stored since the last call.
func (w *Window) TakeProgress() (p cursor.Progress, newest time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.settled.Take(), w.newest
}

// WaitForRoom returns once another read may follow, or ctx is done.
func (w *Window) WaitForRoom(ctx context.Context) {
	w.waitUntil(ctx, w.hasRoom)
}

// HalfFull reports whether half of either bound is reached.
func (w *Window) HalfFull() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.isUnder(2)
}

// hasRoom needs mu to be held.
func (w *Window) hasRoom() bool { return w.isUnder(1) }

// isUnder reports whether the window holds less than one of that many parts of its bounds. It needs mu to be held.
func (w *Window) isUnder(parts int) bool {
	parts *= max(w.sharers, 1)
	return w.events < windowEvents/parts && w.bytes < windowBytes/parts
}

// ShareAmong divides the bounds, for a window that is one of several in use.
func (w *Window) ShareAmong(windows int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sharers = windows
}

// Empty reports whether all events are settled.
func (w *Window) Empty() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.events == 0
}

// WaitUntilEmpty returns once all events are settled, or ctx is done.
func (w *Window) WaitUntilEmpty(ctx context.Context) {
	w.waitUntil(ctx, func() bool { return w.events == 0 })
}

func (w *Window) waitUntil(ctx context.Context, condition func() bool) {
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
