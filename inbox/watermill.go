package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// maxUnacknowledged bounds what the inbox takes from a Watermill subscriber at once.
const maxUnacknowledged = 1024

// FromSubscriber reads topics through any Watermill subscriber, which stays the
// caller's to close. A message is acknowledged once it is committed, parked or
// held. Its key is its ce_partitionkey metadata, and order is as good as the
// subscriber's.
//
// Give watermill-kafka's Subscriber kafka.Marshaler() as its Unmarshaler. With
// any other, the inbox cannot see a record's Kafka key and time.
func FromSubscriber(subscriber message.Subscriber, topics ...string) Source {
	return &watermillSource{subscriber: subscriber, topics: tidy(topics)}
}

// FromRouter is FromSubscriber behind a router's middleware. Run adds a handler
// for each topic and runs the router, with any other handlers that it has; do
// not run it yourself as well. A router that is already running is joined
// instead, and left running.
//
// The inbox does its own timeouts, retries and parking, so Retry and Timeout
// middleware are harmless and have nothing to do. Do not use InstantAck or
// Poison, which acknowledge what is not committed. A topic's messages enter the
// middleware one by one, to keep their order. One that the middleware fails goes
// back to the subscriber, and can be overtaken if that sends ahead.
func FromRouter(router *message.Router, subscriber message.Subscriber, topics ...string) Source {
	return &watermillSource{router: router, routed: true, subscriber: subscriber, topics: tidy(topics)}
}

func tidy(topics []string) []string {
	var kept []string
	for _, topic := range topics {
		if topic = strings.TrimSpace(topic); topic != "" && !slices.Contains(kept, topic) {
			kept = append(kept, topic)
		}
	}
	return kept
}

type watermillSource struct {
	router     *message.Router
	routed     bool
	subscriber message.Subscriber
	topics     []string

	subscribed atomic.Int64
	trouble    pace.Trouble
}

func (s *watermillSource) Topics() []string { return slices.Clone(s.topics) }

// Ready can only say whether subscribing worked: Watermill shows no more.
func (s *watermillSource) Ready() error {
	if int(s.subscribed.Load()) == len(s.topics) {
		return nil
	}
	if err := s.trouble.Err(); err != nil {
		return err
	}
	return errors.New("subscribing")
}

func (s *watermillSource) Consume(ctx context.Context, consumer string, deliver func(context.Context, []Record)) error {
	switch {
	case s.subscriber == nil || s.routed && s.router == nil:
		return errors.New("the subscriber or the router is nil")
	case len(s.topics) == 0:
		return errors.New("no topics: name at least one")
	}
	defer s.subscribed.Store(0)
	group, ctx := errgroup.WithContext(ctx)
	// Subscriptions outlive ctx, for the acknowledgements of handlers in flight.
	subscriptions, unsubscribe := context.WithCancel(context.WithoutCancel(ctx))
	defer unsubscribe()
	in := &intake{ctx: ctx, deliver: deliver, slots: make(chan struct{}, maxUnacknowledged)}
	group.Go(func() error {
		<-ctx.Done()
		in.drain()
		unsubscribe()
		return nil
	})
	if s.routed {
		group.Go(func() error { return s.route(subscriptions, consumer, in) })
	} else {
		for _, topic := range s.topics {
			group.Go(func() error { return s.read(subscriptions, topic, in) })
		}
	}
	return group.Wait()
}

func (s *watermillSource) read(subscriptions context.Context, topic string, in *intake) error {
	messages, err := waitingSubscriber{s.subscriber, s}.Subscribe(subscriptions, topic)
	if err != nil {
		return in.unlessStopping(err)
	}
	// Reading on until the channel closes lets the subscriber store its progress.
	for msg := range messages {
		in.pass(topic, msg, func(err error) {
			if err == nil {
				msg.Ack()
			} else {
				msg.Nack()
			}
		})
	}
	return in.unlessStopping(fmt.Errorf("the subscription to %s was closed", topic))
}

func (s *watermillSource) route(subscriptions context.Context, consumer string, in *intake) (err error) {
	defer func() {
		// The router's way to report a name that is taken.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("add the router's handlers: %v", cause)
		}
	}()
	if s.router.IsClosed() {
		return errors.New("the router is closed: make a new one")
	}
	var handlers []*message.Handler
	for _, topic := range s.topics {
		handlers = append(handlers, s.router.AddConsumerHandler("pgonce/"+consumer+"/"+topic, topic, inOrder{waitingSubscriber{s.subscriber, s}},
			func(msg *message.Message) error {
				done := make(chan error, 1)
				passed := in.pass(topic, msg, func(err error) { done <- err })
				markQueued(msg)
				if passed && <-done == nil {
					return nil
				}
				// Failing at once would have it redelivered in a tight loop.
				<-subscriptions.Done()
				return subscriptions.Err()
			}))
	}
	if !s.router.IsRunning() {
		err = s.router.Run(subscriptions)
	} else if err = s.router.RunHandlers(subscriptions); err == nil {
		for _, handler := range handlers {
			<-handler.Stopped()
		}
	}
	if err == nil {
		err = errors.New("the router was closed")
	}
	return in.unlessStopping(err)
}

// waitingSubscriber is a subscriber that waits for its broker.
type waitingSubscriber struct {
	message.Subscriber
	source *watermillSource
}

func (p waitingSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	for waits := pace.Backoff(100*time.Millisecond, 5*time.Second); ; {
		messages, err := p.Subscriber.Subscribe(ctx, topic)
		if err == nil {
			p.source.subscribed.Add(1)
			return messages, nil
		}
		p.source.trouble.Fail(fmt.Errorf("subscribe to %s: %w", topic, err))
		if !pace.Sleep(ctx, waits.NextBackOff()) {
			return nil, err
		}
	}
}

// intake passes a bounded number of Watermill messages to the inbox.
type intake struct {
	ctx     context.Context
	deliver func(context.Context, []Record)
	slots   chan struct{}

	mu   sync.RWMutex // orders additions to owed before the wait for it
	owed sync.WaitGroup
}

// pass returns false, and never calls done, once the source is stopping.
func (in *intake) pass(topic string, msg *message.Message, done func(error)) bool {
	in.mu.RLock()
	defer in.mu.RUnlock()
	select {
	case in.slots <- struct{}{}:
	case <-in.ctx.Done():
	}
	if in.ctx.Err() != nil {
		return false
	}
	rec := recordFrom(topic, msg)
	rec.Done = func(err error) {
		done(err)
		<-in.slots
		in.owed.Done()
	}
	in.owed.Add(1)
	in.deliver(in.ctx, []Record{rec})
	return true
}

func recordFrom(topic string, msg *message.Message) Record {
	headers := make(map[string]string, len(msg.Metadata)+1)
	maps.Copy(headers, msg.Metadata)
	if msg.UUID != "" {
		headers[wire.WatermillID] = msg.UUID
	}
	rec := Record{Topic: topic, Key: headers[wire.Key], Headers: headers, Payload: msg.Payload}
	if text := headers[wire.DeliveryKey]; text != "" {
		delete(headers, wire.DeliveryKey)
		if d, ok := wire.DecodeDelivery(text); ok && d.Topic == topic {
			rec.Key, rec.Time, rec.Origin, rec.notes.FromMarshaler = cmp.Or(rec.Key, d.Key), d.Time, d.Origin, true
		}
	}
	return rec
}

func (in *intake) drain() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.owed.Wait()
}

func (in *intake) unlessStopping(err error) error {
	if in.ctx.Err() == nil {
		return err
	}
	return nil
}
