package kafka_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

func TestEnsureTopicsCreatesOnlyWhatIsAbsentAmongManyCallers(t *testing.T) {
	t.Parallel()
	config, old, fresh := shared(t), testenv.Topic(t, 1), testenv.TopicName(t)
	var callers errgroup.Group
	for range 5 {
		callers.Go(func() error { return kafka.EnsureTopics(t.Context(), config, 3, old, fresh) })
	}
	require.NoError(t, callers.Wait())
	infos, err := kafka.DescribeTopics(t.Context(), config, old, fresh)
	require.NoError(t, err)
	require.Equal(t, []int{1, 3}, []int{infos[0].Partitions, infos[1].Partitions})

	require.ErrorContains(t, kafka.EnsureTopics(t.Context(), config, 0, fresh), "1 or more")
	require.ErrorContains(t, kafka.EnsureTopics(t.Context(), config, 1, "a b"), "not a topic name")
	require.ErrorContains(t, kafka.EnsureTopics(t.Context(), at(t, stack.FreeAddr()), 1, fresh), "reach Kafka")
}

func TestDescribeTopicsReportsSettingsAndAbsence(t *testing.T) {
	t.Parallel()
	config, topic, missing := shared(t), testenv.TopicName(t), testenv.TopicName(t)
	require.NoError(t, stack.CreateTopic(t.Context(), config.Brokers, topic, 2,
		map[string]string{"max.message.bytes": "5000", "retention.ms": "3600000", "min.insync.replicas": "1"}))
	infos, err := kafka.DescribeTopics(t.Context(), config, topic, missing)
	require.NoError(t, err)
	require.Positive(t, infos[0].Replicas)
	infos[0].Replicas = 0
	require.Equal(t, kafka.TopicInfo{Name: topic, Partitions: 2, MinInSyncReplicas: 1, MaxMessageBytes: 5000, Retention: time.Hour}, infos[0])
	require.ErrorIs(t, infos[1].Err, relay.ErrTopicUnavailable)
}

func TestGroupLagCountsWhatIsNotCommitted(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	publisher, options := newPublisher(t, config), reading(topic)
	began := time.Now().Truncate(time.Millisecond)
	publish(t, publisher, topic, events(0, 3, 1, 1)...)
	lags, err := kafka.GroupLag(t.Context(), config, options.Group, topic, testenv.TopicName(t))
	require.NoError(t, err)
	require.WithinRange(t, lags[0].Oldest, began, time.Now())
	require.Equal(t, []kafka.PartitionLag{{Topic: topic, Committed: -1, End: 3, Lag: 3, Oldest: lags[0].Oldest}}, lags)

	s := consume(t, config, options, nil)
	s.await(t, 3)
	require.NoError(t, s.stop())
	began = time.Now().Truncate(time.Millisecond)
	publish(t, publisher, topic, events(3, 2, 1, 1)...)
	lags, err = kafka.GroupLag(t.Context(), config, options.Group)
	require.NoError(t, err)
	require.WithinRange(t, lags[0].Oldest, began, time.Now())
	require.Equal(t, []kafka.PartitionLag{{Topic: topic, Committed: 3, End: 5, Lag: 2, Oldest: lags[0].Oldest}}, lags)
}

func TestSilentBootstrapAddressesAreNotWaitedOut(t *testing.T) {
	t.Parallel()
	topic := testenv.Topic(t, 1)
	// Their timeouts add up to more than a call is given.
	var brokers []string
	for range 4 {
		silent, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		context.AfterFunc(t.Context(), func() { _ = silent.Close() })
		brokers = append(brokers, silent.Addr().String())
	}
	lags, err := kafka.GroupLag(t.Context(), at(t, append(brokers, testenv.Brokers(t)...)...), testenv.Name(), topic)
	require.NoError(t, err)
	require.Len(t, lags, 1)
}
