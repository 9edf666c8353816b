package inbox

import (
	"context"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/place"
)

// A job is a message with its state, and a batch the jobs of one transaction.
type (
	job   = schedule.Job[item]
	batch = schedule.Batch[item]
	class = schedule.Class[item]
)

// item is what a job carries.
type item struct {
	Message
	stored identity.Parts
	origin string
	route  *route
	// ownGate is where it must wait for a turn, if its type takes turns.
	ownGate string
	done    func(error) // Record.Done
	// epoch is the database's when the source read its place, if it keeps one.
	epoch    int64
	hasEpoch bool

	// row is set for a message that was read from inbox_aside. unclaimed means
	// that it was parked without an identity, and has one now.
	row       *inboxstore.Row
	unclaimed bool

	firstClaimed int64 // of a duplicate, in microseconds since 1970
	filterKey    string
}

func (it *item) claim() inboxstore.Claim {
	c := inboxstore.Claim{
		Identity: it.stored, MessageID: identity.Stored(it.ID), Time: it.Time, Hash: payloadHash(it.Payload),
		Key: inboxstore.Key{Topic: identity.Stored(it.Topic), Key: identity.Stored(it.orderKey)},
	}
	// A made-up identity has no source. Its claim proves only that a record was
	// parked, and the retry of that row goes by today's identity anyway.
	if it.formerly.Source != "" {
		c.Formerly, c.Tombstone = it.formerly.Stored(), it.Payload == nil
	}
	return c
}

// handedOver is the job's message as its handler is to get it now.
func handedOver(j *job) Message {
	m := j.Item.Message
	m.Attempt, m.Try = j.Attempts+1, j.Failures+1
	return m
}

// newRow is the row that a job is to have in inbox_aside.
func newRow(j *job) inboxstore.NewRow {
	it := &j.Item
	return inboxstore.NewRow{Status: status(j), Message: inboxstore.Message{
		Identity: it.parts(), ID: it.ID, Topic: it.Topic, Key: it.orderKey,
		Time: it.Time, Headers: it.Headers, Payload: it.Payload, Origin: it.origin,
	}}
}

// status is what a job's row in inbox_aside is to say.
func status(j *job) inboxstore.Status {
	v := j.Verdict
	return inboxstore.Status{
		Attempts: j.Attempts, Tries: j.Failures, Reason: v.Reason, Parked: v.Park, Delay: v.Delay, NeedsForce: v.NeedsForce,
		Deferred: v.Busy || j.Uncapped, Uncounted: j.Uncapped, Gate: v.Gate,
	}
}

// answer tells the source what became of jobs that have left the scheduler.
func answer(jobs []*job) {
	for _, j := range jobs {
		var err error
		switch {
		case j.State == state.Rewound:
			err = place.ErrRewound
		case j.State.Final():
		case j.Revoked():
			err = context.Cause(j.Delivery)
		default:
			err = errStopping
		}
		// Jobs are allocated a delivery at a time, so a slow neighbour would keep this one's payload alive.
		done := j.Item.done
		if *j = (job{}); done != nil {
			done(err)
		}
	}
}
