package schedule

import (
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

const (
	// mostLoadedKeys bounds the keys whose rows are in memory. Each has up to about a mebibyte.
	mostLoadedKeys = 64
	// rowsAtOnce is how many of a key's rows are read together, even if they run one by one.
	rowsAtOnce = 16
	// lookAgainAfter outlasts a poll's lock on a row.
	lookAgainAfter = 200 * time.Millisecond
)

// redrives counts the work on rows of inbox_aside, so that it leaves room for new messages.
type redrives struct {
	keys, loadedKeys     int
	workers, mostWorkers int
}

// WorkersForRows keeps a quarter of the workers for new messages, and one of two or three.
func WorkersForRows(workers int) int { return max(1, workers-max(1, workers/4)) }

func (r *redrives) mayRun() bool  { return r.workers < r.mostWorkers }
func (r *redrives) mayLoad() bool { return r.mayRun() && r.loadedKeys < mostLoadedKeys }

func (r *redrives) setLoaded(one *redrive, loaded bool) {
	if one.loaded && !loaded {
		r.loadedKeys--
	} else if loaded && !one.loaded {
		r.loadedKeys++
	}
	one.loaded = loaded
}

func (r *redrives) forget(one *redrive) {
	if one != nil {
		r.setLoaded(one, false)
		r.keys--
	}
}

// redrive is how far a key's queue has got with its rows.
type redrive struct {
	loaded bool
	// bookmark stands for the last row that was read, and read says how many were.
	bookmark any
	read     int
	wanted   int
	// applied says that the key's last batch took its rows out of inbox_aside.
	applied bool
}

// AddDue gives a turn to a key's rows in inbox_aside. It returns false if they have one.
func (s *Scheduler[T]) AddDue(topic, key string) bool {
	k := Key{topic, key, true}
	if s.queues[k] != nil {
		return false
	}
	s.add(k, &Job[T]{Progress: state.Progress{State: state.Due}})
	s.queues[k].redrive = &redrive{wanted: 1}
	s.redrives.keys++
	return true
}

// DueKeys counts the keys whose rows have a turn.
func (s *Scheduler[T]) DueKeys() int { return s.redrives.keys }

// RowsWanted says how many rows a Due job may read. The bookmark is nil, or that of
// the key's last call of [Batch.Loaded], whose rows have all left inbox_aside since.
func (j *Job[T]) RowsWanted() (bookmark any, most int) {
	return j.queue.redrive.bookmark, j.queue.redrive.wanted
}

// Loaded replaces the batch's Due job by the jobs of its key's oldest rows, in order.
func (b *Batch[T]) Loaded(jobs []*Job[T], bookmark any) {
	q := b.Jobs[0].queue
	for _, j := range jobs {
		j.queue = q
	}
	q.redrive.bookmark, q.redrive.read = bookmark, len(jobs)
	b.Jobs = append(b.Jobs[:0], jobs...)
}

// fillWithRows takes jobs of one key only. Those of one class share a transaction
// as new messages of that class would, and teach it the same about its size.
func (s *Scheduler[T]) fillWithRows(b *Batch[T], now time.Time) {
	q := b.class.head
	b.class.head, q.nextReady = q.nextReady, nil
	if q.head == nil {
		s.makeReady(q, false)
		return
	}
	s.redrives.workers++
	first := q.pop()
	if b.Jobs = append(b.Jobs, first); first.State != state.Loaded || first.Class == nil {
		return
	}
	b.class, b.proven = first.Class, first.Class.proven
	limit := func(room int, j *Job[T]) int {
		if j.ShareLimit > 0 {
			return min(room, j.ShareLimit)
		}
		return room
	}
	room := limit(b.class.room(now), first)
	for q.head != nil && q.head.State == state.Loaded && q.head.Class == b.class && q.head.Tenant == first.Tenant {
		if room = limit(room, q.head); len(b.Jobs) >= room {
			break
		}
		b.Jobs = append(b.Jobs, q.pop())
	}
}

// returnRows is Return for a batch from fillWithRows.
func (s *Scheduler[T]) returnRows(b *Batch[T], now time.Time) []Wait[T] {
	s.redrives.workers--
	first := b.Jobs[0]
	q := first.queue
	switch first.State {
	case state.Applied, state.Duplicate, state.Mismatch, state.Ignored:
		q.redrive.applied = true
		// The batch's rows are gone. After the last that was read, the key lines up for more.
		if q.head == nil {
			q.redrive.wanted = min(2*q.redrive.read, max(rowsAtOnce, b.class.room(now)))
			q.pushBack(&Job[T]{Progress: state.Progress{State: state.Due}, queue: q})
		}
	default:
		if first.State.Final() {
			// Its row stays, or someone else has it. So none behind it may run, until a poll finds the key due again.
			q.head = nil
			if first.State == state.Idle && q.redrive.loaded && q.redrive.applied {
				// That someone may be a poll, which saw the row that we have just deleted, and
				// is marking this one as waiting for it. No poll would find the key soon after that.
				*q.redrive = redrive{loaded: true, wanted: 1}
				q.pushBack(&Job[T]{Progress: state.Progress{State: state.Due, Wait: lookAgainAfter}, queue: q})
			}
			break
		}
		for i := len(b.Jobs) - 1; i >= 0; i-- {
			s.checkGate(b.Jobs[i])
			q.pushFront(b.Jobs[i])
		}
	}
	s.redrives.setLoaded(q.redrive, q.head != nil && q.head.State != state.Due)
	if q.head != nil && q.head.Wait > 0 {
		wait := Wait[T]{q, q.head.Wait}
		q.head.Wait = 0
		return []Wait[T]{wait}
	}
	s.makeReady(q, false)
	return nil
}
