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
	// An attempt is slow once it has had no answer for slowAnswer.
	slowAnswer     = 3 * time.Second
	maxReasonBytes = 2000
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
	// setAsideMeanwhile says that the events, and others after them, were set aside
	// while the attempt lasted.
	setAsideMeanwhile bool
}

// send makes one attempt to publish events. Its error is the database's.
func (s *sender) send(ctx context.Context, events []*event) (outcome, error) {
	if len(events) == 0 {
		return outcome{}, nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var o outcome
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		began := time.Now()
		messages, errs := s.attempt(ctx, events)
		o = sortResults(events, errs)
		s.meters.recordAttempt(ctx, s.topic, began, events, messages, errs)
	}()
	setAsideMeanwhile, err := s.awaitAnswer(ctx, events, answered)
	if err != nil {
		cancel()
		<-answered
		return outcome{}, err
	}
	o.setAsideMeanwhile = setAsideMeanwhile
	if ctx.Err() == nil {
		s.reportHealth(o)
	}
	return o, nil
}

// awaitAnswer waits for an attempt to end. While it lasts the topic's events pile
// up, and once they fill the window no other topic's are read. So it then sets
// aside the events being sent, and all that follow them. The answer still counts
// when it comes.
func (s *sender) awaitAnswer(ctx context.Context, sending []*event, answered <-chan struct{}) (setAsideMeanwhile bool, err error) {
	for slow := false; !slow; slow = s.window.full() {
		select {
		case <-answered:
			return false, nil
		case <-time.After(slowAnswer):
		}
	}
	s.allAside = true
	if sending[0].read != nil { // Otherwise they are set aside already.
		err = s.setAside(ctx, sending, nil)
	}
	for err == nil {
		select {
		case <-answered:
			return true, nil
		case <-s.queued:
			err = s.setAside(ctx, s.take(), nil)
		}
	}
	return true, err
}

// attempt returns an error for each event, and the messages of those it tried.
func (s *sender) attempt(ctx context.Context, events []*event) ([]*message.Message, []error) {
	messages := make([]*message.Message, 0, len(events))
	var unreadable []error
	for _, e := range events {
		m, err := e.Message()
		if err != nil {
			unreadable = []error{fmt.Errorf("%w: %w", ErrRejected, err)}
			break
		}
		messages = append(messages, m)
	}

	var errs []error
	if len(messages) > 0 {
		began, limit := time.Now(), max(s.timeLimit, publishTimeout)
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		if errs = s.publish(ctx, s.topic, messages); len(errs) != len(messages) {
			err := fmt.Errorf("PublishBatch returned %d results for %d messages: it must return one for each", len(errs), len(messages))
			errs = slices.Repeat([]error{err}, len(messages))
		}
		if ctx.Err() != nil && !slices.Contains(errs, nil) {
			s.timeLimit = min(2*limit, longestPublishTimeout)
		} else if time.Since(began) < publishTimeout {
			s.timeLimit = 0
		}
	}
	errs = append(errs, unreadable...)
	for len(errs) < len(events) {
		errs = append(errs, errNotTried)
	}
	return messages, errs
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
			o.rejected, o.reasons = append(o.rejected, e), append(o.reasons, safe.Text(err.Error(), maxReasonBytes))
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

// reportHealth logs failures sparingly, and shows an outage in readiness.
func (s *sender) reportHealth(o outcome) {
	if o.err == nil {
		if s.trouble.Clear() {
			s.log.Info("publishing again", "topic", s.topic)
		}
	} else if s.trouble.Fail(o.err) {
		s.log.Warn("cannot publish; events wait and are retried", "topic", s.topic, "error", o.err)
	}
	if at := (target{topic: s.topic, partition: wholeTopic}); o.err == nil {
		s.troubles.clear(at)
	} else {
		s.troubles.set(at, trouble{err: o.err, since: time.Now()})
	}
	if o.err == nil || o.unavailable || len(o.acknowledged) > 0 {
		s.publishingStall.Clear()
	} else {
		s.publishingStall.Fail(fmt.Errorf("publish to topic %q: %w", s.topic, o.err))
	}
}
