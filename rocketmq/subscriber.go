package rocketmq

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	client "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	redeliveryPause = 100 * time.Millisecond
	maxGroupLength  = 120
)

// Subscriber reads topics as a member of a group, with one message in flight
// per queue. Give it to inbox.FromSubscriber.
//
// RocketMQ needs all members of a consumer group to read the same topics, so
// each topic has its own, named "group|topic". A new one starts at the earliest message.
type Subscriber struct {
	config   Config
	resolver primitive.NsResolver
	routes   routes
	group    string
	open     context.Context
	close    context.CancelFunc
	mu       sync.Mutex // orders additions to running before the wait for it
	running  sync.WaitGroup
}

// NewSubscriber checks its arguments and returns a member of a group. It
// connects in Subscribe.
func NewSubscriber(config Config, group string) (*Subscriber, error) {
	resolver, err := config.resolver()
	if err != nil {
		return nil, err
	}
	s := &Subscriber{config: config, resolver: resolver, group: strings.TrimSpace(group)}
	if err := checkName("group", s.group); err != nil {
		return nil, err
	}
	if s.routes, err = newRoutes(config, resolver); err != nil {
		return nil, err
	}
	s.open, s.close = context.WithCancel(context.Background())
	return s, nil
}

// Subscribe delivers the topic's messages until ctx is done or the subscriber
// is closed. The topic must exist. Once it has succeeded, it rides out outages.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	if err := checkName("topic", topic); err != nil {
		return nil, err
	}
	group := s.group + "|" + topic
	if len(group) > maxGroupLength {
		return nil, fmt.Errorf("rocketmq: the consumer group %s is over %d characters: shorten the topic or the group", group, maxGroupLength)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() != nil {
		return nil, errClosed
	}
	// A consumer that fails to start leaves goroutines behind, so ask first.
	if err := s.routes.check(ctx, topic); err != nil {
		return nil, fmt.Errorf("rocketmq: subscribe to %s: %w", topic, err)
	}
	member, err := client.NewPushConsumer(
		consumer.WithNsResolver(s.resolver),
		consumer.WithCredentials(s.config.credentials()),
		consumer.WithGroupName(group),
		consumer.WithInstance(newInstance()),
		consumer.WithConsumerOrder(true),
		consumer.WithConsumeMessageBatchMaxSize(1),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithMaxReconsumeTimes(-1),
		consumer.WithPullThresholdSizeForTopic(64), // MiB
	)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: make a consumer: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	sub := &subscription{ctx: ctx, out: make(chan *message.Message)}
	if err = member.Subscribe(topic, consumer.MessageSelector{}, sub.consume); err == nil {
		err = member.Start()
	}
	if err != nil {
		cancel()
		return nil, fmt.Errorf("rocketmq: subscribe to %s: %w", topic, err)
	}
	s.running.Go(func() {
		defer context.AfterFunc(s.open, cancel)()
		<-ctx.Done()
		sub.end()
		_ = member.Shutdown() // Offsets that it fails to store only make duplicates.
		close(sub.out)
	})
	return sub.out, nil
}

// Close ends the subscriptions, stores their offsets and unlocks their queues.
func (s *Subscriber) Close() error {
	s.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running.Wait()
	return s.routes.Close()
}

type subscription struct {
	ctx      context.Context
	out      chan *message.Message
	inFlight sync.RWMutex
}

// consume holds a queue until its next message is acknowledged.
func (s *subscription) consume(ctx context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
	s.inFlight.RLock()
	defer s.inFlight.RUnlock()
	for s.ctx.Err() == nil {
		if s.offer(decode(batch[0])) {
			return consumer.ConsumeSuccess, nil
		}
		pace.Sleep(s.ctx, redeliveryPause)
	}
	if orderly, ok := primitive.GetOrderlyCtx(ctx); ok {
		orderly.SuspendCurrentQueueTimeMillis = int(redeliveryPause.Milliseconds())
	}
	return consumer.SuspendCurrentQueueAMoment, nil
}

func (s *subscription) offer(m *message.Message) (acknowledged bool) {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	m.SetContext(ctx)
	select {
	case s.out <- m:
	case <-ctx.Done():
		return false
	}
	select {
	case <-m.Acked():
		return true
	case <-m.Nacked():
		return false
	case <-ctx.Done():
		return !m.Nack() // Nack fails if an Ack came first.
	}
}

// end waits for the calls in flight. With ctx done, later ones send nothing.
func (s *subscription) end() {
	s.inFlight.Lock()
	defer s.inFlight.Unlock()
}
