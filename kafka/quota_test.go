package kafka_test

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

func TestProduceQuotaSlowsDownAndDuplicatesNothing(t *testing.T) {
	t.Parallel()
	brokers := testenv.OwnKafka(t, stack.KafkaOptions{}).Brokers()
	admin := newAdmin(t, brokers)
	// Each client ID gets 100 KiB a second.
	anyClient := []sarama.QuotaEntityComponent{{EntityType: sarama.QuotaEntityClientID, MatchType: sarama.QuotaMatchDefault}}
	require.NoError(t, admin.AlterClientQuotas(anyClient, sarama.ClientQuotasOp{Key: "producer_byte_rate", Value: 100 << 10}, false))
	testenv.Eventually(t, "the quota to apply", func() bool {
		quotas, err := admin.DescribeClientQuotas(nil, false)
		return err == nil && len(quotas) == 1
	})

	for name, test := range map[string]func(*testing.T, kafka.Config, string){"publisher": throttledPublisher, "relay": throttledRelay} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := at(t, brokers...)
			config.ClientID = name
			require.NoError(t, stack.CreateTopic(t.Context(), brokers, name, 3, nil))
			test(t, config, name)
		})
	}
}

func throttledPublisher(t *testing.T, config kafka.Config, topic string) {
	const n = 2400
	// Kafka lets ten seconds' worth pass at once. The pause for the rest outlasts the first call.
	publisher, messages := newPublisher(t, config), events(0, n, 30, 900)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	var left []*message.Message
	for i, err := range publisher.PublishBatch(ctx, topic, messages) {
		if err != nil {
			require.ErrorIs(t, err, pace.ErrBusy)
			require.ErrorContains(t, err, "quota")
			left = append(left, messages[i])
		}
	}
	require.NotEmpty(t, left, "the quota never held it back")
	require.Less(t, len(left), n, "what was acknowledged is reported")
	require.NoError(t, publisher.Ping(t.Context()))
	require.NoError(t, drain(t, publisher, topic, time.Minute, left))

	options := reading(topic)
	_, stored := lag(t, config, options)
	require.EqualValues(t, n, stored)
	requireKeysInOrder(t, consume(t, config, options, nil).await(t, n))
}

// The quota needs longer for this one batch than the relay gives an attempt.
func throttledRelay(t *testing.T, config kafka.Config, topic string) {
	pool := testenv.Pool(t)
	schema := testenv.Migrated(t, pool)
	box, err := outbox.New(outbox.Config{Source: "test", Schema: schema})
	require.NoError(t, err)
	backlog := make([]outbox.Event, 4000)
	for i := range backlog {
		backlog[i] = outbox.Event{Topic: topic, Type: "test", Key: strconv.Itoa(i % 30), Payload: make([]byte, 1000)}
	}
	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
		_, err := box.EnqueueMany(t.Context(), tx, backlog)
		return err
	}))

	var logs *testenv.Logs
	config.Logger, logs = testenv.Logger(t)
	r, err := relay.New(pool, newPublisher(t, config), relay.Config{Schema: schema, Logger: config.Logger})
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, r.Run(t.Context())) })
	t.Cleanup(running.Wait)

	for stored, pending := int64(0), true; pending; {
		testenv.Eventually(t, "progress", func() bool {
			const query = `SELECT max(position) > (SELECT mark FROM {schema}.outbox_cursor) OR EXISTS (TABLE {schema}.outbox_aside) FROM {schema}.outbox`
			require.NoError(t, pool.QueryRow(t.Context(), strings.ReplaceAll(query, "{schema}", schema)).Scan(&pending))
			before := stored
			_, stored = lag(t, config, reading(topic))
			return stored > before || !pending || !pace.Sleep(t.Context(), time.Second)
		})
		require.LessOrEqual(t, stored, int64(len(backlog)), "duplicates")
	}
	_, stored := lag(t, config, reading(topic))
	require.EqualValues(t, len(backlog), stored)
	require.Contains(t, logs.String(), "raise the client's produce quota")
	require.NotContains(t, logs.String(), "cannot publish")
}
