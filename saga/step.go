package saga

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/sagastore"
	"github.com/pgonce/pgonce/outbox"
)

// maxNoteBytes bounds a step's name and a failure's reason.
const maxNoteBytes = 200

// Step is a saga while one of its functions runs. All that the function does
// commits with its message's claim, or not at all. Do not keep it afterwards.
//
// If a call on it fails, so does the step, whatever the function returns.
type Step[S any] struct {
	// State is stored when the function returns.
	State S
	// ID names this saga within its tenant.
	ID string
	// Message is the event, or the deadline's own scheduled event.
	Message inbox.Message

	ctx  context.Context
	tx   pgx.Tx
	saga *Saga[S]
	row  *sagastore.Row

	awaits  string
	outcome sagastore.Status // empty until Finish or Fail
	reason  string
	sent    []string // the types
	err     error
}

// Context returns the handler's context.
func (s *Step[S]) Context() context.Context { return s.ctx }

// Tx returns the transaction, which is lent as in [inbox.Handle].
func (s *Step[S]) Tx() pgx.Tx { return s.tx }

// check notes the step's first error, and returns it.
func (s *Step[S]) check(err error) error {
	s.err = cmp.Or(s.err, err)
	return s.err
}

// Await names what the saga waits for after this step, such as "payment". Operators
// see that as its step, and count sagas by it, so put no ID in it. The default is
// "after" and the event's type. It does not limit which events the saga takes.
func (s *Step[S]) Await(what string) { s.awaits = safe.Text(what, maxNoteBytes) }

// Send enqueues an event. If a failover loses the step, and this step or another
// sends the event again, its consumers skip it: without [event.Options.OncePer], its
// biz ID says that it is this saga's first, second or later one of its type and key.
// So give OncePer to events that share those, and whose steps may come in any order.
func Send[S, E any](s *Step[S], kind event.Kind[E], value E, options ...event.SendOption) error {
	e, err := kind.Event(s.ctx, value, options...)
	if err == nil {
		err = s.send(e)
	}
	return s.check(err)
}

func (s *Step[S]) send(e outbox.Event) error {
	s.sent = append(s.sent, e.Type)
	_, err := s.saga.box.EnqueueQueued(s.ctx, s.tx, e)
	return err
}

// Compensate registers the event that undoes what has just succeeded. If the saga
// fails, these are sent newest first; if it finishes, they are dropped. In a
// function from [OnLate] the saga is over, so the event is sent when that returns.
func Compensate[S, E any](s *Step[S], kind event.Kind[E], value E, options ...event.SendOption) {
	// The event gets its identity now. It is then the same whatever fails the saga.
	e, err := kind.Event(s.ctx, value, options...)
	if err == nil {
		// Found out only when the saga fails, a bad event would keep all its compensations back.
		err = s.saga.box.Check(e)
	}
	if err == nil {
		err = keepIn(&s.row.Pending.Compensations, keptAs(e.Type, e.Tenant, cmp.Or(e.Key, e.BizID), e.BizID), e)
	}
	_ = s.check(err)
}

// SetDeadline has the function that [OnDeadline] registered under this name run after
// a delay, unless a step clears the deadline, sets it anew or ends the saga first.
// With a delay of zero or less, it is due at once.
func (s *Step[S]) SetDeadline(name string, after time.Duration) {
	if s.row.Status.Ended() {
		_ = s.check(errors.New("it has ended, and can set no deadline: use Send with event.After"))
		return
	}
	s.ClearDeadline(name)
	after = max(after, time.Microsecond)
	d := sagastore.Deadline{Name: name, Occurrence: name + "/" + rand.Text(), DueAt: s.row.Now.Add(after)}
	s.row.Pending.Deadlines = append(s.row.Pending.Deadlines, d)
	e, err := outbox.JSON(s.deadlineEvent(d), due{ID: s.row.ID, Name: name, Tenant: s.row.Tenant})
	if e.Delay = after; err == nil {
		_, err = s.saga.box.EnqueueQueued(s.ctx, s.tx, e)
	}
	_ = s.check(err)
}

// ClearDeadline takes a deadline back, if it is set. Its function will not run, even if its time has passed.
func (s *Step[S]) ClearDeadline(name string) {
	if s.saga.deadlines[name] == nil {
		_ = s.check(fmt.Errorf("deadline %.100q has no function: register one with OnDeadline", name))
	}
	set := &s.row.Pending.Deadlines
	if i := slices.IndexFunc(*set, func(d sagastore.Deadline) bool { return d.Name == name }); i >= 0 {
		s.cancel((*set)[i])
		*set = slices.Delete(*set, i, i+1)
	}
}

// cancel only saves a needless message, so it does not matter whether it is in time.
func (s *Step[S]) cancel(d sagastore.Deadline) {
	_, err := s.saga.box.Cancel(s.ctx, s.tx, s.deadlineEvent(d))
	_ = s.check(err)
}

// due is the payload of a deadline's event.
type due struct {
	ID   string `json:"id"`
	Name string `json:"deadline"`
	// Tenant is the saga's. The outbox's OnEnqueue may give the event itself another.
	Tenant string `json:"tenant,omitempty"`
}

func (s *Step[S]) deadlineEvent(d sagastore.Deadline) outbox.Event {
	return outbox.Event{Topic: s.saga.Topic(), Type: s.saga.deadlineType(), Key: s.row.ID, BizID: s.row.ID, Occurrence: d.Occurrence}
}

// Finish ends the saga as completed, once the step returns. Its deadlines are
// cleared, and its compensations dropped. The step can return the result.
func (s *Step[S]) Finish() error { return s.end(sagastore.Completed, "") }

// Fail ends the saga as failed, once the step returns. Its deadlines are cleared,
// and its compensations sent after the step's own events. The reason goes into the
// history. The step can return the result, which is nil unless a call has failed.
func (s *Step[S]) Fail(reason string) error {
	return s.end(sagastore.Failed, safe.Text(reason, maxNoteBytes))
}

func (s *Step[S]) end(outcome sagastore.Status, reason string) error {
	if s.row.Status.Ended() || s.outcome != "" {
		return s.check(errors.New("it has ended already: call Finish or Fail once, and not in a function from OnLate"))
	}
	s.outcome, s.reason = outcome, reason
	return s.err
}

// conclude does what is left once the step's function has returned.
func (s *Step[S]) conclude() error {
	pending := &s.row.Pending
	if s.outcome == sagastore.Completed {
		pending.Compensations = nil
	}
	if s.row.Status = cmp.Or(s.outcome, s.row.Status); !s.row.Status.Ended() {
		return s.err
	}
	for _, kept := range slices.Backward(pending.Compensations) {
		var e outbox.Event
		if s.check(json.Unmarshal(kept.Body, &e)) == nil {
			_ = s.check(s.send(e))
		}
	}
	for _, d := range pending.Deadlines {
		s.cancel(d)
	}
	pending.Compensations, pending.Deadlines = nil, nil
	return s.err
}
