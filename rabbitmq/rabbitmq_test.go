package rabbitmq_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgonce/pgonce/conformance"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/brokertest"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/rabbitmq"
	"github.com/pgonce/pgonce/relay"
)

func TestMain(m *testing.M) {
	// watermill-amqp leaves this one waiting for each connection that is lost.
	testenv.Main(m, goleak.IgnoreAnyFunction("github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp.(*ConnectionWrapper).handleConnectionClose"))
}

func (s *server) broker() conformance.Broker {
	config := rabbitmq.Config{URL: s.url, Logger: slog.New(slog.DiscardHandler)}
	return conformance.Broker{
		CreateTopic: func(_ context.Context, topic string) error {
			subscriber, err := rabbitmq.NewSubscriber(config, topic)
			if err != nil {
				return err
			}
			return subscriber.SubscribeInitialize(topic)
		},
		NewPublisher:  func() (message.Publisher, error) { return rabbitmq.NewPublisher(config) },
		NewSubscriber: func(group string) (message.Subscriber, error) { return rabbitmq.NewSubscriber(config, group) },
		Restart:       s.restart,
		Tombstones:    true,
	}
}

type path struct {
	name string
	conformance.Broker
}

// paths are the ways in which an inbox can read RabbitMQ.
func (s *server) paths() []path {
	withSource := func(quorum bool) conformance.Broker {
		broker := s.broker()
		broker.NewSubscriber = nil
		broker.NewSource = func(topic string) (inbox.Source, error) { return s.source(topic, quorum) }
		broker.CreateTopic = func(ctx context.Context, topic string) error {
			source, err := s.source(topic, quorum)
			if err != nil {
				return err
			}
			return source.Declare(ctx, topic)
		}
		return broker
	}
	return []path{{"Subscriber", s.broker()}, {"Source", withSource(false)}, {"QuorumSource", withSource(true)}}
}

func (s *server) source(topic string, quorum bool) (*rabbitmq.Source, error) {
	return rabbitmq.NewSource(rabbitmq.Config{URL: s.url, Logger: slog.New(slog.DiscardHandler)}, rabbitmq.SourceConfig{Topics: []string{topic}, Quorum: quorum})
}

func TestRabbitMQ(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	t.Run("AnUnroutableEventIsNotDelivered", s.unroutableEventIsNotDelivered)
	t.Run("AnEventThatCanNeverFitIsRejectedAlone", s.eventThatCanNeverFitIsRejectedAlone)
	t.Run("AHeaderThatIsNoStringBlocksNothing", s.headerThatIsNoStringBlocksNothing)
	t.Run("TheProgramsSurviveSIGKILL", s.programsSurviveSIGKILL)
	t.Run("WhatComesAgainIsInOrder/classic", func(t *testing.T) { s.whatComesAgainIsInOrder(t, false) })
	t.Run("WhatComesAgainIsInOrder/quorum", func(t *testing.T) { s.whatComesAgainIsInOrder(t, true) })
	t.Run("AQueueOfAnotherTypeIsAnError", s.queueOfAnotherTypeIsAnError)
	t.Run("PingTellsAWrongPassword", s.pingTellsAWrongPassword)

	// The three suites run side by side, and share one restart of the server.
	var suites, atRestart sync.WaitGroup
	restart := sync.OnceValue(func() error {
		atRestart.Wait()
		return s.restart(t.Context())
	})
	paths := s.paths()
	atRestart.Add(len(paths))
	for _, path := range paths {
		arrive := sync.OnceFunc(atRestart.Done)
		path.Restart = func(context.Context) error {
			arrive()
			return restart()
		}
		suites.Go(func() {
			defer arrive()
			t.Run(path.name, func(t *testing.T) { conformance.Run(t, testenv.DatabaseURL(t), path.Broker) })
		})
	}
	suites.Wait()
}

func BenchmarkRabbitMQ(b *testing.B) {
	database := testenv.OwnPostgres(b, stack.PostgresOptions{}).URL()
	for _, path := range startServer(b).paths() {
		b.Run(path.name, func(b *testing.B) { conformance.Benchmark(b, database, path.Broker) })
	}
}

func (s *server) publisher(t *testing.T) message.Publisher {
	publisher, err := s.broker().NewPublisher()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	return publisher
}

