package schedule

import (
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

const (
	// mostDeferred is how many jobs go to inbox_aside in one transaction.
	mostDeferred = 1000

	// A queue is long from this many jobs or bytes on. Sources keep a few thousand
	// records or mebibytes of a partition outstanding, which a few such queues fill.
	longJobs  = 256
	longBytes = 2 << 20

	// slowJob is the time for a job, and for each slowBytes of its payload, from which
	// on the way through inbox_aside adds little. A faster queue stays in memory.
	slowJob   = 5 * time.Millisecond
	slowBytes = 64 << 10
	// A long queue is busy once its transactions have taken busyAfter more than that.
	// One of them counts for at most mostDelay, so that a single stall is not enough.
	busyAfter = 250 * time.Millisecond
	mostDelay = 100 * time.Millisecond
)

// Pause stops all jobs from being taken, or lets them be taken again.
func (s *Scheduler[T]) Pause(paused bool) { s.paused = paused }

// SetGate has gate asked about each job before it runs. A name in answer says that
// the job may not run yet, and is to wait in inbox_aside. nil lets all jobs run.
func (s *Scheduler[T]) SetGate(gate func(*Job[T]) string) {
	s.gate = gate
	for _, q := range s.queues {
		for j := q.head; j != nil; j = j.next {
			s.checkGate(j)
		}
	}
}

func (s *Scheduler[T]) checkGate(j *Job[T]) {
	if s.gate == nil {
		return
	}
	if name := s.gate(j); name != "" {
		j.Progress = state.Next(j.Progress, state.NotYet{Gate: name}, nil)
	}
}

// considerDeferring sends the rest of a queue to inbox_aside, in batches, if the
// job that has just left it is there, or if its key is busy.
func (s *Scheduler[T]) considerDeferring(q *Queue[T], left *Job[T], b *Batch[T], now time.Time) {
	switch {
	case q.head.State != state.Queued:
	case left.State == state.Held:
		q.tellAll(state.KeyAside{})
	case left.State == state.Applied && (q.jobs >= longJobs || q.bytes >= longBytes):
		if q.pace == nil {
			q.pace = &pace{}
		}
		size := 0
		for _, j := range b.Jobs {
			size += 1 + j.Bytes/slowBytes
		}
		if q.pace.tooSlow(size, now.Sub(b.takenAt)) {
			q.pace = nil
			q.tellAll(state.KeyBusy{})
		}
	}
}

// pace follows how fast a long queue moves.
type pace struct {
	delay time.Duration
	// Of its last transaction:
	size int
	each time.Duration
}

// tooSlow takes note of a transaction.
func (p *pace) tooSlow(size int, took time.Duration) bool {
	each := took / time.Duration(size)
	// Batches start small. A handler whose time goes into the call, and not into each
	// message, only seems slow until they have grown.
	if speedingUp := size > p.size && each < p.each*3/4; speedingUp {
		p.delay = 0
	} else {
		p.delay = max(0, p.delay+min(took-time.Duration(size)*slowJob, mostDelay))
	}
	p.size, p.each = size, each
	return p.delay >= busyAfter
}

const (
	// stillAfter is how long the rows of a full key may stay the same before its messages are held again.
	stillAfter = 5 * time.Second
	// slowAfter is how long they may shrink at the pace of a slow handler.
	slowAfter = 30 * time.Second
)

// atCap has a full key's count of rows in inbox_aside when it was last over the
// cap, and when it last shrank.
type atCap struct {
	rowsWhenOver, rows int
	overAt, shrankAt   time.Time
}

// full reports whether the key's next message stays unacknowledged: at the cap, and
// from then on while its rows drain. They run a little slower than new messages, so
// a busy key that refilled each place as it came free might never get back to full
// speed. With a slow handler that makes no difference, and its partition need not wait.
func (q *Queue[T]) full(rows, limit int, now time.Time) bool {
	switch c := q.atCap; {
	case rows > limit:
		q.atCap = &atCap{rowsWhenOver: rows, rows: rows, overAt: now, shrankAt: now}
	case c == nil:
	case rows == 0 || now.Sub(c.overAt) > max(slowAfter, time.Duration(c.rowsWhenOver-rows)*slowJob):
		q.atCap = nil
	case rows < c.rows:
		c.rows, c.shrankAt = rows, now
	case now.Sub(c.shrankAt) > stillAfter:
		q.atCap = nil
	}
	return q.atCap != nil
}
