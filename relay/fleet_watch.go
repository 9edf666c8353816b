package relay

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

// A reader that joins the watch is left out until the statement in flight has ended.
// So one lasts half as long as the database's outboxes have been quiet, within these bounds.
const (
	shortestWatch = 10 * time.Millisecond
	longestWatch  = 100 * time.Millisecond
	// watchNap is how often PostgreSQL looks at the sequences meanwhile.
	watchNap = 25 * time.Millisecond
)

// watch waits for the sequences of all of a database's waiting readers, in one statement.
type watch struct {
	group *outboxstore.Group
	// joined is a signal.
	joined chan struct{}

	mu      sync.Mutex
	waiting map[outboxstore.Watched]chan struct{}
	// stirred is when a reader last woke or went idle.
	stirred time.Time
}

func newWatch(group *outboxstore.Group) *watch {
	return &watch{group: group, joined: make(chan struct{}, 1), waiting: map[outboxstore.Watched]chan struct{}{}}
}

// join returns a signal for when a sequence has moved. Call leave in any case. idle is
// false for a reader that polls as well, and so leaves and joins all the time.
func (w *watch) join(watched outboxstore.Watched, idle bool) (moved <-chan struct{}, leave func()) {
	c := make(chan struct{}, 1)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting[watched] = c; idle {
		w.stirred = time.Now()
	}
	pace.Signal(w.joined)
	return c, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.waiting[watched] == c {
			delete(w.waiting, watched)
		}
	}
}

// run drops its errors. The shard's looks meet and report the same ones, and wake
// a reader whose sequence has moved too, if later.
func (w *watch) run(ctx context.Context) {
	pause := pace.Backoff(longestWatch, time.Second)
	for ctx.Err() == nil {
		w.mu.Lock()
		watched, quiet := slices.Collect(maps.Keys(w.waiting)), time.Since(w.stirred)
		w.mu.Unlock()
		if len(watched) == 0 {
			receive(ctx, w.joined)
			continue
		}
		began, timeout := time.Now(), min(max(quiet/2, shortestWatch), longestWatch)
		moved, err := w.group.AwaitPositions(ctx, watched, min(timeout, watchNap), timeout)
		if err != nil {
			pace.Sleep(ctx, pause.NextBackOff())
			continue
		}
		pause.Reset()
		w.wake(watched, moved)
		pace.Sleep(ctx, shortestWatch-time.Since(began))
	}
}

func (w *watch) wake(watched []outboxstore.Watched, moved []uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, one := range watched {
		if c := w.waiting[one]; c != nil && slices.Contains(moved, one.Sequence) {
			pace.Signal(c)
			delete(w.waiting, one)
			w.stirred = time.Now()
		}
	}
}
