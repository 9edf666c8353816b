package rabbitmq

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// Subscriber is watermill-amqp's Subscriber with the settings that keep order.
// It delivers one message of a topic at a time, from a classic queue. It is for
// Watermill routers: an inbox is faster with a [Source].
//
// Each connection gets a new watermill-amqp Subscriber, because that type's own
// reconnection races with its subscriptions, and only closing it frees an
// unanswered message.
type Subscriber struct {
	config  Config
	group   string
	open    context.Context
	close   context.CancelFunc
	mu      sync.Mutex // orders additions to running before the wait for it
	running sync.WaitGroup
}

// NewSubscriber checks its arguments and returns a member of a group. It
// connects in Subscribe.
func NewSubscriber(config Config, group string) (*Subscriber, error) {
	config, err := config.checked()
	if err != nil {
		return nil, err
	}
	s := &Subscriber{config: config, group: strings.TrimSpace(group)}
	if s.group == "" {
		return nil, errors.New("rabbitmq: the group is empty: name one, such as the inbox's consumer")
	}
	s.open, s.close = context.WithCancel(context.Background())
	return s, nil
}

// SubscribeInitialize declares the topic's exchange and the group's queue, which
// keeps events from then on. Subscribe does so too.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	stock, err := s.connect(s.open, topic)
	if err != nil {
		return err
	}
	return errors.Join(stock.SubscribeInitialize(topic), stock.Close())
}

// Subscribe delivers the topic's messages, one at a time, until ctx is done or
// the subscriber is closed. Once it has succeeded, it rides out outages.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() != nil {
		return nil, errClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	detach := context.AfterFunc(s.open, cancel)
	forward, err := s.session(ctx, topic)
	if err != nil {
		detach()
		cancel()
		return nil, err
	}
	out := make(chan *message.Message)
	s.running.Go(func() {
		defer close(out)
		defer detach()
		var trouble pace.Trouble
		forward(out)
		for waits := pace.Backoff(100*time.Millisecond, 2*time.Second); pace.Sleep(ctx, waits.NextBackOff()); {
			if forward, err := s.session(ctx, topic); err == nil {
				waits.Reset()
				forward(out)
			} else if trouble.Fail(err) {
				s.config.Logger.Warn("cannot subscribe to RabbitMQ, retrying", "topic", topic, "error", err)
			}
		}
	})
	return out, nil
}

// session subscribes on a new connection. forward passes its messages on until
// the connection or ctx ends, and then closes it.
func (s *Subscriber) session(ctx context.Context, topic string) (forward func(chan<- *message.Message), err error) {
	stock, err := s.connect(ctx, topic)
	if err != nil {
		return nil, err
	}
	conn := stock.Connection()
	lost := conn.NotifyClose(make(chan *amqp.Error, 1))
	messages, err := stock.Subscribe(context.WithoutCancel(ctx), topic)
	if err != nil {
		return nil, errors.Join(err, stock.Close())
	}
	return func(out chan<- *message.Message) {
		defer func() {
			impatience := time.AfterFunc(closeTimeout, func() { _ = conn.CloseDeadline(time.Now()) })
			defer impatience.Stop()
			_ = stock.Close()
		}()
		var next *message.Message
		for from, to := messages, (chan<- *message.Message)(nil); ; {
			select {
			case next = <-from:
				from, to = nil, out
			case to <- next:
				from, to = messages, nil
			case <-lost: //nolint:errcheck // watermill-amqp logs the cause.
				return
			case <-ctx.Done():
				return
			}
		}
	}, nil
}

func (s *Subscriber) connect(ctx context.Context, topic string) (*wmamqp.Subscriber, error) {
	queue, err := queueName(topic, s.group)
	if err != nil {
		return nil, err
	}
	// Dialling ends when this function returns, so watermill-amqp cannot reconnect by itself.
	dialling, dialled := context.WithCancel(ctx)
	defer dialled()
	config := wmamqp.NewDurablePubSubConfig(s.config.URL, wmamqp.GenerateQueueNameConstant(queue))
	config.Connection.AmqpConfig = new(s.config.settings(dialling, ctx))
	config.Marshaler = tolerantMarshaler{}
	config.Queue.Arguments = classicQueue()
	config.Consume.Qos.PrefetchCount = 1
	return wmamqp.NewSubscriber(config, watermill.NewSlogLogger(s.config.Logger))
}

// Close ends the subscriptions. Unacknowledged messages return to their queues.
func (s *Subscriber) Close() error {
	s.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running.Wait()
	return nil
}

// tolerantMarshaler reads headers of any type. The default one refuses all but
// strings, and such a message would come back for ever, ahead of the whole queue.
type tolerantMarshaler struct{ wmamqp.DefaultMarshaler }

func (tolerantMarshaler) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
	if delivery.Acknowledger == nil {
		// watermill-amqp reads this from a closed Go channel. It is no message.
		return nil, amqp.ErrClosed
	}
	headers, payload := contentOf(delivery)
	msg := message.NewMessage(headers[wire.WatermillID], payload)
	delete(headers, wire.WatermillID)
	msg.Metadata = headers
	return msg, nil
}
