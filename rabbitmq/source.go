package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// prefetch is how many messages of a topic a Source holds unacknowledged.
//
// It is no setting, because order on a quorum queue needs it to be the same in all
// members. Such a queue lines up returned messages in the order of their return. If
// one member returned messages 1 to 256, and the next took and returned only 1 to 10,
// the third would get 11 first.
const prefetch = 256

var _ inbox.Source = (*Source)(nil)

// SourceConfig says what a Source reads. Only Topics is required.
type SourceConfig struct {
	// Topics need not exist yet.
	Topics []string
	// Group names the queues, as in "topic:group". The default is the inbox's consumer name.
	Group string
	// Quorum declares quorum queues, which a cluster replicates, instead of classic
	// ones. A queue that exists cannot change its type.
	Quorum bool
}

// Source reads topics for an inbox, as a member of a group. It takes up to 256
// messages of each topic ahead, so that the inbox applies many keys at once.
type Source struct {
	config  Config
	options SourceConfig
	readers []*reader
}

// reader reads one topic, on a connection of its own.
type reader struct {
	topic string
	// trouble is empty while the topic is subscribed to.
	trouble pace.Trouble
}

// NewSource checks its arguments and returns a source that connects in Consume.
func NewSource(config Config, options SourceConfig) (*Source, error) {
	config, err := config.checked()
	if err != nil {
		return nil, err
	}
	s := &Source{config: config, options: SourceConfig{Group: strings.TrimSpace(options.Group), Quorum: options.Quorum}}
	for _, topic := range options.Topics {
		if topic = strings.TrimSpace(topic); topic != "" && !slices.Contains(s.options.Topics, topic) {
			r := &reader{topic: topic}
			r.trouble.Fail(errNotSubscribed)
			s.options.Topics, s.readers = append(s.options.Topics, topic), append(s.readers, r)
		}
	}
	if len(s.readers) == 0 {
		return nil, errors.New("rabbitmq: SourceConfig.Topics is empty: name at least one")
	}
	return s, nil
}

var errNotSubscribed = errors.New("not subscribed")

// Format prints no secret, whatever the verb.
func (s *Source) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprint(f, s.options.Topics, " from ", s.config)
}

// Topics names what the source reads.
func (s *Source) Topics() []string { return slices.Clone(s.options.Topics) }

// Ready returns nil while every topic is subscribed to, as the active member or a standby.
func (s *Source) Ready() error {
	for _, r := range s.readers {
		if err := r.trouble.Err(); err != nil {
			return fmt.Errorf("read %s from RabbitMQ: %w", r.topic, err)
		}
	}
	return nil
}

// Declare creates the topics' exchanges and a consumer's queues, which keep events
// from then on. Consume does so too.
func (s *Source) Declare(ctx context.Context, consumer string) error {
	for _, r := range s.readers {
		queue, err := queueName(r.topic, cmp.Or(s.options.Group, consumer))
		if err != nil {
			return err
		}
		err = s.onChannel(ctx, ctx, func(ch *amqp.Channel) error { return s.declare(ch, r.topic, queue) })
		if err != nil {
			return err
		}
	}
	return nil
}

// Consume implements [inbox.Source]. It rides out outages, and returns an error if a
// queue or an exchange exists with other settings.
func (s *Source) Consume(ctx context.Context, consumer string, deliver func(context.Context, []inbox.Record)) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, r := range s.readers {
		group.Go(func() error {
			defer r.trouble.Fail(errNotSubscribed)
			return s.read(ctx, r, cmp.Or(s.options.Group, consumer), deliver)
		})
	}
	return group.Wait()
}

func (s *Source) read(ctx context.Context, r *reader, group string, deliver func(context.Context, []inbox.Record)) error {
	queue, err := queueName(r.topic, group)
	if err != nil {
		return err
	}
	var logged pace.Trouble
	// The connection outlasts ctx, for the acknowledgements of handlers in flight.
	life, end := pace.Linger(ctx, drainTimeout)
	defer end()
	for waits := pace.Backoff(100*time.Millisecond, 2*time.Second); ; {
		err := s.onChannel(ctx, life, func(ch *amqp.Channel) error {
			deliveries, err := s.subscribe(ch, r.topic, queue)
			if err != nil {
				return err
			}
			r.trouble.Clear()
			waits.Reset()
			return passOn(ctx, ch, deliveries, r.topic, deliver)
		})
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, errOtherSettings):
			return err
		}
		if r.trouble.Fail(err); logged.Fail(err) {
			s.config.Logger.Warn("cannot read from RabbitMQ, retrying", "topic", r.topic, "error", err)
		}
		if !pace.Sleep(ctx, waits.NextBackOff()) {
			return nil
		}
	}
}

