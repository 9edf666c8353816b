package kafka_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
)

func kcat(t *testing.T, input string, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), testenv.Program(t, "kcat"), append([]string{"-q", "-b", strings.Join(testenv.Brokers(t), ",")}, args...)...)
	command.Stdin = strings.NewReader(input)
	output, err := command.Output()
	require.NoError(t, err)
	return string(output)
}

func TestStockClientsReadTheWireFormat(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	m := relayed(t, 1)[0]
	m.Payload = []byte(`{"sku":"A"}`)
	publish(t, newPublisher(t, config), topic, m)

	settings := wmkafka.DefaultSaramaSubscriberConfig()
	settings.Version, settings.Consumer.Offsets.Initial = sarama.DefaultVersion, sarama.OffsetOldest
	subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
		Brokers: config.Brokers, Unmarshaler: wmkafka.DefaultMarshaler{}, OverwriteSaramaConfig: settings, ConsumerGroup: testenv.Name(),
	}, watermill.NopLogger{})
	require.NoError(t, err)
	defer func() { require.NoError(t, subscriber.Close()) }()
	messages, err := subscriber.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	select {
	case got := <-messages:
		got.Ack()
		require.True(t, m.Equals(got), "got %+v", got)
	case <-time.After(testenv.Patience):
		t.Fatal("watermill-kafka's Subscriber got nothing")
	}

	var record struct {
		Key, Payload string
		Headers      []string
	}
	require.NoError(t, json.Unmarshal([]byte(kcat(t, "", "-C", "-t", topic, "-c", "1", "-J")), &record))
	require.Equal(t, "key-0", record.Key)
	require.Equal(t, string(m.Payload), record.Payload)
	headers := message.Metadata{}
	for pair := range slices.Chunk(record.Headers, 2) {
		headers[pair[0]] = pair[1]
	}
	m.Metadata[wire.WatermillID] = m.UUID
	require.Equal(t, m.Metadata, headers)
}

func TestKeysLandWhereOtherProducersPutThem(t *testing.T) {
	t.Parallel()
	const keys = 60
	withKcat := func(partitioner string) func(*testing.T, string) {
		return func(t *testing.T, topic string) {
			var lines strings.Builder
			for _, m := range events(0, keys, keys, 1) {
				fmt.Fprintf(&lines, "%s:x\n", wire.KeyOf(m))
			}
			kcat(t, lines.String(), "-P", "-t", topic, "-K", ":", "-X", "partitioner="+partitioner)
		}
	}
	withWatermill := func(settings *sarama.Config) func(*testing.T, string) {
		return func(t *testing.T, topic string) {
			publisher, err := wmkafka.NewPublisher(wmkafka.PublisherConfig{
				Brokers: testenv.Brokers(t), Marshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings,
			}, watermill.NopLogger{})
			require.NoError(t, err)
			require.NoError(t, publisher.Publish(topic, events(0, keys, keys, 1)...))
			require.NoError(t, publisher.Close())
		}
	}
	ours, err := shared(t).Sarama()
	require.NoError(t, err)
	for partitioner, other := range map[string]func(*testing.T, string){
		"":           withKcat("murmur2_random"),
		"LibRdKafka": withKcat("consistent_random"),
		"sarama":     withWatermill(wmkafka.DefaultSaramaSyncPublisherConfig()),
		"murmur2":    withWatermill(ours),
	} {
		config, topic := shared(t), testenv.Topic(t, 7)
		config.Partitioner = partitioner
		other(t, topic)
		publish(t, newPublisher(t, config), topic, events(0, keys, keys, 1)...)
		places := strings.Fields(kcat(t, "", "-C", "-t", topic, "-c", fmt.Sprint(2*keys), "-f", "%k/%p\n"))
		slices.Sort(places)
		require.Len(t, slices.Compact(places), keys, "partitioner %q", partitioner)
	}
}

// This is Watermill's conformance suite at its short sizes, less TestReconnect,
// which needs a command that restarts the broker. Each topic has one partition,
// as the suite expects one order for messages of different keys. Its deadlines are
// fixed and short, so it runs apart from the other tests.
func TestWatermillsPubSubSuite(t *testing.T) {
	config := shared(t)
	inGroup := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
		settings, err := config.Sarama()
		require.NoError(t, err)
		settings.Consumer.Group.Heartbeat.Interval = 200 * time.Millisecond
		settings.Consumer.MaxWaitTime = 100 * time.Millisecond
		subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
			Brokers: config.Brokers, Unmarshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings, ConsumerGroup: group,
		}, watermill.NopLogger{})
		require.NoError(t, err)
		publisher, err := kafka.NewPublisher(config)
		require.NoError(t, err)
		// A test that fails leaves them open.
		t.Cleanup(func() { require.NoError(t, errors.Join(publisher.Close(), subscriber.Close())) })
		return publisher, &initializing{Subscriber: subscriber, t: t, config: config}
	}
	run := func(name string, test func(*testing.T, tests.TestContext)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, tests.TestContext{TestID: tests.NewTestID(), Features: tests.Features{
				ConsumerGroups: true, GuaranteedOrder: true, Persistent: true, NewSubscriberReceivesOldMessages: true, ForceShort: true,
			}})
		})
	}
	for name, test := range map[string]func(*testing.T, tests.TestContext, tests.PubSubConstructor){
		"PublishSubscribe":                  tests.TestPublishSubscribe,
		"ConcurrentSubscribe":               tests.TestConcurrentSubscribe,
		"ConcurrentSubscribeMultipleTopics": tests.TestConcurrentSubscribeMultipleTopics,
		"ResendOnError":                     tests.TestResendOnError,
		"NoAck":                             tests.TestNoAck,
		"ContinueAfterSubscribeClose":       tests.TestContinueAfterSubscribeClose,
		"ConcurrentClose":                   tests.TestConcurrentClose,
		"ContinueAfterErrors":               tests.TestContinueAfterErrors,
		"PublishSubscribeInOrder":           tests.TestPublishSubscribeInOrder,
		"PublisherClose":                    tests.TestPublisherClose,
		"Topic":                             tests.TestTopic,
		"MessageCtx":                        tests.TestMessageCtx,
		"SubscribeCtx":                      tests.TestSubscribeCtx,
		"NewSubscriberReceivesOldMessages":  tests.TestNewSubscriberReceivesOldMessages,
	} {
		group := testenv.Name()
		if name == "NewSubscriberReceivesOldMessages" {
			group = ""
		}
		run(name, func(t *testing.T, c tests.TestContext) {
			test(t, c, func(t *testing.T) (message.Publisher, message.Subscriber) { return inGroup(t, group) })
		})
	}
	run("ConsumerGroups", func(t *testing.T, c tests.TestContext) { tests.TestConsumerGroups(t, c, inGroup) })
}

// initializing creates the suite's topics, and deletes them when the test ends.
type initializing struct {
	message.Subscriber
	t      *testing.T
	config kafka.Config
}

func (i *initializing) SubscribeInitialize(topic string) error {
	i.t.Cleanup(func() { require.NoError(i.t, stack.DeleteTopic(i.config.Brokers, topic)) })
	return kafka.EnsureTopics(i.t.Context(), i.config, 1, topic)
}
