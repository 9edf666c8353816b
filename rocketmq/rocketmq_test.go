package rocketmq_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/apache/rocketmq-client-go/v2/rlog"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgonce/pgonce/conformance"
	"github.com/pgonce/pgonce/internal/testkit/brokertest"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/relay"
	"github.com/pgonce/pgonce/rocketmq"
)

func TestMain(m *testing.M) {
	rlog.SetLogLevel("fatal")
	// The client's timers and long polls outlast its shutdown.
	const client = "github.com/apache/rocketmq-client-go/v2/"
	testenv.Main(m,
		goleak.IgnoreAnyFunction(client+"primitive.WithRecover"),
		goleak.IgnoreAnyFunction(client+"consumer.(*pushConsumer).pullMessage"),
		goleak.IgnoreAnyFunction("github.com/patrickmn/go-cache.(*janitor).Run"))
}

func (s *server) broker() conformance.Broker {
	config := rocketmq.Config{NameServers: []string{" localhost:" + stack.PortOf(s.nameServer) + "; "}}
	return conformance.Broker{
		CreateTopic:   s.createTopic,
		NewPublisher:  func() (message.Publisher, error) { return rocketmq.NewPublisher(config) },
		NewSubscriber: func(group string) (message.Subscriber, error) { return rocketmq.NewSubscriber(config, group) },
		Restart:       s.restart,
		Tombstones:    true,
	}
}

func TestRocketMQ(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	t.Run("TheKeyIsTheBizIDAndTheMsgIDStaysBehind", s.keyIsTheBizID)
	t.Run("FailuresSayWhatIsAtFault", s.failuresSayWhatIsAtFault)
	// These wait for the client's timers, so they run beside the suite, whose restart waits for them.
	var examples sync.WaitGroup
	defer examples.Wait()
	examples.Go(func() { t.Run("TheProgramsSurviveSIGKILL", s.programsSurviveSIGKILL) })
	broker := s.broker()
	broker.Restart = func(ctx context.Context) error {
		examples.Wait()
		return s.restart(ctx)
	}
	conformance.Run(t, testenv.DatabaseURL(t), broker)
}

func BenchmarkRocketMQ(b *testing.B) {
	conformance.Benchmark(b, testenv.OwnPostgres(b, stack.PostgresOptions{}).URL(), startServer(b).broker())
}

func (s *server) publisher(t *testing.T) (_ message.Publisher, topic string) {
	topic = testenv.Name()
	require.NoError(t, s.createTopic(t.Context(), topic))
	publisher, err := s.broker().NewPublisher()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	return publisher, topic
}

func (s *server) keyIsTheBizID(t *testing.T) {
	publisher, topic := s.publisher(t)
	sent := message.NewMessage("event-1", []byte("payload"))
	sent.Metadata = message.Metadata{wire.BizID: "order-1", wire.Key: "customer-1"}
	require.NoError(t, publisher.Publish(topic, sent))

	got := s.subscribe(t, topic)()
	require.Equal(t, "event-1", got.UUID)
	require.Equal(t, message.Metadata{wire.BizID: "order-1", wire.Key: "customer-1", "KEYS": "order-1"}, got.Metadata)
}

// subscribe returns a function that waits for the topic's next message and acknowledges it.
func (s *server) subscribe(t *testing.T, topic string) (next func() *message.Message) {
	subscriber, err := s.broker().NewSubscriber("group")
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

func (s *server) failuresSayWhatIsAtFault(t *testing.T) {
	publisher, topic := s.publisher(t)
	require.ErrorIs(t, publisher.Publish("missing", message.NewMessage("id", nil)), relay.ErrTopicUnavailable)
	require.ErrorIs(t, publisher.Publish("no.dots", message.NewMessage("id", nil)), relay.ErrTopicUnavailable)
	noise := make([]byte, 17<<20) // The client compresses anything else.
	rand.Read(noise)
	for name, m := range map[string]*message.Message{
		"over the broker's limit": {Payload: noise[:2*maxMessageSize]},
		"over a frame":            {Payload: noise},
		"a large header":          {Metadata: message.Metadata{"name": strings.Repeat("x", 40_000)}},
	} {
		require.ErrorIs(t, publisher.Publish(topic, m), relay.ErrRejected, name)
	}
	require.NoError(t, publisher.Publish(topic, message.NewMessage("id", []byte("small"))))
}

func TestBadSettingsAreNamed(t *testing.T) {
	t.Parallel()
	for field, config := range map[string]rocketmq.Config{
		"NameServers is empty": {NameServers: []string{" , "}},
		"host:port":            {NameServers: []string{"tcp://127.0.0.1:1"}},
		"SecretKey":            {NameServers: []string{"127.0.0.1:1"}, AccessKey: "key"},
	} {
		_, err := rocketmq.NewSubscriber(config, "group")
		require.ErrorContains(t, err, field)
	}
	_, err := rocketmq.NewSubscriber(rocketmq.Config{NameServers: []string{"127.0.0.1:1"}}, "no.dots")
	require.ErrorContains(t, err, "group")
	subscriber, err := rocketmq.NewSubscriber(rocketmq.Config{NameServers: []string{"127.0.0.1:1"}}, strings.Repeat("g", 60))
	require.NoError(t, err)
	_, err = subscriber.Subscribe(t.Context(), strings.Repeat("t", 60))
	require.ErrorContains(t, err, "shorten")
}

func TestAnOutageIsNoFaultOfTheTopicAndLeavesNothingBehind(t *testing.T) {
	config := rocketmq.Config{NameServers: []string{stack.FreeAddr()}, AccessKey: "key", SecretKey: "hidden"}
	require.NotContains(t, fmt.Sprintf("%+v %#v", config, config), "hidden")

	subscriber, err := rocketmq.NewSubscriber(config, "group")
	require.NoError(t, err)
	before := runtime.NumGoroutine()
	for range 20 {
		_, err = subscriber.Subscribe(t.Context(), "topic")
		require.ErrorContains(t, err, "no name server answers")
	}
	testenv.Eventually(t, "the attempts' goroutines to end", func() bool { return runtime.NumGoroutine() < before+20 })
	require.NoError(t, subscriber.Close())

	publisher, err := rocketmq.NewPublisher(config)
	require.NoError(t, err)
	err = publisher.Publish("topic", message.NewMessage("id", nil))
	require.ErrorContains(t, err, "no name server answers")
	require.NotErrorIs(t, err, relay.ErrTopicUnavailable)
	require.NoError(t, publisher.Close())
}

func (s *server) programsSurviveSIGKILL(t *testing.T) {
	require.NoError(t, s.createTopic(t.Context(), "orders"))
	brokertest.Programs(t, "RocketMQ", "NAMESRV_ADDR="+s.nameServer)
}
