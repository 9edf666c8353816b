package relay

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// maxSharers bounds the parts into which a relay's limits are divided, so that each holds some events.
const maxSharers = 1000

// cues tell the workers of a term in a fleet when to use the database, in place of
// the timers of a single relay. They only decide when, so a look that is stale or
// wrong could delay an event but not lose it.
type cues struct {
	member *member
	// follow is the worker that gives the cues.
	follow func(context.Context) error
	// Each of these is a signal with one receiver.
	checkpoint, read, due, unparked chan struct{}
	// last is the last look that succeeded.
	last atomic.Pointer[outboxstore.Look]
	// waiting says that the reader has nothing to read.
	waiting atomic.Bool
	// found says that it has found events since the last cleanup.
	found atomic.Bool
	// movedFrom is what the watch was given, if it is what woke the reader last. It belongs to the reader.
	movedFrom outboxstore.Watched
}

func newCues(m *member) *cues {
	c := &cues{member: m}
	for _, cue := range []*chan struct{}{&c.checkpoint, &c.read, &c.due, &c.unparked} {
		*cue = make(chan struct{}, 1)
	}
	c.last.Store(m.latest.Load())
	return c
}

func (c *cues) give(look outboxstore.Look) {
	c.last.Store(&look)
	pace.Signal(c.checkpoint)
	pace.Signal(c.read)
	if look.Due {
		pace.Signal(c.due)
	}
	if look.Unparked {
		pace.Signal(c.unparked)
	}
}

// busy reports whether a term in a fleet has events in memory, or is about to.
func (t *term) busy() bool {
	return !t.cues.waiting.Load() || !t.window.Empty() || t.loadedBytes.Load() > 0 || len(t.statements) > 0
}

// sharers is by how much the term's limits on memory are divided at the moment.
// With many backlogs each read is therefore short, and an outbox with one event
// waits for a connection no longer than it would behind one backlog.
func (t *term) sharers() int {
	if t.cues == nil {
		return 1
	}
	return min(max(t.cues.member.shard.fleet.busy(), 1), maxSharers)
}

func divide(limit outboxstore.Limit, by int) outboxstore.Limit {
	return outboxstore.Limit{Events: max(limit.Events/by, 1), Bytes: limit.Bytes / by}
}

// sharedLog reads a term's share of a batch at a time.
type sharedLog struct{ *term }

func (l sharedLog) Read(ctx context.Context, q cursor.Query, limit outboxstore.Limit, each func(*wire.Event)) (outboxstore.LogPage, error) {
	sharers := l.sharers()
	l.window.ShareAmong(sharers)
	return l.lease.Read(ctx, q, divide(limit, sharers), each)
}

// awaitCleanTurn lets an outbox that has events clean up at once. Idle ones take
// turns, so that their cleaning costs the same however many they are.
func (c *cues) awaitCleanTurn(ctx context.Context) bool {
	return c.found.Swap(false) || receive(ctx, c.member.shard.cleanTurns)
}

// awaitCue is the rest of awaitNextRead in a fleet. It returns when the sequence has
// moved, when a look shows an outbox other than the one that was read, or after the
// pause if the reader must poll.
func (r *reader) awaitCue(ctx context.Context, mustPoll bool, pause time.Duration) error {
	var poll <-chan time.Time
	if mustPoll {
		poll = time.After(pause)
	}
	c := r.cues
	c.waiting.Store(true)
	defer c.waiting.Store(false)
	watched := outboxstore.Watched{Schema: c.member.name, Sequence: c.last.Load().Sequence, Seen: r.poller.Sequence.Last}
	// If the watch said that the sequence had moved and it has not, the watch cannot read
	// it. It would say so again at once, so the reader stays out until the next look.
	unreadable := watched == c.movedFrom
	c.movedFrom = outboxstore.Watched{}
	var moved <-chan struct{}
	if !unreadable {
		var leave func()
		moved, leave = c.member.shard.watch.join(watched, !mustPoll)
		defer leave()
	}
	for {
		select {
		case <-c.read:
			look := c.last.Load()
			if !unreadable && look.Sequence == watched.Sequence && look.LastPosition == watched.Seen && look.IDAtMark == r.poller.Cursor.MarkID() {
				continue
			}
		case <-moved:
			c.movedFrom = watched
		case <-poll:
		case <-ctx.Done():
		}
		return ctx.Err()
	}
}
