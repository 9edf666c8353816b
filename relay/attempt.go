package relay

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	// publishTimeout bounds one attempt at a batch. After an attempt that ran out
	// of time with nothing to show, the next gets longer, up to longestPublishTimeout:
	// on a narrow link, one large event would otherwise be cut off for ever.
	publishTimeout        = 30 * time.Second
	longestPublishTimeout = 2 * time.Minute
	maxReasonBytes        = 2000
)

// errNotTried marks an event that did not fail itself: it only has to wait.
var errNotTried = pace.ErrBusy

// outcome sorts the events of one attempt. Each list keeps their order.
type outcome struct {
	acknowledged, rejected, unsent []*event
	// reasons has an entry for each rejected event.
	reasons []string
	// err is a failure that is worth a retry.
	err         error
	unavailable bool
}

// send makes a call, and gives each of its parts its outcome. It runs beside the
// sender's goroutine.
func (s *sender) send(ctx context.Context, c *call) {
	events := c.parts[0].events
	if len(c.parts) > 1 {
		events = nil
		for _, p := range c.parts {
			events = append(events, p.events...)
		}
	}
	messages, errs := messagesOf(events)
	if errs == nil {
		errs = s.attempt(ctx, c, messages)
	} else {
		readable := slices.DeleteFunc(slices.Clone(messages), func(m *message.Message) bool { return m == nil })
		results := s.attempt(ctx, c, readable)
		for i, m := range messages {
			if m != nil {
				errs[i], results = results[0], results[1:]
			}
		}
	}
	s.meters.recordAttempt(ctx, s.topic, c.began, events, messages, errs)
	for _, p := range c.parts {
		p.outcome, errs = sortResults(p.events, errs), errs[len(p.events):]
	}
}

// messagesOf returns a message for each event. An event that is unreadable, or
// follows such a one in its key, gets an error instead. errs is nil if none does.
func messagesOf(events []*event) (messages []*message.Message, errs []error) {
	messages = make([]*message.Message, len(events))
	stopped := map[string]bool{}
	for i, e := range events {
		if stopped[e.Key] {
			errs[i] = errNotTried
			continue
		}
		m, err := e.Message()
		if err == nil {
			messages[i] = m
			continue
		}
		if errs == nil {
			errs = make([]error, len(events))
		}
		errs[i], stopped[e.Key] = fmt.Errorf("%w: %w", ErrRejected, err), true
	}
	return messages, errs
}

// attempt returns an error for each message, and sets the time limit for the next attempt.
func (s *sender) attempt(ctx context.Context, c *call, messages []*message.Message) []error {
	if len(messages) == 0 {
		return nil
	}
	began, limit := time.Now(), max(c.timeLimit, publishTimeout)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	errs := s.publish(ctx, s.topic, messages)
	if len(errs) != len(messages) {
		err := fmt.Errorf("PublishBatch returned %d results for %d messages: it must return one for each", len(errs), len(messages))
		errs = slices.Repeat([]error{err}, len(messages))
	}
	if ctx.Err() != nil && !slices.Contains(errs, nil) {
		c.timeLimit = min(2*limit, longestPublishTimeout)
	} else if time.Since(began) < publishTimeout {
		c.timeLimit = 0
	}
	return errs
}

// sortResults counts a key's events after its first failure as unsent, whatever the
// publisher says of them: they must be sent again after the one that failed.
func sortResults(events []*event, errs []error) outcome {
	o := outcome{acknowledged: make([]*event, 0, len(events))}
	stopped := map[string]bool{}
	for i, e := range events {
		err := errs[i]
		switch {
		case stopped[e.Key]:
			o.unsent = append(o.unsent, e)
			continue
		case err == nil:
			o.acknowledged = append(o.acknowledged, e)
			continue
		case errors.Is(err, ErrRejected):
			o.rejected = append(o.rejected, e)
			o.reasons = append(o.reasons, safe.Text(err.Error(), maxReasonBytes))
		case errors.Is(err, errNotTried):
			o.unsent = append(o.unsent, e)
		default:
			o.unsent = append(o.unsent, e)
			if !o.unavailable {
				o.err, o.unavailable = err, errors.Is(err, ErrTopicUnavailable)
			}
		}
		stopped[e.Key] = true
	}
	return o
}
