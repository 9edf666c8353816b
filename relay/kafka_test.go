package relay_test

import (
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

func batchPublisher(t *testing.T, brokers []string) message.Publisher {
	t.Helper()
	logger, _ := testenv.Logger(t)
	publisher, err := kafka.NewPublisher(kafka.Config{Brokers: brokers, Logger: logger})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	return publisher
}

func stockPublisher(t *testing.T, brokers []string) message.Publisher {
	t.Helper()
	settings, err := kafka.Config{Brokers: brokers}.Sarama()
	require.NoError(t, err)
	publisher, err := wmkafka.NewPublisher(wmkafka.PublisherConfig{
		Brokers: brokers, Marshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings,
	}, watermill.NopLogger{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	return publisher
}

// watch copies what arrives on a topic into the rig's recorder.
func (r *rig) watch(brokers []string, topic string) {
	r.Helper()
	consumer, err := sarama.NewConsumer(brokers, nil)
	require.NoError(r, err)
	r.Cleanup(func() { _ = consumer.Close() })
	partitions, err := consumer.Partitions(topic)
	require.NoError(r, err)
	for _, partition := range partitions {
		records, err := consumer.ConsumePartition(topic, partition, sarama.OffsetOldest)
		require.NoError(r, err)
		var copying sync.WaitGroup
		copying.Go(func() {
			for record := range records.Messages() {
				if m, err := (wmkafka.DefaultMarshaler{}).Unmarshal(record); err == nil {
					_ = r.out.Publish(topic, m)
				}
			}
		})
		r.Cleanup(func() { records.AsyncClose(); copying.Wait() })
	}
}

func TestOnlyATombstoneReachesKafkaWithoutAValue(t *testing.T) {
	t.Parallel()
	for name, publisher := range map[string]func(*testing.T, []string) message.Publisher{"batch": batchPublisher, "stock": stockPublisher} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, brokers, topic := newRig(t), testenv.Brokers(t), testenv.TopicName(t)
			require.NoError(t, stack.CreateTopic(t.Context(), brokers, topic, 1, nil))
			empty := outbox.Event{Topic: topic, Type: "x", Key: "k"}
			tombstone := empty
			tombstone.Tombstone = true
			r.commitEvents(empty, tombstone)
			r.exec("SELECT {s}.enqueue('s', $1, 'x', '', 'k'), {s}.enqueue_tombstone('s', $1, 'x', 'k', delay => '0')", topic)
			r.watch(brokers, topic)
			r.startWith(r.pool, publisher(t, brokers), relay.Config{})
			r.await("", "", "", "")
			for i, m := range r.out.all()[:4] {
				require.Equal(t, i%2 == 1, m.Payload == nil, i)
				require.NotContains(t, m.Metadata, "pgonce_tombstone")
			}
		})
	}
}

func TestOrderedOnKafkaWhileRepliesAreLost(t *testing.T) {
	t.Parallel()
	var proxy *stack.Proxy
	cluster := testenv.OwnKafka(t, stack.KafkaOptions{Advertise: func(_ int, addr string) (string, error) {
		proxy = testenv.Proxy(t, addr)
		return proxy.Addr(), nil
	}})
	publishers := map[string]func(*testing.T, []string) message.Publisher{"batch": batchPublisher, "stock": stockPublisher}
	for _, name := range slices.Sorted(maps.Keys(publishers)) {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			require.NoError(t, stack.CreateTopic(t.Context(), cluster.DirectBrokers(), name, 3, nil))
			r.watch(cluster.Brokers(), name)
			rl := r.startWith(r.pool, publishers[name](t, cluster.Brokers()), relay.Config{})
			names := series("k", 20, 1500)

			lost := proxy.DropReplyTo([]byte(names[222]))
			r.commitTo(name, names[:500]...)
			<-lost
			r.await(names[:500]...)

			proxy.Down()
			r.commitTo(name, names[500:1000]...)
			r.awaitUnready(rl, "publish to topic")
			testenv.Eventually(t, "the client's and the relay's quick retries to run out", func() bool { return r.count(anyAside) > 0 })
			r.commitTo(name, names[1000:]...)
			proxy.Restore()
			r.await(names...)
			r.awaitCount(0, anyAside)
			require.Greater(t, len(r.out.all()), len(names), "a lost reply makes a duplicate")
		})
	}
}

func TestContainedOnKafkaOversizedEventAndMissingTopic(t *testing.T) {
	t.Parallel()
	r, brokers := newRig(t), testenv.Brokers(t)
	small, missing := testenv.TopicName(t), testenv.TopicName(t)
	require.NoError(t, stack.CreateTopic(t.Context(), brokers, small, 1, map[string]string{"max.message.bytes": "4000"}))
	r.watch(brokers, small)

	waiting := series("m", 3, 5000)
	r.commitTo(missing, waiting...)
	big := named(small, "a2")
	big.Headers = map[string]string{"padding": string(slices.Repeat([]byte{'x'}, 5000))}
	r.commitEvents(named(small, "a1"), big, named(small, "b1"), named(small, "a3"), named(small, "b2"))
	rl := r.startWith(r.pool, batchPublisher(t, brokers), relay.Config{})
	r.await("a1", "b1", "b2")
	r.awaitCount(1, parked)
	r.awaitCount(len(waiting)+2, anyAside)
	require.Contains(t, rl.logs.String(), missing)

	require.NoError(t, stack.CreateTopic(t.Context(), brokers, missing, 2, nil))
	r.watch(brokers, missing)
	r.await(append(waiting, "a1", "b1", "b2")...)

	admin, err := sarama.NewClusterAdmin(brokers, nil)
	require.NoError(t, err)
	defer func() { _ = admin.Close() }()
	require.NoError(t, admin.AlterConfig(sarama.TopicResource, small, map[string]*string{"max.message.bytes": new("100000")}, false))
	testenv.Eventually(t, "a retry after the broker has the new limit", func() bool {
		r.exec(retryAll)
		return r.count(anyAside) == 0
	})
	r.await(append(waiting, "a1", "a2", "a3", "b1", "b2")...)
}
