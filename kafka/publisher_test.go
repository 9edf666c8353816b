package kafka_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

func newAdmin(t testing.TB, brokers []string) sarama.ClusterAdmin {
	t.Helper()
	admin, err := sarama.NewClusterAdmin(brokers, sarama.NewConfig())
	require.NoError(t, err)
	t.Cleanup(func() { _ = admin.Close() })
	return admin
}

func TestEventsArriveOnceAndInOrderOfTheirKey(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 3)
	before := time.Now().Truncate(time.Millisecond)
	// Each partition gets more than fits in one record batch.
	for _, err := range newPublisher(t, config).PublishBatch(t.Context(), topic, events(0, 4000, 50, 2000)) {
		require.NoError(t, err)
	}
	after := time.Now()

	options := reading(topic)
	s := consume(t, config, options, nil)
	records := s.await(t, 4000)
	requireKeysInOrder(t, records)
	require.WithinRange(t, records[0].Time, before, after)
	require.NoError(t, s.stop())
	require.Len(t, s.all(), 4000)
	_, behind := lag(t, config, options)
	require.Zero(t, behind, "offsets are committed at shutdown")
}

func TestOversizedEventIsRejectedAloneAndWithholdsOnlyItsKey(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.TopicName(t)
	require.NoError(t, stack.CreateTopic(t.Context(), config.Brokers, topic, 1, map[string]string{"max.message.bytes": "20000"}))
	publisher := newPublisher(t, config)
	// Together, even the small ones are far over the limit.
	messages := events(0, 300, 3, 500)
	messages[100].Payload = make([]byte, 30000)
	messages[199].Payload = make([]byte, 30000)

	var withheld []*message.Message
	for i, err := range publisher.PublishBatch(t.Context(), topic, messages) {
		switch {
		case i == 100:
			require.ErrorIs(t, err, relay.ErrRejected)
			require.ErrorContains(t, err, "max.message.bytes")
		case i > 100 && i%3 == 1:
			require.Error(t, err, "event %d overtook the rejected one", i)
			require.NotErrorIs(t, err, relay.ErrRejected)
		default:
			require.NoError(t, err, "event %d", i)
			continue
		}
		withheld = append(withheld, messages[i])
	}

	limit := "100000"
	require.NoError(t, newAdmin(t, config.Brokers).IncrementalAlterConfig(sarama.TopicResource, topic,
		map[string]sarama.IncrementalAlterConfigsEntry{"max.message.bytes": {Value: &limit}}, false))
	publish(t, publisher, topic, withheld...)
	s := consume(t, config, reading(topic), nil)
	requireKeysInOrder(t, s.await(t, 300))
	require.Len(t, s.all(), 300)
}

func TestEventThatCannotBeEncodedIsRejectedInItsTurn(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	messages := []*message.Message{event(0, "a", 1), event(1, "a", 1), event(2, "a", 1), event(3, "b", 1)}
	messages[1].Metadata[wire.WatermillID] = "reserved"

	results := newPublisher(t, config).PublishBatch(t.Context(), topic, messages)
	require.NoError(t, results[0])
	require.ErrorIs(t, results[1], relay.ErrRejected)
	require.Error(t, results[2])
	require.NotErrorIs(t, results[2], relay.ErrRejected)
	require.NoError(t, results[3])
	require.Equal(t, []int{0, 3}, numbersOf(consume(t, config, reading(topic), nil).await(t, 2)))
}

func TestMissingTopicIsNamedAndDrainsOnceItExists(t *testing.T) {
	t.Parallel()
	config, missing, good := shared(t), testenv.TopicName(t), testenv.Topic(t, 1)
	publisher, messages := newPublisher(t, config), events(0, 100, 5, 10)
	for _, topic := range []string{missing, "not a name"} {
		for _, err := range publisher.PublishBatch(t.Context(), topic, messages) {
			require.ErrorIs(t, err, relay.ErrTopicUnavailable)
			require.ErrorContains(t, err, topic)
		}
	}
	require.NoError(t, publisher.Publish(good, messages...))

	require.NoError(t, kafka.EnsureTopics(t.Context(), config, 2, missing))
	publish(t, publisher, missing, messages...)
	requireKeysInOrder(t, consume(t, config, reading(missing), nil).await(t, 100))
}

func TestBothSidesNoticeNewPartitions(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	publisher, s := newPublisher(t, config), consume(t, config, reading(topic), nil)
	publish(t, publisher, topic, events(0, 10, 10, 1)...)
	s.await(t, 10)

	require.NoError(t, newAdmin(t, config.Brokers).CreatePartitions(topic, 2, nil, false))
	testenv.Eventually(t, "a record from the new partition", func() bool {
		publish(t, publisher, topic, events(0, 10, 10, 1)...)
		return slices.ContainsFunc(s.all(), func(r inbox.Record) bool { return r.Origin == topic+"/1@0" })
	})
}

func TestPublishGivesUpWithItsMessagesContextAndAfterClose(t *testing.T) {
	t.Parallel()
	publisher, m := newPublisher(t, shared(t)), event(0, "a", 1)
	// A topic's absence is retried, and is still the error when time runs out.
	missing := testenv.TopicName(t)
	require.NoError(t, publisher.Ping(t.Context()))
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	m.SetContext(ctx)
	require.ErrorIs(t, publisher.Publish(missing, m), relay.ErrTopicUnavailable)
	require.Error(t, ctx.Err())

	require.NoError(t, publisher.Close())
	require.ErrorContains(t, publisher.Publish(testenv.Topic(t, 1), event(1, "a", 1)), "closed")
}

func BenchmarkPublishBatch(b *testing.B) {
	config, topic := shared(b), testenv.Topic(b, 12)
	publisher, messages := newPublisher(b, config), relayed(b, 4000)
	publish(b, publisher, topic, messages...)
	b.ReportAllocs()
	for b.Loop() {
		require.NoError(b, errors.Join(publisher.PublishBatch(b.Context(), topic, messages)...))
	}
	b.ReportMetric(float64(b.N*len(messages))/b.Elapsed().Seconds(), "events/s")
}

// relayed returns 256-byte events with the relay's headers.
func relayed(t testing.TB, n int) []*message.Message {
	messages := events(0, n, n, 256)
	for _, m := range messages {
		row := wire.Event{ID: "01ARZ3NDEKTSV4RRFFQ69G5FAV", Time: time.Now(), Source: "orders", Type: "order.placed", Key: wire.KeyOf(m), BizID: m.UUID}
		var err error
		m.Metadata, err = row.Metadata()
		require.NoError(t, err)
	}
	return messages
}
