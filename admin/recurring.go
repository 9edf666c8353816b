package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/recurrence"
)

// RecurringStatus is the state of an outbox's recurring events. Unless the status is
// exact, its counts stop at 10,000.
type RecurringStatus struct {
	Events int64 `json:"events"`
	// Invalid counts those that never tick, and Problem says why for the oldest.
	Invalid int64  `json:"invalid"`
	Problem string `json:"problem,omitempty"`
	// OverdueSeconds is how long the oldest tick, or declaration, has waited for a relay.
	OverdueSeconds float64 `json:"overdue_seconds"`
}

// RecurringEvent is an event that is enqueued again and again, on a schedule. Each time is
// a tick. Its headers and payload are left out.
type RecurringEvent struct {
	// ID is that of its latest declaration. Each tick has an ID of its own.
	ID     string `json:"id"`
	Source string `json:"source"`
	Type   string `json:"type"`
	BizID  string `json:"biz_id"`
	Tenant string `json:"tenant,omitempty"`
	Topic  string `json:"topic"`
	Key    string `json:"key"`
	// These are as in outbox.Recurrence.
	Cron         string  `json:"cron,omitempty"`
	TimeZone     string  `json:"time_zone,omitempty"`
	EverySeconds float64 `json:"every_seconds,omitempty"`
	SkipMissed   bool    `json:"skip_missed"`

	DeclaredAt time.Time `json:"declared_at"`
	// NextAt is the first tick that is not yet enqueued. It is zero if Problem says why there is none.
	NextAt  time.Time `json:"next_at,omitzero"`
	Problem string    `json:"problem,omitempty"`
}

// Recurring lists up to limit (at most 10,000) of the chosen recurring events, in the
// order in which they were last declared. after and next are as for [Admin.ParkedPage].
func (a *Admin) Recurring(ctx context.Context, sel Selector, after string, limit int) (events []RecurringEvent, next string, err error) {
	chosen, err := sel.storedForRecurring()
	if err == nil {
		err = checkLimit(limit)
	}
	if err == nil && !isText(after) {
		err = badCursor(after)
	}
	if err != nil {
		return nil, "", err
	}
	rows, err := a.own.outbox().Recurring(ctx, chosen, after, limit+1)
	if len(rows) > limit {
		rows, next = rows[:limit], rows[limit-1].ID
	}
	return convert(rows, recurringEvent), next, err
}

func recurringEvent(r outboxstore.Recurring) RecurringEvent {
	e := RecurringEvent{
		ID: r.ID, Type: r.Type, BizID: r.BizID, Topic: r.Topic, DeclaredAt: r.DeclaredAt, Problem: r.Problem,
		Cron: r.Rule.Cron, TimeZone: r.Rule.TimeZone, EverySeconds: r.Rule.Every.Seconds(), SkipMissed: r.Rule.SkipMissed,
	}
	e.Tenant, e.Source, e.Key = unfolded(r.Source, r.Key)
	// No relay may have looked at it yet.
	if schedule, err := recurrence.Parse(r.Rule); err != nil {
		e.Problem = err.Error()
	} else if e.Problem == "" {
		e.NextAt = schedule.Next(r.DoneUntil)
	}
	return e
}

// StopRecurring removes the events that Recurring would list, and returns how many,
// also after an error. A program that declares one at its start brings it back.
func (a *Admin) StopRecurring(ctx context.Context, sel Selector) (stopped int64, err error) {
	chosen, err := sel.storedForRecurring()
	if err == nil {
		err = sel.requireChoice()
	}
	if err != nil {
		return 0, err
	}
	for after := ""; ; {
		rows, err := a.own.outbox().Recurring(ctx, chosen, after, batchSize)
		if err != nil || len(rows) == 0 {
			return stopped, err
		}
		n, err := a.own.outbox().StopRecurring(ctx, convert(rows, func(r outboxstore.Recurring) string { return r.ID }))
		if stopped += n; err != nil {
			return stopped, err
		}
		after = rows[len(rows)-1].ID
	}
}

func (s Selector) storedForRecurring() (operatordb.Selector, error) {
	if s.Occurrence != "" || !s.Since.IsZero() || !s.Until.IsZero() {
		return operatordb.Selector{}, invalid("a recurring event has no one time: leave out the occurrence, since and until")
	}
	return s.storedForScheduled()
}

func (j *judgement) recurring() {
	r := j.Recurring
	if exceeds(r.OverdueSeconds, outboxStalledAfter) {
		j.add(Problem{Kind: kindTicksOverdue, Since: j.ago(r.OverdueSeconds),
			Summary:  fmt.Sprintf("a recurring event has waited %s for a relay to enqueue its ticks", duration(r.OverdueSeconds)),
			NextStep: "Start a relay, or upgrade the active one: a release from before recurring events ignores them. Missed ticks then follow by themselves.",
		}, "scheduled", "recurring")
	}
	if r.Invalid > 0 {
		j.add(Problem{Kind: kindRecurringInvalid, Summary: fmt.Sprintf("%d recurring events never tick: %s", r.Invalid, r.Problem),
			NextStep: "Declare each again with a valid schedule, or stop it."}, "scheduled", "recurring")
	}
}
