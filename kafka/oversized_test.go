package kafka_test

import (
	"crypto/rand"
	"fmt"
	"runtime"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

func TestContainedOneRefusalStandsForEventsThatAreNoSmaller(t *testing.T) {
	t.Parallel()
	for _, codec := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		t.Run(codec, func(t *testing.T) {
			t.Parallel()
			s := script(t, 1, 1)
			require.NoError(t, s.CreateTopic("small", 1, map[string]string{"max.message.bytes": "3000"}))
			requests := s.observe(kmsg.Produce, nil)
			s.config.Compression = codec

			// Each key has a good event, one that is too large, and another good one.
			var messages []*message.Message
			for i := range 300 {
				key := fmt.Sprint(i)
				noise := event(1000+i, key, 4000)
				_, _ = rand.Read(noise.Payload)
				messages = append(messages, event(i, key, 1), noise, event(2000+i, key, 1))
			}
			// These zeros are larger still, but not once they are compressed.
			results := newPublisher(t, s.config).PublishBatch(t.Context(), "small", append(messages, event(3000, "zeros", 5000)))
			for i := range 300 {
				require.NoError(t, results[3*i])
				require.ErrorIs(t, results[3*i+1], relay.ErrRejected)
				requireRetryable(t, results[3*i+2:3*i+3])
			}
			require.Equal(t, codec == "none", results[900] != nil, results[900])
			require.Less(t, requests.Load(), int64(150))
		})
	}
}

func TestContainedEventThatIsTooLargeOnceDecompressedIsRejectedAlone(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t)
	config, topic := shared(t), testenv.TopicName(t)
	config.Compression = "zstd"
	require.NoError(t, stack.CreateTopic(t.Context(), config.Brokers, topic, 1, map[string]string{"compression.type": "uncompressed"}))
	// Compressed, the zeros are smaller than the noise.
	zeros, noise := event(0, "zeros", 2<<20), event(1, "noise", 1000)
	_, _ = rand.Read(noise.Payload)

	results := newPublisher(t, config).PublishBatch(t.Context(), topic, []*message.Message{zeros, noise})
	require.ErrorIs(t, results[0], relay.ErrRejected)
	require.NoError(t, results[1])
}

// It is not parallel, since it measures the whole process.
func TestContainedPublisherKeepsLittleForEachTopic(t *testing.T) {
	const topics = 300
	s := script(t, 1, 1)
	for i := range topics {
		require.NoError(t, s.CreateTopic(fmt.Sprint("topic-", i), 1, nil))
	}
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	publisher, before := newPublisher(t, s.config), heap()
	for i := range topics {
		publish(t, publisher, fmt.Sprint("topic-", i), event(0, "a", 1))
	}
	require.Less(t, (heap()-before)/topics, int64(15<<10), "bytes for each topic, with the broker's")
}
