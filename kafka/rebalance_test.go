package kafka_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// releasedMember takes part in a group as the Source did when it was built on
// sarama: with the range strategy first, and commits without metadata.
type releasedMember struct {
	partitions, records atomic.Int64
	stop                func()
}

func joinAsReleased(t *testing.T, config kafka.Config, options kafka.SourceConfig) *releasedMember {
	t.Helper()
	settings, err := config.Sarama()
	require.NoError(t, err)
	settings.Consumer.Return.Errors = false
	settings.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{
		sarama.NewBalanceStrategyRange(), sarama.NewBalanceStrategyRoundRobin(), sarama.NewBalanceStrategySticky(),
	}
	group, err := sarama.NewConsumerGroup(config.Brokers, options.Group, settings)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	m := &releasedMember{stop: sync.OnceFunc(func() { cancel(); running.Wait(); require.NoError(t, group.Close()) })}
	running.Go(func() {
		for ctx.Err() == nil {
			_ = group.Consume(ctx, options.Topics, m)
		}
	})
	t.Cleanup(m.stop)
	return m
}

func (m *releasedMember) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (m *releasedMember) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (m *releasedMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	m.partitions.Add(1)
	defer m.partitions.Add(-1)
	for message := range claim.Messages() {
		m.records.Add(1)
		session.MarkMessage(message, "")
	}
	return nil
}

func (m *releasedMember) awaitPartitions(t *testing.T, n int64) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("the released member to have %d partitions", n), func() bool { return m.partitions.Load() == n })
}

func TestRollingUpdateSharesTheGroupWithSaramaMembers(t *testing.T) {
	t.Parallel()
	for _, cooperative := range []bool{false, true} {
		t.Run(fmt.Sprint("cooperative=", cooperative), func(t *testing.T) {
			t.Parallel()
			s := sharedSpeller(t, 4)
			s.options.Cooperative = cooperative
			sent := 0
			round := func() {
				for key := range 16 {
					sent++
					s.sendUnder(fmt.Sprint(key), fmt.Sprint(sent))
				}
				testenv.Eventually(t, "the group to catch up", func() bool { _, total := lag(t, s.config, s.options); return total == 0 })
			}
			old := joinAsReleased(t, s.config, s.options)
			round()
			s.run() // sarama leads the group
			old.awaitPartitions(t, 2)
			round()
			old.stop()
			round()
			back := joinAsReleased(t, s.config, s.options) // the update is rolled back; now the Source leads
			back.awaitPartitions(t, 2)
			round()
			back.stop()
			round()

			// Each record went to one member, so the Source has followed sarama's commits and sarama the Source's.
			require.Positive(t, back.records.Load())
			require.Equal(t, fmt.Sprint(int64(sent)-old.records.Load()-back.records.Load()), s.text(`SELECT count(*)::text FROM {schema}.words`))
			require.Empty(t, s.skipped())
		})
	}
}

func TestCooperativeRebalanceStopsOnlyThePartitionsThatMove(t *testing.T) {
	t.Parallel()
	for cooperative, kept := range map[bool]int{false: 0, true: 2} {
		t.Run(fmt.Sprint("cooperative=", cooperative), func(t *testing.T) {
			t.Parallel()
			config, topic := shared(t), testenv.Topic(t, 4)
			publish(t, newPublisher(t, config), topic, events(0, 40, 40, 1)...)
			options := reading(topic)
			options.Cooperative = cooperative
			var contexts sync.Map
			consume(t, config, options, func(ctx context.Context, record inbox.Record) {
				contexts.LoadOrStore(numberOf(record), ctx)
				hold(ctx, record)
			}).await(t, 40)

			consume(t, config, options, nil).await(t, 1)
			alive := map[any]bool{}
			for _, ctx := range contexts.Range {
				if ctx.(context.Context).Err() == nil {
					alive[ctx] = true
				}
			}
			require.Len(t, alive, kept)
		})
	}
}
