package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// scheduledCursor holds a due time, in microseconds since 1970, and a seq.
const scheduledCursor = "s%d.%d"

// Scheduled lists up to limit (at most 10,000) of the chosen events that wait for
// their time, soonest first and without their payloads. Since and Until bound the
// time at which they are due. after and next are as for [Admin.ParkedPage].
func (a *Admin) Scheduled(ctx context.Context, sel Selector, after string, limit int) (messages []Message, next string, err error) {
	chosen, err := sel.storedForScheduled()
	if err != nil {
		return nil, "", err
	}
	if err := checkLimit(limit); err != nil {
		return nil, "", err
	}
	var from outboxstore.Slot
	if after != "" {
		var due int64
		if _, err := fmt.Sscanf(after, scheduledCursor, &due, &from.Seq); err != nil {
			return nil, "", badCursor(after)
		}
		from.DueAt = time.UnixMicro(due)
	}
	events, err := a.own.outbox().Scheduled(ctx, chosen, from, limit+1)
	if len(events) > limit {
		events = events[:limit]
		last := events[limit-1].Slot
		next = fmt.Sprintf(scheduledCursor, last.DueAt.UnixMicro(), last.Seq)
	}
	messages = convert(events, func(e outboxstore.ScheduledEvent) Message {
		e.Message.State, e.Message.DueAt = "scheduled", e.Slot.DueAt
		return messageOf(e.Message)
	})
	return messages, next, err
}

// CancelScheduled deletes the events that Scheduled would list, and returns how
// many. Those never go out. One that the relay releases meanwhile goes out, and is
// not counted. After an error the count says how far it got.
func (a *Admin) CancelScheduled(ctx context.Context, sel Selector) (cancelled int64, err error) {
	chosen, err := sel.storedForScheduled()
	if err == nil {
		err = sel.requireChoice()
	}
	if err != nil {
		return 0, err
	}
	for from := (outboxstore.Slot{}); ; {
		events, err := a.own.outbox().Scheduled(ctx, chosen, from, batchSize)
		if err != nil {
			return cancelled, err
		}
		n, err := a.own.outbox().CancelScheduled(ctx, events)
		if cancelled += n; err != nil || len(events) < batchSize {
			return cancelled, err
		}
		from = events[len(events)-1].Slot
	}
}

func (s Selector) storedForScheduled() (operatordb.Selector, error) {
	if s.Consumer != "" || s.Group != "" || s.Error != "" {
		return operatordb.Selector{}, invalid("a scheduled event has not failed and has reached no consumer: leave out the consumer, the group and the error")
	}
	return s.storedForAside()
}
