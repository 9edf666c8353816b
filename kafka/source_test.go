package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
)

var errGivenUp = errors.New("given up")

// hold leaves a record unfinished until the source takes it back.
func hold(ctx context.Context, record inbox.Record) {
	context.AfterFunc(ctx, func() { record.Done(errGivenUp) })
}

func awaitCommitted(t *testing.T, config kafka.Config, options kafka.SourceConfig, offset int64) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("offset %d to be committed", offset), func() bool {
		first, _ := lag(t, config, options)
		require.LessOrEqual(t, first.Committed, offset)
		return first.Committed == offset
	})
}

func TestNoOffsetPassesAnUnfinishedRecord(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	// More records pass the slow one than may be outstanding at once.
	publish(t, newPublisher(t, config), topic, events(0, 6000, 100, 1)...)
	options := reading(topic)
	first := consume(t, config, options, func(ctx context.Context, record inbox.Record) {
		if numberOf(record) == 7 {
			hold(ctx, record)
		} else {
			record.Done(nil)
		}
	})
	first.await(t, 6000)
	awaitCommitted(t, config, options, 7)
	require.NoError(t, first.stop())

	again := consume(t, config, options, nil).await(t, 5993)
	require.Equal(t, 7, numberOf(again[0]))
	require.Equal(t, topic+"/0@7", again[0].Origin)
	awaitCommitted(t, config, options, 6000)
}

func TestRecordThatIsGivenUpComesAgain(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	publish(t, newPublisher(t, config), topic, events(0, 5, 5, 1)...)
	options := reading(topic)
	var deliveries atomic.Int64
	consume(t, config, options, func(_ context.Context, record inbox.Record) {
		if numberOf(record) == 2 && deliveries.Add(1) == 1 {
			record.Done(errGivenUp)
		} else {
			record.Done(nil)
		}
	})
	awaitCommitted(t, config, options, 5)
	require.EqualValues(t, 2, deliveries.Load())
}

func TestShutdownWaitsForRecordsInProgressAndCommitsThem(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	publish(t, newPublisher(t, config), topic, event(0, "a", 1))
	options := reading(topic)
	s := consume(t, config, options, func(ctx context.Context, record inbox.Record) {
		context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, func() { record.Done(nil) }) })
	})
	s.await(t, 1)
	require.NoError(t, s.stop())
	first, _ := lag(t, config, options)
	require.EqualValues(t, 1, first.Committed)
}

func TestAbortedRecordsAreHiddenAndTheirOffsetsPassed(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	settings, err := config.Sarama()
	require.NoError(t, err)
	settings.Producer.Idempotent, settings.Producer.Transaction.ID = true, testenv.Name()
	var producer sarama.SyncProducer
	testenv.Eventually(t, "a transaction coordinator", func() bool {
		producer, err = sarama.NewSyncProducer(config.Brokers, settings)
		return err == nil
	})
	defer func() { require.NoError(t, producer.Close()) }()
	for i, end := range []func() error{producer.CommitTxn, producer.AbortTxn, producer.CommitTxn} {
		require.NoError(t, producer.BeginTxn())
		encoded, err := kafka.Marshaler().Marshal(topic, event(i, "a", 1))
		require.NoError(t, err)
		_, _, err = producer.SendMessage(encoded)
		require.NoError(t, err)
		require.NoError(t, end())
	}

	options := reading(topic)
	s := consume(t, config, options, nil)
	require.Equal(t, []int{0, 2}, numbersOf(s.await(t, 2)))
	// Each transaction's marker takes an offset too.
	awaitCommitted(t, config, options, 6)
	require.NoError(t, s.stop())

	first, _ := lag(t, config, options)
	require.Equal(t, kafka.PartitionLag{Topic: topic, Committed: 6, End: 6}, first)
	began := time.Now().Truncate(time.Millisecond)
	publish(t, newPublisher(t, config), topic, event(3, "a", 1))
	first, _ = lag(t, config, options)
	require.EqualValues(t, 1, first.Lag)
	require.WithinRange(t, first.Oldest, began, time.Now())
}

