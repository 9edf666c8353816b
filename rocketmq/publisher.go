package rocketmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	client "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/relay"
)

const (
	sendTimeout = 10 * time.Second
	// A broker answers a frame of over 16 MiB by cutting the connection, which
	// fails every message on it without saying which was too large.
	maxMessageBytes = 15 << 20
	maxHeaderBytes  = 1<<15 - 1
)

// The broker's response codes.
const (
	messageIllegal = 13
	noPermission   = 16
	topicNotExist  = 17
)

// messageGroup is the property that makes a message FIFO. RocketMQ's proxy
// demands it on a topic whose message.type is FIFO, and refuses it on a NORMAL one.
const messageGroup = "__SHARDINGKEY"

var errMessageType = errors.New("set its message.type to FIFO or NORMAL")

// Publisher sends each message to the queue of its key, and waits for the
// broker to store it. It is safe for concurrent use.
type Publisher struct {
	producer client.Producer
	routes   routes
	// fifo says, by topic, whether it takes only FIFO messages.
	fifo sync.Map
}

// NewPublisher checks config and returns a publisher that connects on first use.
func NewPublisher(config Config) (*Publisher, error) {
	resolver, err := config.resolver()
	if err != nil {
		return nil, err
	}
	routes, err := newRoutes(config, resolver)
	if err != nil {
		return nil, err
	}
	p, err := client.NewProducer(
		producer.WithNsResolver(resolver),
		producer.WithCredentials(config.credentials()),
		producer.WithGroupName("pgonce"),
		producer.WithInstanceName(newInstance()),
		producer.WithQueueSelector(oneBroker{producer.NewHashQueueSelector()}),
		producer.WithSendMsgTimeout(sendTimeout),
		producer.WithRetry(0),
	)
	if err == nil {
		err = p.Start()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("rocketmq: start a producer: %w", err), routes.Close())
	}
	return &Publisher{producer: p, routes: routes}, nil
}

// Publish sends messages in turn, and stops at the first failure. It waits for
// each reply at most 10 seconds.
//
// The error wraps relay.ErrTopicUnavailable if the topic is missing, forbidden,
// on several brokers or neither FIFO nor NORMAL, and relay.ErrRejected if the
// message is too large.
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	if err := checkName("topic", topic); err != nil {
		return fmt.Errorf("%w: %w", relay.ErrTopicUnavailable, err)
	}
	for _, m := range messages {
		if err := p.publish(topic, m); err != nil {
			return fmt.Errorf("publish to %s: %w", topic, err)
		}
	}
	return nil
}

// publish learns the topic's type from a refusal, as the client cannot ask for it.
func (p *Publisher) publish(topic string, m *message.Message) error {
	known, _ := p.fifo.Load(topic)
	fifo := known == true
	err := p.send(topic, m, fifo)
	if errors.Is(err, errMessageType) {
		if err = p.send(topic, m, !fifo); err == nil {
			p.fifo.Store(topic, !fifo)
		}
	}
	return err
}

func (p *Publisher) send(topic string, m *message.Message, fifo bool) error {
	out := encode(topic, m)
	if fifo {
		out.WithProperty(messageGroup, out.GetShardingKey())
	}
	if headers := len(out.MarshallProperties()); len(out.Body) > maxMessageBytes || headers > maxHeaderBytes {
		return fmt.Errorf("%w: the payload has %d bytes and the headers %d, and the most are %d and %d",
			relay.ErrRejected, len(out.Body), headers, maxMessageBytes, maxHeaderBytes)
	}
	result, err := p.producer.SendSync(m.Context(), out)
	switch {
	case err != nil && out.Queue == nil:
		return cmp.Or(p.routes.check(m.Context(), topic), fmt.Errorf("%w: keep it on exactly one broker: %w", relay.ErrTopicUnavailable, err))
	case err != nil:
		return classify(err)
	case result.Status != primitive.SendOK:
		// The client reports these as successes.
		return fmt.Errorf("the broker has not flushed or replicated the message (status %d)", result.Status)
	}
	return nil
}

// classify reads the broker's code from the error's text, the only place where the client puts it.
func classify(err error) error {
	var code int
	_, _ = fmt.Sscanf(err.Error(), "CODE: %d,", &code)
	switch code {
	case messageIllegal:
		// The proxy uses this code for the topic's type too. Only its words tell that from a bad message.
		if strings.Contains(err.Error(), "TopicMessageType") {
			return fmt.Errorf("%w: %w: %w", relay.ErrTopicUnavailable, errMessageType, err)
		}
		return fmt.Errorf("%w: %w", relay.ErrRejected, err)
	case noPermission, topicNotExist:
		return fmt.Errorf("%w: %w", relay.ErrTopicUnavailable, err)
	}
	return err
}

// Ping returns nil if a name server answers. Brokers are reached only by publishing.
func (p *Publisher) Ping(ctx context.Context) error {
	// The client remembers routes, so only a topic that has none is asked for each time.
	// It also takes no notice of a context.
	_, err := detach.Call(ctx, 0, func() (struct{}, error) { return struct{}{}, p.routes.check(ctx, "pgonce-no-such-topic") })
	if err == nil || errors.Is(err, relay.ErrTopicUnavailable) {
		return nil
	}
	return fmt.Errorf("reach RocketMQ: %w", err)
}

// Close closes the connections.
func (p *Publisher) Close() error { return errors.Join(p.producer.Shutdown(), p.routes.Close()) }

// oneBroker selects no queue of a topic that is on several brokers. It leaves
// its choice in the message, which tells a missing route from a failed send.
type oneBroker struct{ producer.QueueSelector }

func (s oneBroker) Select(m *primitive.Message, queues []*primitive.MessageQueue, lastBroker string) *primitive.MessageQueue {
	for _, queue := range queues {
		if queue.BrokerName != queues[0].BrokerName {
			return nil
		}
	}
	m.Queue = s.QueueSelector.Select(m, queues, lastBroker)
	return m.Queue
}
