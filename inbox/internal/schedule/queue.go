package schedule

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

// Job is a message on its way through the scheduler. It belongs to the
// scheduler while it is queued, and to one worker while it is in a [Batch].
type Job[T any] struct {
	state.Progress
	Item T
	// Class says which jobs it may share a transaction with.
	Class *Class[T]
	// Delivery ends when the source no longer owns the message, as after a
	// rebalance. It is nil for a row of inbox_aside.
	Delivery context.Context

	queue *Queue[T]
	next  *Job[T]
}

// Revoked reports whether the job's delivery has ended.
func (j *Job[T]) Revoked() bool { return j.Delivery != nil && j.Delivery.Err() != nil }

// Key is what the job is ordered by.
func (j *Job[T]) Key() Key { return j.queue.key }

// Key names a queue.
type Key struct {
	Topic, Key string
	// A key's rows in inbox_aside have a queue apart from its new messages, so
	// that they can drain while the next of those waits at a cap.
	aside bool
}

// Queue holds the jobs of one key, in order. It is ready, with a worker, or
// waiting, and exists only while it is one of these.
type Queue[T any] struct {
	key        Key
	head, tail *Job[T]
	nextReady  *Queue[T]

	// The count of its rows in inbox_aside when it last shrank, if the key is full.
	rows     int
	shrankAt time.Time
}

func (q *Queue[T]) pushBack(j *Job[T]) {
	if q.head == nil {
		q.head = j
	} else {
		q.tail.next = j
	}
	q.tail = j
}

func (q *Queue[T]) pushFront(j *Job[T]) {
	if q.head == nil {
		q.tail = j
	}
	j.next, q.head = q.head, j
}

func (q *Queue[T]) pop() *Job[T] {
	j := q.head
	q.head, j.next = j.next, nil
	return j
}

// stillAfter is how long the rows of a full key may stay the same before its messages are held again.
const stillAfter = 5 * time.Second

// full reports whether the key's next message stays unacknowledged: at the cap,
// and from then on while its rows drain. Held rows run one by one, so a busy key
// that refilled each place as it came free would never get back to full speed.
func (q *Queue[T]) full(rows, limit int, now time.Time) bool {
	switch {
	case rows > limit || 0 < rows && rows < q.rows:
		q.rows, q.shrankAt = rows, now
	case rows == 0 || now.Sub(q.shrankAt) > stillAfter:
		q.rows = 0
	}
	return q.rows > 0
}