// subscribe returns a function that waits for a message and acknowledges it.
func (s *server) subscribe(t *testing.T, topic string) (next func() *message.Message) {
	subscriber, err := s.broker().NewSubscriber(topic)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, subscriber.Close()) })
	messages, err := subscriber.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	return func() *message.Message {
		select {
		case m := <-messages:
			m.Ack()
			return m
		case <-time.After(testenv.Patience):
			t.Fatal("no message came")
			return nil
		}
	}
}

func (s *server) channel(t *testing.T) *amqp.Channel {
	conn, err := amqp.Dial(s.url)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close()) })
	ch, err := conn.Channel()
	require.NoError(t, err)
	return ch
}

func (s *server) unroutableEventIsNotDelivered(t *testing.T) {
	publisher, topic := s.publisher(t), testenv.Name()
	require.ErrorIs(t, publisher.Publish(topic, message.NewMessage("no exchange", nil)), relay.ErrTopicUnavailable)

	require.NoError(t, s.channel(t).ExchangeDeclare(topic, "fanout", true, false, false, false, nil))
	// More than the publisher has channels, so each is used again after a return.
	for range 250 {
		require.ErrorIs(t, publisher.Publish(topic, message.NewMessage("no queue", nil)), relay.ErrTopicUnavailable)
	}

	next := s.subscribe(t, topic)
	require.NoError(t, publisher.Publish(topic, message.NewMessage("routed", nil)))
	require.Equal(t, "routed", next().UUID)
}

func (s *server) eventThatCanNeverFitIsRejectedAlone(t *testing.T) {
	publisher, topic := s.publisher(t), testenv.Name()
	next := s.subscribe(t, topic)
	for name, m := range map[string]*message.Message{
		"a large payload": {Payload: make([]byte, maxMessageSize+1)},
		"a large header":  {Metadata: message.Metadata{"name": strings.Repeat("x", 140_000)}},
		"a long name":     {Metadata: message.Metadata{strings.Repeat("x", 256): "value"}},
		"a routing name":  {Metadata: message.Metadata{"CC": "value"}},
	} {
		require.ErrorIs(t, publisher.Publish(topic, m), relay.ErrRejected, name)
		require.NoError(t, publisher.Publish(topic, message.NewMessage("after "+name, nil)))
		require.Equal(t, "after "+name, next().UUID)
	}
}

func (s *server) headerThatIsNoStringBlocksNothing(t *testing.T) {
	topic := testenv.Name()
	next := s.subscribe(t, topic)
	foreign := amqp.Publishing{Headers: amqp.Table{"count": int32(7), "raw": []byte("bytes"), "id": nil}}
	require.NoError(t, s.channel(t).PublishWithContext(t.Context(), topic, "", false, false, foreign))
	require.Equal(t, message.Metadata{"count": "7", "raw": "bytes"}, next().Metadata)
}

func TestBadSettingsAreNamedWithoutThePassword(t *testing.T) {
	t.Parallel()
	for _, config := range []rabbitmq.Config{
		{},
		{URL: "amqp://user:secret@127.0.0.1:port/"},
		{URL: "http://user:secret@127.0.0.1/"},
		{URL: "amqp://user:secret@127.0.0.1/", TLS: &tls.Config{}},
	} {
		_, err := rabbitmq.NewPublisher(config)
		require.ErrorContains(t, err, "Config.URL")
		require.NotContains(t, fmt.Sprintf("%v %+v %#v", err, config, config), "secret")
	}
	_, err := rabbitmq.NewSubscriber(rabbitmq.Config{URL: "amqp://127.0.0.1"}, " ")
	require.ErrorContains(t, err, "group")
	config := rabbitmq.Config{URL: "amqp://user:secret@127.0.0.1/"}
	_, err = rabbitmq.NewSource(config, rabbitmq.SourceConfig{Topics: []string{" "}})
	require.ErrorContains(t, err, "SourceConfig.Topics")
	source, err := rabbitmq.NewSource(config, rabbitmq.SourceConfig{Topics: []string{"orders"}})
	require.NoError(t, err)
	require.NotContains(t, fmt.Sprintf("%v %+v %#v", source, source, source), "secret")
	require.Error(t, source.Ready(), "it has not subscribed")
}

func (s *server) programsSurviveSIGKILL(t *testing.T) {
	// No queue exists yet, so the first events wait in the outbox for the consumer.
	brokertest.Programs(t, "RabbitMQ", "RABBITMQ_URL="+s.url)
}