// onChannel calls use with a new connection's channel, and then closes both, which
// returns what is unacknowledged to its queue.
func (s *Source) onChannel(dialling, life context.Context, use func(*amqp.Channel) error) error {
	conn, err := amqp.DialConfig(s.config.URL, s.config.settings(dialling, life))
	if err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	defer func() { _ = conn.CloseDeadline(time.Now().Add(closeTimeout)) }()
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	return use(ch)
}

var errOtherSettings = errors.New("it exists with other settings: check SourceConfig.Quorum, or use another group")

func (s *Source) declare(ch *amqp.Channel, topic, queue string) error {
	arguments := classicQueue()
	if s.options.Quorum {
		// RabbitMQ 4 drops a message after 20 deliveries, unless the queue has a limit of its own.
		arguments["x-queue-type"], arguments["x-delivery-limit"] = "quorum", int32(math.MaxInt32)
	}
	const durable = true
	err := ch.ExchangeDeclare(topic, amqp.ExchangeFanout, durable, false, false, false, nil)
	if err == nil {
		_, err = ch.QueueDeclare(queue, durable, false, false, false, arguments)
	}
	if err == nil {
		err = ch.QueueBind(queue, "", topic, false, nil)
	}
	if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Code == amqp.PreconditionFailed {
		err = fmt.Errorf("%w: %w", err, errOtherSettings)
	}
	if err != nil {
		return fmt.Errorf("declare the queue %q and its exchange: %w", queue, err)
	}
	return nil
}

func (s *Source) subscribe(ch *amqp.Channel, topic, queue string) (<-chan amqp.Delivery, error) {
	if err := s.declare(ch, topic, queue); err != nil {
		return nil, err
	}
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return ch.Consume(queue, "", false, false, false, false, nil)
}

// passOn gives deliveries to the inbox and acknowledges those that are done, until ctx
// ends, the subscription is lost or the inbox gives one up. It returns when all are answered.
//
// It never rejects a message and never cancels the subscription. After either, the
// server would send later messages while earlier ones of their keys are still out.
// Closing the connection returns them all in one step.
func passOn(ctx context.Context, ch *amqp.Channel, deliveries <-chan amqp.Delivery, topic string, deliver func(context.Context, []inbox.Record)) error {
	owned, disown := context.WithCancelCause(ctx)
	defer disown(nil)
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	type answer struct {
		tag uint64
		err error
	}
	answers := make(chan answer, prefetch) // Room for all, so Done never blocks.
	owed := 0
	settle := func(a answer) {
		if owed--; a.err == nil {
			_ = ch.Ack(a.tag, false) // If this is lost, the message comes again as a duplicate.
		}
	}
	for owned.Err() == nil {
		select {
		case <-owned.Done():
		case a := <-answers:
			settle(a)
		case delivery, open := <-deliveries:
			if !open {
				disown(whyEnded(closed))
				break
			}
			record := inbox.Record{Topic: topic, Done: func(err error) {
				if err != nil {
					disown(fmt.Errorf("a message was given up: %w", err))
				}
				answers <- answer{delivery.DeliveryTag, err}
			}}
			record.Headers, record.Payload = contentOf(delivery)
			record.Key = record.Headers[wire.Key]
			owed++
			deliver(owned, []inbox.Record{record})
		}
	}
	for owed > 0 {
		settle(<-answers)
	}
	return context.Cause(owned)
}

func whyEnded(closed <-chan *amqp.Error) error {
	select {
	case cause := <-closed:
		return cmp.Or(cause, amqp.ErrClosed)
	default:
		return errors.New("the server ended the subscription, as it does when the queue is deleted")
	}
}