func TestStartAtAppliesOnlyWhereTheGroupHasNoOffset(t *testing.T) {
	t.Parallel()
	config, topic, quiet := shared(t), testenv.Topic(t, 1), testenv.Topic(t, 1)
	publisher := newPublisher(t, config)
	publish(t, publisher, topic, events(0, 3, 1, 1)...)
	publish(t, publisher, quiet, event(100, "a", 1))
	veteran := reading(topic)
	s := consume(t, config, veteran, nil)
	s.await(t, 3)
	require.NoError(t, s.stop())

	publish(t, publisher, topic, event(3, "a", 1))
	start := time.Now().Add(2 * time.Millisecond)
	testenv.Eventually(t, "the start time", func() bool { return time.Now().After(start) })
	publish(t, publisher, topic, event(4, "a", 1))

	veteran.StartAt = start
	require.Equal(t, []int{3, 4}, numbersOf(consume(t, config, veteran, nil).await(t, 2)))

	newcomer := reading(topic, quiet)
	newcomer.StartAt = start
	s = consume(t, config, newcomer, nil)
	s.await(t, 1)
	publish(t, publisher, quiet, event(101, "a", 1))
	require.Equal(t, []int{4, 101}, numbersOf(s.await(t, 2)))
}

func TestOffsetBeyondTheLogStartsAgainAndIsReplaced(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t) // kfake refuses to fetch the offsets of a new group.
	config, topic := shared(t), testenv.Topic(t, 1)
	options := reading(topic)
	settings, err := config.Sarama()
	require.NoError(t, err)
	client, err := sarama.NewClient(config.Brokers, settings)
	require.NoError(t, err)
	offsets, err := sarama.NewOffsetManagerFromClient(options.Group, client)
	require.NoError(t, err)
	partition, err := offsets.ManagePartition(topic, 0)
	require.NoError(t, err)
	partition.MarkOffset(1000, "")
	require.NoError(t, errors.Join(offsets.Close(), client.Close()))
	awaitCommitted(t, config, options, 1000)

	publish(t, newPublisher(t, config), topic, events(0, 3, 1, 1)...)
	s := consume(t, config, options, nil)
	s.await(t, 3)
	require.NoError(t, s.stop())
	awaitCommitted(t, config, options, 3)
}

func TestStuckPartitionIsBoundedAndPausesOnlyItself(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ records, size, buffer, least, most int }{
		"by count": {records: 30000, size: 1, least: 4096, most: 4096},
		"by bytes": {records: 100, size: 100 << 10, buffer: 2 << 20, least: 10, most: 11},
	} {
		t.Run(name, func(t *testing.T) {
			config, stuck, free := shared(t), testenv.Topic(t, 1), testenv.Topic(t, 1)
			publisher := newPublisher(t, config)
			publish(t, publisher, stuck, events(0, c.records, 10, c.size)...)
			options := reading(stuck, free)
			options.BufferBytes = c.buffer
			gate, open := context.WithCancel(t.Context())
			defer open()
			var held, passed atomic.Int64
			s := consume(t, config, options, func(_ context.Context, record inbox.Record) {
				if record.Topic == stuck && gate.Err() == nil {
					held.Add(1)
					context.AfterFunc(gate, func() { record.Done(nil) })
				} else {
					passed.Add(1)
					record.Done(nil)
				}
			})
			testenv.Eventually(t, "the partition to fill", func() bool { return held.Load() >= int64(c.least) })
			// Each of these takes a fetch, in which the stuck partition could have had more.
			for i := range 20 {
				publish(t, publisher, free, event(c.records+i, "free", 1))
				testenv.Eventually(t, "the other partition to flow", func() bool { return passed.Load() > int64(i) })
			}
			require.LessOrEqual(t, held.Load(), int64(c.most))
			open()
			requireKeysInOrder(t, s.await(t, c.records+20))
		})
	}
}

func TestFullPartitionIsNoLongerFetched(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	require.NoError(t, s.CreateTopic("idle", 1, nil))
	publish(t, newPublisher(t, s.config), "events", events(0, 200, 1, 100<<10)...)
	id := s.TopicInfo("events").TopicID
	var furthest, without atomic.Int64
	s.observe(kmsg.Fetch, func(request kmsg.Request) {
		for _, topic := range request.(*kmsg.FetchRequest).Topics {
			if topic.TopicID == id && len(topic.Partitions) > 0 {
				furthest.Store(topic.Partitions[0].FetchOffset)
				return
			}
		}
		if furthest.Load() > 0 {
			without.Add(1)
		}
	})
	options := reading("events", "idle")
	options.BufferBytes = 4 << 20
	consume(t, s.config, options, hold)
	testenv.Eventually(t, "fetches that leave the partition out", func() bool { return without.Load() > 3 })
	require.Less(t, furthest.Load(), int64(150))
}

