package testenv

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Brokers returns the addresses of the Kafka that all tests share.
func Brokers(t testing.TB) []string {
	t.Helper()
	require.NoError(t, openKafka())
	return slices.Clone(servers.Brokers)
}

// Topic creates a topic on the shared Kafka and returns its name once every
// partition has a leader.
func Topic(t testing.TB, partitions int) string {
	t.Helper()
	name := TopicName(t)
	require.NoError(t, stack.CreateTopic(t.Context(), Brokers(t), name, partitions, nil))
	return name
}

// TopicName returns an unused topic name. It does not create the topic, but
// deletes it from the shared Kafka when the test ends.
func TopicName(t testing.TB) string {
	t.Helper()
	brokers, name := Brokers(t), Name()
	atEnd(t, func(context.Context) error { return stack.DeleteTopic(brokers, name) })
	return name
}

// OwnKafka starts a cluster of Apache Kafka, whose brokers the test may configure or kill.
func OwnKafka(t testing.TB, options stack.KafkaOptions) *stack.Kafka {
	t.Helper()
	NeedApacheKafka(t)
	kafka, err := stack.StartKafka(t.Context(), options)
	require.NoError(t, err)
	closeAtEnd(t, kafka)
	return kafka
}
