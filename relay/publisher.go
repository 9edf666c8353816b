package relay

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
)

// A publisher wraps one of these errors to say what a failure means. Any other
// error is retried and never parks an event.
var (
	// ErrRejected says that the broker will never take this event as it is.
	// The event is parked and later events of its key are held.
	ErrRejected = errors.New("rejected by the broker")
	// ErrTopicUnavailable says that the topic is missing or forbidden. Its
	// events wait until it is mended, while other topics flow.
	ErrTopicUnavailable = errors.New("topic unavailable")
	// ErrPartitionUnavailable says that the event's partition takes no event for now,
	// as when its broker is silent. Its events wait, and the relay turns unready.
	ErrPartitionUnavailable = errors.New("partition unavailable")
)

// BatchPublisher is a Watermill publisher that can send many events at once.
// The relay uses PublishBatch wherever its publisher has it.
type BatchPublisher interface {
	message.Publisher

	// PublishBatch sends messages to one topic and returns an error for each,
	// nil where the broker has stored the message durably.
	//
	// A message's key is its "ce_partitionkey" metadata. A message may be sent
	// only when every earlier one of its key is acknowledged, or precedes it in
	// a unit that the broker stores whole or not at all. So after a key's first
	// failure, its later messages fail too, and never with ErrRejected.
	//
	// It is called for several topics at once, must not change the messages,
	// and returns promptly when ctx is done.
	PublishBatch(ctx context.Context, topic string, messages []*message.Message) []error
}

// ClusterPublisher is a BatchPublisher whose topics are spread over several brokers.
// The relay gives each broker's partitions calls of their own, so PublishBatch is
// also called several times at once for one topic, though never for one key. A
// broker that fails then holds up no other's partitions, and a standby takes over
// from a relay that reaches fewer brokers than it does.
type ClusterPublisher interface {
	BatchPublisher

	// Partitions returns the address of the broker that leads each of a topic's
	// partitions, "" where none does, and a function from a key to its partition.
	// That function never changes its answer, and is called by one goroutine at a time.
	Partitions(ctx context.Context, topic string) (leaders []string, partitionOf func(key string) int, err error)

	// PingBrokers returns an entry for the address of each broker of the cluster:
	// nil if it has answered before ctx is done, or else the reason.
	PingBrokers(ctx context.Context) map[string]error
}
