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
	// madeRoom says that the events, and others after them, were set aside
	// while the attempt lasted.
	madeRoom bool
}

// send makes one attempt to publish events. Its error is the database's.
func (l *lane) send(ctx context.Context, events []*event) (outcome, error) {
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
		messages, errs := l.attempt(ctx, events)
		o = sortResults(events, errs)
		l.meters.recordAttempt(ctx, l.topic, began, events, messages, errs)
	}()
	madeRoom, err := l.awaitAnswer(ctx, events, answered)
	if err != nil {
		cancel()
		<-answered
		return outcome{}, err
	}
	o.madeRoom = madeRoom
	if ctx.Err() == nil {
		l.reportHealth(o)
	}
	return o, nil
}

// awaitAnswer keeps a slow attempt from holding other topics. Once the window
// is full it sets aside the events being sent, then all that follow them.
func (l *lane) awaitAnswer(ctx context.Context, sending []*event, answered <-chan struct{}) (madeRoom bool, err error) {
	for slow := false; !slow; slow = l.window.full() {
		select {
		case <-answered:
			return false, nil
		case <-time.After(patience):
		}
	}
	l.allBehind = true
	if sending[0].read != nil {
		err = l.setAside(ctx, sending, nil)
	}
	for err == nil {
		select {
		case <-answered:
			return true, nil
		case <-l.queued:
			err = l.setAside(ctx, l.take(), nil)
		}
	}
	return true, err
}

// attempt returns an error for each event, and the messages of those it tried.
func (l *lane) attempt(ctx context.Context, events []*event) ([]*message.Message, []error) {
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
		began, limit := time.Now(), max(l.timeLimit, publishTimeout)
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		if errs = l.publish(ctx, l.topic, messages); len(errs) != len(messages) {
			err := fmt.Errorf("PublishBatch returned %d results for %d messages: it must return one for each", len(errs), len(messages))
			errs = slices.Repeat([]error{err}, len(messages))
		}
		if ctx.Err() != nil && !slices.Contains(errs, nil) {
			l.timeLimit = min(2*limit, longestPublishTimeout)
		} else if time.Since(began) < publishTimeout {
			l.timeLimit = 0
		}
	}
	errs = append(errs, unreadable...)
	for len(errs) < len(events) {
		errs = append(errs, errNotTried)
	}
	return messages, errs
}

// sortResults believes nothing about a key's events after its first failure.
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
func (l *lane) reportHealth(o outcome) {
	if o.err == nil {
		if l.trouble.Clear() {
			l.log.Info("publishing again", "topic", l.topic)
		}
	} else if l.trouble.Fail(o.err) {
		l.log.Warn("cannot publish; events wait and are retried", "topic", l.topic, "error", o.err)
	}
	if o.err == nil || o.unavailable || len(o.acknowledged) > 0 {
		l.publishingStall.Clear()
	} else {
		l.publishingStall.Fail(fmt.Errorf("publish to topic %q: %w", l.topic, o.err))
	}
}
