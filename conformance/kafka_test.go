package conformance_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/conformance"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func pgonceKafka(server *stack.Kafka) conformance.Broker {
	config := kafka.Config{Brokers: server.Brokers(), Logger: slog.New(slog.DiscardHandler)}
	return conformance.Broker{
		CreateTopic:  func(ctx context.Context, topic string) error { return kafka.EnsureTopics(ctx, config, 4, topic) },
		NewPublisher: func() (message.Publisher, error) { return kafka.NewPublisher(config) },
		NewSource: func(topic string) (inbox.Source, error) {
			return kafka.NewSource(config, kafka.SourceConfig{Topics: []string{topic}})
		},
		Restart: func(ctx context.Context) error {
			if err := server.Kill(0); err != nil {
				return err
			}
			return server.Start(ctx, 0)
		},
		Tombstones: true,
	}
}

func watermillKafka(server *stack.Kafka) conformance.Broker {
	config, broker := kafka.Config{Brokers: server.Brokers()}, pgonceKafka(server)
	broker.NewSource = nil
	broker.NewPublisher = func() (message.Publisher, error) {
		settings, err := config.Sarama()
		if err != nil {
			return nil, err
		}
		return wmkafka.NewPublisher(wmkafka.PublisherConfig{
			Brokers: config.Brokers, Marshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings,
		}, watermill.NopLogger{})
	}
	broker.NewSubscriber = func(group string) (message.Subscriber, error) {
		settings, err := config.Sarama()
		if err != nil {
			return nil, err
		}
		settings.Consumer.Group.Heartbeat.Interval = 500 * time.Millisecond // for quicker rebalances
		return wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
			Brokers: config.Brokers, Unmarshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings, ConsumerGroup: group,
		}, watermill.NopLogger{})
	}
	return broker
}

// The subtests take turns, since they share a broker that two of them restart.
func TestKafka(t *testing.T) {
	t.Parallel()
	database, server := testenv.DatabaseURL(t), testenv.OwnKafka(t, stack.KafkaOptions{})
	t.Run("FaultyClientsFail", func(t *testing.T) { faultyClientsFail(t, database, watermillKafka(server)) })
	t.Run("pgonce", func(t *testing.T) { conformance.Run(t, database, pgonceKafka(server)) })
	t.Run("watermill-kafka", func(t *testing.T) { conformance.Run(t, database, watermillKafka(server)) })
}

func BenchmarkKafka(b *testing.B) {
	database := testenv.OwnPostgres(b, stack.PostgresOptions{}).URL()
	server := testenv.OwnKafka(b, stack.KafkaOptions{})
	b.Run("pgonce", func(b *testing.B) { conformance.Benchmark(b, database, pgonceKafka(server)) })
	b.Run("watermill-kafka", func(b *testing.B) { conformance.Benchmark(b, database, watermillKafka(server)) })
}
