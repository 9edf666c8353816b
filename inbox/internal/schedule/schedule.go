// Package schedule decides which messages run next, and which together. Each key
// has a queue, which is with one worker at a time: that is all that keeps a
// key's order within a process.
//
// It does no I/O, reads no clock and takes no lock.
package schedule

import (
	"slices"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

// mostPassedOver bounds how many queues of other tenants one batch looks past.
const mostPassedOver = 2048

// Scheduler holds the queues.
type Scheduler[T any] struct {
	policy  state.Policy
	queues  map[Key]*Queue[T]
	classes []*Class[T]
	turn    int // classes take turns
	// These hold the jobs in the states of the same names. loaded also has those that are FailingAgain.
	failing, deferring, due, loaded *Class[T]

	passedOver []*Queue[T] // fill's, kept for its capacity

	redrives redrives
	paused   bool
	gate     func(*Job[T]) string
}

// Class is a kind of job that can share a transaction. It lists the ready
// queues whose first job is of that kind.
type Class[T any] struct {
	head, tail *Queue[T]
	size
}

// New returns a scheduler for a number of workers, whose jobs follow policy.
func New[T any](policy state.Policy, workers int) *Scheduler[T] {
	s := &Scheduler[T]{policy: policy, queues: map[Key]*Queue[T]{}, redrives: redrives{mostWorkers: WorkersForRows(workers)}}
	s.failing, s.deferring, s.due, s.loaded = s.NewClass(1), s.NewClass(mostDeferred), s.NewClass(1), s.NewClass(1)
	return s
}

// NewClass adds a class whose transactions hold up to most jobs.
func (s *Scheduler[T]) NewClass(most int) *Class[T] {
	c := &Class[T]{size: size{most: most, current: most}}
	s.classes = append(s.classes, c)
	return c
}

func (s *Scheduler[T]) classOf(j *Job[T]) *Class[T] {
	switch j.State {
	case state.Queued:
		return j.Class
	case state.Failing:
		return s.failing
	case state.Deferring:
		return s.deferring
	case state.Due:
		return s.due
	default:
		return s.loaded
	}
}

// Add puts a job at the end of its key's queue.
func (s *Scheduler[T]) Add(topic, key string, j *Job[T]) { s.add(Key{Topic: topic, Key: key}, j) }

func (s *Scheduler[T]) add(k Key, j *Job[T]) {
	q, known := s.queues[k]
	if !known {
		q = &Queue[T]{key: k}
		s.queues[k] = q
	}
	j.queue = q
	s.checkGate(j)
	q.pushBack(j)
	if !known {
		s.makeReady(q, false)
	}
}

// makeReady lines a queue up for a worker, or forgets it if it is empty.
func (s *Scheduler[T]) makeReady(q *Queue[T], first bool) {
	if q.head == nil {
		s.redrives.forget(q.redrive)
		delete(s.queues, q.key)
		return
	}
	switch c := s.classOf(q.head); {
	case c.head == nil:
		c.head, c.tail = q, q
	case first:
		c.head, q.nextReady = q, c.head
	default:
		c.tail.nextReady, c.tail = q, q
	}
}

// Keys counts the queues.
func (s *Scheduler[T]) Keys() int { return len(s.queues) }

// HasReady reports whether Take may find something.
func (s *Scheduler[T]) HasReady() bool {
	for _, c := range s.classes {
		if s.mayRun(c) {
			return true
		}
	}
	return false
}

func (s *Scheduler[T]) mayRun(c *Class[T]) bool {
	switch {
	case c.head == nil || s.paused:
		return false
	case c == s.due:
		return s.redrives.mayLoad()
	case c == s.loaded:
		return s.redrives.mayRun()
	}
	return true
}

// Take fills b with jobs that may share a transaction, each key's together and
// in order. It takes what is waiting, which may be nothing. Revoked jobs that it
// comes across leave the scheduler, and are returned.
func (s *Scheduler[T]) Take(b *Batch[T], now time.Time) (revoked []*Job[T]) {
	clear(b.Jobs)
	b.Jobs = b.Jobs[:0]
	for len(b.Jobs) == 0 && s.HasReady() {
		s.turn = (s.turn + 1) % len(s.classes)
		c := s.classes[s.turn]
		if !s.mayRun(c) {
			continue
		}
		*b = Batch[T]{Jobs: b.Jobs, class: c, policy: &s.policy, proven: c.proven, takenAt: now}
		if c == s.due || c == s.loaded {
			s.fillWithRows(b, now)
		} else {
			revoked = append(revoked, s.fill(b, c.room(now))...)
		}
	}
	if b.taken = len(b.Jobs); b.taken > 0 {
		b.class.begin(b.taken)
	}
	return revoked
}

func (s *Scheduler[T]) fill(b *Batch[T], room int) (revoked []*Job[T]) {
	c := b.class
	belongs := func(j *Job[T]) bool { return j != nil && s.classOf(j) == c }
	fits := func(j *Job[T]) bool { return len(b.Jobs) < room && (j.ShareLimit == 0 || len(b.Jobs) < j.ShareLimit) }
	// Only a Queued job goes to a handler, so the others need not keep to a tenant.
	ofTenant := func(j *Job[T]) bool {
		return len(b.Jobs) == 0 || j.State != state.Queued || j.Tenant == b.Jobs[0].Tenant
	}
	for c.head != nil && len(b.Jobs) < room && len(s.passedOver) < mostPassedOver {
		q := c.head
		if belongs(q.head) && !fits(q.head) {
			break
		}
		c.head, q.nextReady = q.nextReady, nil
		if belongs(q.head) && !ofTenant(q.head) {
			s.passedOver = append(s.passedOver, q)
			continue
		}
		before := len(b.Jobs)
		for belongs(q.head) && fits(q.head) && ofTenant(q.head) {
			j := q.pop()
			if j.Revoked() {
				revoked = append(revoked, j)
				continue
			}
			if b.Jobs = append(b.Jobs, j); j.ShareLimit > 0 {
				room = min(room, j.ShareLimit)
			}
		}
		if len(b.Jobs) == before {
			s.makeReady(q, false)
		}
	}
	// Other tenants' queues keep their places, so the next batch is for the one that has waited longest.
	for _, q := range slices.Backward(s.passedOver) {
		s.makeReady(q, true)
	}
	clear(s.passedOver)
	s.passedOver = s.passedOver[:0]
	return revoked
}

// Wait asks the caller to pass Queue to Resume after a while.
type Wait[T any] struct {
	Queue *Queue[T]
	For   time.Duration
}

// Return ends a worker's hold on a batch. Jobs that are final or revoked leave
// the scheduler, and are appended to left. The others go back to the front of
// their queues.
func (s *Scheduler[T]) Return(b *Batch[T], left []*Job[T], now time.Time) ([]*Job[T], []Wait[T]) {
	b.class.end(b.taken, b.outcome, now)
	if b.Jobs[0].queue.key.aside {
		return left, s.returnRows(b, now)
	}
	var (
		waits []Wait[T]
		wait  time.Duration
	)
	for i := len(b.Jobs) - 1; i >= 0; i-- {
		j, q := b.Jobs[i], b.Jobs[i].queue
		stays := !j.State.Final() && !j.Revoked()
		if stays {
			s.checkGate(j)
			q.pushFront(j)
			wait, j.Wait, j.StoppedBy = j.Wait, 0, state.NoCap
		} else {
			left = append(left, j)
		}
		if i > 0 && b.Jobs[i-1].queue == q {
			continue
		}
		if q.head != nil && !stays {
			s.considerDeferring(q, j, b, now)
		}
		if wait > 0 {
			waits = append(waits, Wait[T]{q, wait})
		} else {
			// What is left of a failed batch goes first, so that it stays together.
			s.makeReady(q, stays)
		}
		wait = 0
	}
	return left, waits
}

// Resume ends a Wait.
func (s *Scheduler[T]) Resume(q *Queue[T]) { s.makeReady(q, false) }

// Remove takes out the queued jobs that are unwanted, and returns them.
func (s *Scheduler[T]) Remove(unwanted func(*Job[T]) bool) (removed []*Job[T]) {
	for _, q := range s.queues {
		queued := Queue[T]{head: q.head}
		for q.head, q.jobs, q.bytes = nil, 0, 0; queued.head != nil; {
			if j := queued.pop(); unwanted(j) {
				removed = append(removed, j)
			} else {
				q.pushBack(j)
			}
		}
	}
	return removed
}
