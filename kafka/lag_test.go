package kafka_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// transactor writes transactions to a topic with one partition.
type transactor struct {
	t      *testing.T
	client *kgo.Client
}

func newTransactor(t *testing.T, topic string) transactor {
	client, err := kgo.NewClient(kgo.SeedBrokers(testenv.Brokers(t)...), kgo.TransactionalID(testenv.Name()), kgo.DefaultProduceTopic(topic),
		kgo.TransactionTimeout(5*time.Minute), kgo.ProducerBatchCompression(kgo.NoCompression()))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return transactor{t, client}
}

// begin writes each record in a batch of its own, and returns the first.
func (x transactor) begin(records, size int) (first *kgo.Record) {
	require.NoError(x.t, x.client.BeginTransaction())
	for range records {
		record, err := x.client.ProduceSync(x.t.Context(), &kgo.Record{Value: make([]byte, size)}).First()
		require.NoError(x.t, err)
		if first == nil {
			first = record
		}
	}
	return first
}

func (x transactor) end(how kgo.TransactionEndTry) {
	require.NoError(x.t, x.client.EndTransaction(x.t.Context(), how))
}

// lagAt waits for the log's end and a new group's lag, as markers are written late.
func lagAt(t *testing.T, topic string, end, want int64) (p kafka.PartitionLag) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("a lag of %d", want), func() bool {
		p, _ = lag(t, shared(t), reading(topic))
		return p.End == end && p.Lag == want
	})
	return p
}

func TestAbortedRecordsAndMarkersAreNoLag(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t) // On kfake the lag around transactions differs.
	topic := testenv.Topic(t, 1)
	a, b := newTransactor(t, topic), newTransactor(t, topic)
	for range 10 {
		a.begin(2, 300<<10)
		b.begin(1, 1)
		a.end(kgo.TryAbort)
		b.end(kgo.TryAbort)
	}
	require.Equal(t, kafka.PartitionLag{Topic: topic, Committed: -1, End: 50}, lagAt(t, topic, 50, 0))

	// The same producer's next transaction is not taken for an aborted one.
	b.begin(1, 1)
	first := a.begin(2, 1)
	b.end(kgo.TryAbort)
	a.end(kgo.TryCommit)
	require.Equal(t, first.Timestamp.UnixMilli(), lagAt(t, topic, 55, 4).Oldest.UnixMilli())
}

// A consumer cannot read past an open transaction, so one that hangs must show.
func TestOpenTransactionIsLagUntilItAborts(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t) // On kfake the lag around transactions differs.
	topic := testenv.Topic(t, 1)
	x := newTransactor(t, topic)
	x.begin(1, 1)
	x.end(kgo.TryAbort)
	first := x.begin(2, 1)
	publish(t, newPublisher(t, shared(t)), topic, event(0, "a", 1))
	require.Equal(t, first.Timestamp.UnixMilli(), lagAt(t, topic, 5, 3).Oldest.UnixMilli())

	x.end(kgo.TryAbort)
	lagAt(t, topic, 6, 2) // The plain record, and the marker after it.
}