func TestMissingTopicBlocksNoOtherAndIsNoticed(t *testing.T) {
	t.Parallel()
	config, present, late := shared(t), testenv.Topic(t, 1), testenv.TopicName(t)
	publisher := newPublisher(t, config)
	both, alone := consume(t, config, reading(late, present), nil), consume(t, config, reading(late), nil)
	publish(t, publisher, present, event(0, "a", 1))
	both.await(t, 1)
	both.awaitReady(t)
	testenv.Eventually(t, "the topic to be named", func() bool { return strings.Contains(fmt.Sprint(alone.Ready()), late) })

	require.NoError(t, kafka.EnsureTopics(t.Context(), config, 1, late))
	publish(t, publisher, late, event(1, "a", 1))
	both.await(t, 2)
	alone.await(t, 1)
}

func TestRebalanceGoesOnWithoutAHandlerThatNeverReturns(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 2)
	publish(t, newPublisher(t, config), topic, events(0, 20, 20, 1)...)
	options := reading(topic)
	var rights sync.Map
	var wedged atomic.Bool
	wedged.Store(true)
	old := consume(t, config, options, func(ctx context.Context, record inbox.Record) {
		if wedged.Load() {
			rights.Store(ctx, nil)
		} else {
			record.Done(nil)
		}
	})
	unfinished := old.await(t, 20)
	wedged.Store(false)

	young := consume(t, config, options, nil)
	testenv.Eventually(t, "every record to come again, shared between the members", func() bool {
		return len(young.all()) > 0 && len(old.all())+len(young.all()) >= 40
	})
	for ctx := range rights.Range {
		require.Error(t, ctx.(context.Context).Err())
	}
	for _, record := range unfinished {
		record.Done(nil)
	}
}

const memberVariable = "PGONCE_TEST_KAFKA_MEMBER"

// holdPartitions is the main function of a process that finishes no record.
func holdPartitions() {
	args := strings.Fields(os.Getenv(memberVariable))
	source, err := kafka.NewSource(kafka.Config{Brokers: args[2:]}, kafka.SourceConfig{Topics: args[:1]})
	if err == nil {
		err = source.Consume(context.Background(), args[1], func(context.Context, []inbox.Record) { fmt.Println("holding") })
	}
	panic(err)
}

func TestKilledMemberIsReplaced(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	publish(t, newPublisher(t, config), topic, events(0, 3, 1, 1)...)
	options := reading(topic)
	self, err := os.Executable()
	require.NoError(t, err)
	setting := memberVariable + "=" + strings.Join(slices.Concat([]string{topic, options.Group}, config.Brokers), " ")
	process := testenv.Start(t, stack.Command{Path: self, Env: []string{setting}})
	testenv.Eventually(t, "the member to get records", func() bool { return process.Output().Count("holding") > 0 })
	process.Kill()
	require.Equal(t, []int{0, 1, 2}, numbersOf(consume(t, config, options, nil).await(t, 3)))
}

func TestSessionTimeoutThatTheBrokerRefusesIsAnError(t *testing.T) {
	t.Parallel()
	options := reading(testenv.Topic(t, 1))
	options.SessionTimeout = time.Hour
	source, err := kafka.NewSource(shared(t), options)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	require.ErrorContains(t, source.Consume(ctx, "", nil), "SourceConfig.SessionTimeout")
}

func TestRecordKeepsItsBytes(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	m := event(0, "k\x00\xff", 0)
	m.Payload, m.Metadata["empty"], m.Metadata["\xfe"] = []byte{0, 255, '\n'}, "", "\x00"
	publish(t, newPublisher(t, config), topic, m)
	record := consume(t, config, reading(topic), nil).await(t, 1)[0]
	require.Equal(t, "k\x00\xff", record.Key)
	require.Equal(t, []byte{0, 255, '\n'}, record.Payload)
	require.Equal(t, map[string]string{wire.WatermillID: "0", wire.Key: "k\x00\xff", "empty": "", "\xfe": "\x00"}, record.Headers)
}

func BenchmarkSource(b *testing.B) {
	const rounds, each = 75, 4000
	config, topic := shared(b), testenv.Topic(b, 12)
	publisher, messages := newPublisher(b, config), relayed(b, each)
	for range rounds {
		publish(b, publisher, topic, messages...)
	}
	b.ReportAllocs()
	for b.Loop() {
		source, err := kafka.NewSource(config, reading(topic))
		require.NoError(b, err)
		ctx, cancel := context.WithCancel(b.Context())
		var seen atomic.Int64
		require.NoError(b, source.Consume(ctx, "", func(_ context.Context, records []inbox.Record) {
			for _, record := range records {
				record.Done(nil)
			}
			if seen.Add(int64(len(records))) >= rounds*each {
				cancel()
			}
		}))
		cancel()
	}
	b.ReportMetric(float64(b.N*rounds*each)/b.Elapsed().Seconds(), "events/s")
}
