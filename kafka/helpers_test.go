package kafka_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
)

func TestMain(m *testing.M) {
	if os.Getenv(memberVariable) != "" {
		holdPartitions()
	}
	// These tests mostly wait for timeouts, so cores are the wrong limit. The
	// command line is parsed later, and wins.
	if err := flag.Set("test.parallel", "10"); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

func shared(t testing.TB) kafka.Config { return at(t, testenv.Brokers(t)...) }

func at(t testing.TB, brokers ...string) kafka.Config {
	logger, _ := testenv.Logger(t)
	return kafka.Config{Brokers: brokers, Logger: logger}
}

func newPublisher(t testing.TB, config kafka.Config) *kafka.Publisher {
	t.Helper()
	publisher, err := kafka.NewPublisher(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	return publisher
}

// event is a bare message, as the relay makes them, whose UUID is its number.
func event(number int, key string, size int) *message.Message {
	return &message.Message{UUID: strconv.Itoa(number), Metadata: message.Metadata{wire.Key: key}, Payload: make([]byte, size)}
}

// events returns n events, numbered from first, that take turns among keys.
func events(first, n, keys, size int) []*message.Message {
	messages := make([]*message.Message, n)
	for i := range messages {
		messages[i] = event(first+i, fmt.Sprintf("key-%d", (first+i)%keys), size)
	}
	return messages
}

// publish sends the messages as the relay does: again and again, less those acknowledged.
func publish(t testing.TB, publisher *kafka.Publisher, topic string, messages ...*message.Message) {
	t.Helper()
	testenv.Eventually(t, "every message to be acknowledged", func() bool {
		var failed []*message.Message
		for i, err := range publisher.PublishBatch(t.Context(), topic, messages) {
			if err != nil {
				failed = append(failed, messages[i])
			}
		}
		messages = failed
		return len(failed) == 0
	})
}

func numberOf(record inbox.Record) int {
	number, _ := strconv.Atoi(record.Headers[wire.WatermillID])
	return number
}

func numbersOf(records []inbox.Record) []int {
	numbers := make([]int, len(records))
	for i, record := range records {
		numbers[i] = numberOf(record)
	}
	return numbers
}

// sink stands where the inbox does.
type sink struct {
	*kafka.Source
	// stop cancels Consume and returns its result.
	stop func() error

	mu      sync.Mutex
	records []inbox.Record
}

// consume runs a source until the test ends. It passes each record to handle,
// which must see to Done; nil finishes them at once.
func consume(t testing.TB, config kafka.Config, options kafka.SourceConfig, handle func(context.Context, inbox.Record)) *sink {
	t.Helper()
	source, err := kafka.NewSource(config, options)
	require.NoError(t, err)
	if handle == nil {
		handle = func(_ context.Context, record inbox.Record) { record.Done(nil) }
	}
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	s := &sink{Source: source, stop: sync.OnceValue(func() error { cancel(); return <-result })}
	go func() {
		result <- source.Consume(ctx, testenv.Name(), func(ctx context.Context, records []inbox.Record) {
			for _, record := range records {
				handle(ctx, record)
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			s.records = append(s.records, records...)
		})
	}()
	t.Cleanup(func() { require.NoError(t, s.stop()) })
	return s
}

func reading(topics ...string) kafka.SourceConfig {
	return kafka.SourceConfig{Topics: topics, Group: testenv.Name()}
}

func (s *sink) all() []inbox.Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.records)
}

// await returns the first occurrences, in order of arrival, once there are n.
func (s *sink) await(t testing.TB, n int) (firsts []inbox.Record) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%d distinct records", n), func() bool {
		seen := map[int]bool{}
		firsts = slices.DeleteFunc(s.all(), func(record inbox.Record) bool {
			repeated := seen[numberOf(record)]
			seen[numberOf(record)] = true
			return repeated
		})
		return len(firsts) >= n
	})
	return firsts
}

func (s *sink) awaitReady(t testing.TB) {
	t.Helper()
	testenv.Eventually(t, "the source to be ready", func() bool { return s.Ready() == nil })
}

func requireKeysInOrder(t testing.TB, records []inbox.Record) {
	t.Helper()
	last := map[string]int{}
	for _, record := range records {
		if before, ok := last[record.Key]; ok && before >= numberOf(record) {
			t.Fatalf("event %d of %s came after event %d", numberOf(record), record.Key, before)
		}
		last[record.Key] = numberOf(record)
	}
}

// lag returns the group's state in the first partition, and its total lag.
func lag(t testing.TB, config kafka.Config, options kafka.SourceConfig) (first kafka.PartitionLag, total int64) {
	t.Helper()
	// After a broker has died, the group's new coordinator needs a moment.
	var lags []kafka.PartitionLag
	testenv.Eventually(t, "the lag to be readable", func() bool {
		var err error
		if lags, err = kafka.GroupLag(t.Context(), config, options.Group, options.Topics...); err != nil {
			t.Log(err)
		}
		return err == nil
	})
	for _, partition := range lags {
		total += partition.Lag
	}
	return lags[0], total
}
