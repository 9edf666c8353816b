package schedule

import (
	"context"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

// Job is a message on its way through the scheduler. It belongs to the
// scheduler while it is queued, and to one worker while it is in a [Batch].
type Job[T any] struct {
	state.Progress
	Item T
	// Class says which jobs it may share a transaction with.
	Class *Class[T]
	// Policy, if set, takes the place of the scheduler's.
	Policy *state.Policy
	// Tenant is the same for all jobs whose handlers share a transaction.
	Tenant string
	// Delivery ends when the source no longer owns the message, as after a
	// rebalance. It is nil for a row of inbox_aside.
	Delivery context.Context
	// Bytes is the size of its payload.
	Bytes int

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

	// jobs and bytes count what it holds.
	jobs, bytes int

	// Few queues need these, so they are made on first use.
	pace    *pace
	atCap   *atCap
	redrive *redrive
}

func (q *Queue[T]) pushBack(j *Job[T]) {
	if q.head == nil {
		q.head = j
	} else {
		q.tail.next = j
	}
	q.tail, q.jobs, q.bytes = j, q.jobs+1, q.bytes+j.Bytes
}

func (q *Queue[T]) pushFront(j *Job[T]) {
	if q.head == nil {
		q.tail = j
	}
	j.next, q.head = q.head, j
	q.jobs, q.bytes = q.jobs+1, q.bytes+j.Bytes
}

func (q *Queue[T]) pop() *Job[T] {
	j := q.head
	q.head, j.next = j.next, nil
	q.jobs, q.bytes = q.jobs-1, q.bytes-j.Bytes
	return j
}

// tellAll passes an event to each job. The event must need no policy.
func (q *Queue[T]) tellAll(event state.Event) {
	for j := q.head; j != nil; j = j.next {
		j.Progress = state.Next(j.Progress, event, nil)
	}
}
