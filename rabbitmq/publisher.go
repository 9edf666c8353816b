package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	wmamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/relay"
)

const (
	// maxChannels stays under the 128 that some hosted servers allow a connection.
	maxChannels = 120
	// channelsPerTopic leaves some to the other topics while a queue withholds its confirms.
	channelsPerTopic = 100
	confirmTimeout   = 30 * time.Second
	// frameReserve is room in a header frame for all but the metadata and the UUID.
	frameReserve = 160
	// tombstoneHeader marks an empty body as a nil payload, which AMQP has no word for.
	tombstoneHeader = "pgonce_tombstone"
)

var errClosed = errors.New("rabbitmq: closed")

// Publisher sends persistent messages and waits for the server to confirm each.
// It is safe for concurrent use.
//
// It replaces watermill-amqp's Publisher, which takes the confirmation of a
// message that reached no queue for a delivery.
type Publisher struct {
	config Config
	open   context.Context
	close  context.CancelFunc
	// channels are those that no call is using. A call has one to itself, so a
	// returned message or an error on it is that call's. Whoever takes a nil opens one.
	channels chan *channel
	// topics are the places that a call takes before it waits for a channel.
	topics *pace.Shares

	mu   sync.Mutex
	conn *amqp.Connection
}

type channel struct {
	*amqp.Channel
	frameSize int
	returned  chan amqp.Return
	closed    chan *amqp.Error
}

// NewPublisher checks config and returns a publisher that connects on first
// use, and again after an outage.
func NewPublisher(config Config) (*Publisher, error) {
	config, err := config.checked()
	if err != nil {
		return nil, err
	}
	p := &Publisher{config: config, channels: make(chan *channel, maxChannels), topics: pace.NewShares(channelsPerTopic)}
	p.open, p.close = context.WithCancel(context.Background())
	for range maxChannels {
		p.channels <- nil
	}
	return p, nil
}

// Publish sends messages in turn to the exchange named topic, and stops at the
// first failure. It waits for each at most 30 seconds, or until its context is done.
//
// The error wraps relay.ErrTopicUnavailable if the exchange is missing or
// forbidden or routes to no queue, and relay.ErrRejected if the server can
// never take the message, as when it is too large.
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	for _, m := range messages {
		if err := p.onChannel(m.Context(), topic, func(ch *channel) error { return ch.send(topic, m) }); err != nil {
			return fmt.Errorf("publish to exchange %q: %w", topic, err)
		}
	}
	return nil
}

// Ping returns nil if the server answers, and connects if need be.
func (p *Publisher) Ping(ctx context.Context) error {
	// Setting a prefetch takes a round trip, needs no permission and means nothing to a publisher.
	if err := p.onChannel(ctx, "", func(ch *channel) error { return ch.Qos(0, 0, false) }); err != nil {
		return fmt.Errorf("reach %v: %w", p.config, err)
	}
	return nil
}

// onChannel calls use with a channel that no other call has, from a topic's share of them.
func (p *Publisher) onChannel(ctx context.Context, topic string, use func(*channel) error) error {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	release, err := p.topics.Take(ctx, topic)
	if err != nil {
		return err
	}
	var ch *channel
	select {
	case ch = <-p.channels:
	case <-ctx.Done():
		release()
		return ctx.Err()
	}
	// The client's calls take no notice of a context. One that outlasts ctx keeps its
	// channel and its place until it ends. So at most maxChannels calls wait for a blocked
	// server, and retries add no messages to a blocked queue beyond channelsPerTopic.
	_, err = detach.Call(ctx, 0, func() (_ struct{}, err error) {
		defer func() { p.channels <- ch; release() }()
		if ch == nil || ch.IsClosed() {
			ch, err = p.openChannel()
		}
		if err == nil {
			err = use(ch)
		}
		return struct{}{}, err
	})
	return err
}

func (p *Publisher) connection() (_ *amqp.Connection, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open.Err() != nil {
		return nil, errClosed
	}
	if p.conn == nil || p.conn.IsClosed() {
		conn, err := amqp.DialConfig(p.config.URL, p.config.settings(p.open, p.open))
		if err != nil {
			return nil, fmt.Errorf("connect: %w", err)
		}
		p.conn = conn
	}
	return p.conn, nil
}

func (p *Publisher) openChannel() (*channel, error) {
	conn, err := p.connection()
	if err != nil {
		return nil, err
	}
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	if err := ch.Confirm(false); err != nil {
		return nil, errors.Join(err, ch.Close())
	}
	return &channel{ch, conn.Config.FrameSize, ch.NotifyReturn(make(chan amqp.Return, 1)), ch.NotifyClose(make(chan *amqp.Error, 1))}, nil
}

func (ch *channel) send(topic string, m *message.Message) error {
	if err := ch.checkHeaders(m); err != nil {
		return err
	}
	publishing, err := wmamqp.DefaultMarshaler{}.Marshal(m)
	if err != nil {
		return err
	}
	if m.Payload == nil {
		publishing.Headers[tombstoneHeader] = "true"
	}
	const mandatory, immediate = true, false
	confirmation, err := ch.PublishWithDeferredConfirm(topic, "", mandatory, immediate, publishing)
	if err != nil {
		return err
	}
	confirmed := confirmation.Wait()
	// The server returns an unroutable message first, and then confirms it.
	select {
	case _, returned := <-ch.returned:
		if returned {
			return fmt.Errorf("%w: no queue is bound to it; start a consumer, which declares one", relay.ErrTopicUnavailable)
		}
	default:
	}
	switch {
	case confirmed:
		return nil
	case ch.IsClosed():
		return classify(<-ch.closed)
	}
	return errors.New("a queue refused the message; it may be full")
}

// checkHeaders refuses what would break the connection for every other message.
func (ch *channel) checkHeaders(m *message.Message) error {
	size := frameReserve + len(m.UUID)
	for name, value := range m.Metadata {
		if len(name) > maxShortString {
			return fmt.Errorf("%w: a header's name has %d bytes, and AMQP allows %d", relay.ErrRejected, len(name), maxShortString)
		}
		size += len(name) + len(value) + 6 // two lengths and a type
	}
	if ch.frameSize > 0 && size > ch.frameSize {
		return fmt.Errorf("%w: the headers take %d bytes, and the server's frame_max is %d", relay.ErrRejected, size, ch.frameSize)
	}
	return nil
}

func classify(cause *amqp.Error) error {
	switch {
	case cause == nil:
		return amqp.ErrClosed
	case cause.Server && (cause.Code == amqp.NotFound || cause.Code == amqp.AccessRefused):
		return fmt.Errorf("%w: %w", relay.ErrTopicUnavailable, cause)
	case cause.Server && cause.Code == amqp.PreconditionFailed:
		return fmt.Errorf("%w: %w", relay.ErrRejected, cause)
	}
	return cause
}

// Close fails the calls in progress and closes the connection.
func (p *Publisher) Close() error {
	p.close()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn == nil {
		return nil
	}
	if err := p.conn.CloseDeadline(time.Now().Add(closeTimeout)); !errors.Is(err, amqp.ErrClosed) {
		return err
	}
	return nil
}
