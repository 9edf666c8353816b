package kafka

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	largestFetch          = 16 << 20
	largestPartitionFetch = 1 << 20
	// A broker sends one record batch even if that is over the size asked for.
	smallestFetch = 16 << 10
	// fetchRegrowth is how long a size must work before twice as much is tried.
	fetchRegrowth = 10 * time.Second
	// mostExtraSilence bounds how much longer than networkTimeout a fetch may stay unanswered.
	mostExtraSilence = 50 * time.Second
)

// fetchSizer asks for less while fetches fail or are throttled, and waits longer
// while they time out. It learns of them through franz-go's hooks.
type fetchSizer struct {
	noteRetry func(error)

	mu      sync.Mutex
	client  *kgo.Client
	size    int32
	resized time.Time
	extra   time.Duration
}

var _ interface {
	kgo.HookNewClient
	kgo.HookBrokerE2E
	kgo.HookBrokerThrottle
} = (*fetchSizer)(nil)

func (s *fetchSizer) OnNewClient(client *kgo.Client) { s.client = client }

func (s *fetchSizer) OnBrokerE2E(broker kgo.BrokerMetadata, key int16, exchange kgo.BrokerE2E) {
	if key != kmsg.Fetch.Int16() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch err := exchange.Err(); {
	case isBrokersFault(err):
		s.resize(s.size / 4)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			s.extra = min(2*s.extra+networkTimeout, mostExtraSilence)
		}
		s.noteRetry(fmt.Errorf("fetch from broker %d: %w", broker.NodeID, err))
	case err != nil:
	case exchange.TimeToRead > networkTimeout/2:
		// A rebalance throws away the fetch under way, so none should take long.
		s.resize(min(s.size, int32(exchange.BytesRead)) / 2)
	case time.Since(s.resized) > fetchRegrowth+s.extra:
		s.resize(2 * s.size)
		s.extra = (s.extra / 2).Truncate(time.Second)
	}
}

// OnBrokerThrottle shrinks fetches because Kafka answers one that would exceed
// the quota with nothing at all. Large ones would come in rare bursts.
func (s *fetchSizer) OnBrokerThrottle(kgo.BrokerMetadata, time.Duration, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.resize(min(s.size, max(s.size/2, largestPartitionFetch/4)))
}

func (s *fetchSizer) resize(size int32) {
	s.size, s.resized = min(max(size, smallestFetch), largestFetch), time.Now()
	s.client.UpdateFetchMaxBytes(s.size, min(s.size, largestPartitionFetch))
}

func (s *fetchSizer) extraSilence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.extra
}

// isBrokersFault is false for a request that this side has called off.
func isBrokersFault(err error) bool {
	return err != nil && !isAny(err, context.Canceled, kgo.ErrClientClosed, net.ErrClosed)
}
