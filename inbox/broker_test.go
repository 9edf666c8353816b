package inbox_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
)

// topic is a topic of one partition on real Kafka, with a consumer group.
type topic struct {
	t           *testing.T
	config      kafka.Config
	name, group string
}

func newTopic(t *testing.T) topic {
	logger, _ := testenv.Logger(t)
	return topic{t, kafka.Config{Brokers: testenv.Brokers(t), Logger: logger}, testenv.Topic(t, 1), testenv.Name()}
}

func asMessage(r inbox.Record) *message.Message {
	return &message.Message{UUID: r.Headers[wire.ID], Metadata: with(r, wire.Key, r.Key).Headers, Payload: r.Payload}
}

func (k topic) publish(records ...inbox.Record) {
	publisher, err := kafka.NewPublisher(k.config)
	require.NoError(k.t, err)
	defer publisher.Close()
	var messages []*message.Message
	for _, r := range records {
		messages = append(messages, asMessage(r))
	}
	require.NoError(k.t, publisher.Publish(k.name, messages...))
}

func (k topic) committed() int64 {
	lags, err := kafka.GroupLag(k.t.Context(), k.config, k.group, k.name)
	require.NoError(k.t, err)
	return lags[0].Committed
}

func (k topic) awaitCommitted(offset int64) {
	k.t.Helper()
	testenv.Eventually(k.t, "the group's offset", func() bool { return k.committed() >= offset })
	require.Equal(k.t, offset, k.committed())
}

func (k topic) source() inbox.Source {
	source, err := kafka.NewSource(k.config, kafka.SourceConfig{Topics: []string{k.name}, Group: k.group})
	require.NoError(k.t, err)
	return source
}

func (k topic) subscriber() message.Subscriber {
	settings, err := k.config.Sarama()
	require.NoError(k.t, err)
	subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
		Brokers: k.config.Brokers, ConsumerGroup: k.group, Unmarshaler: kafka.Marshaler(), OverwriteSaramaConfig: settings,
	}, watermill.NopLogger{})
	require.NoError(k.t, err)
	k.t.Cleanup(func() { require.NoError(k.t, subscriber.Close()) })
	return subscriber
}

func newRouter(t *testing.T) *message.Router {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	router.AddMiddleware(middleware.Retry{MaxRetries: 2, InitialInterval: time.Millisecond}.Middleware, middleware.Timeout(time.Millisecond))
	return router
}

func TestAcknowledgedLastOnKafkaThroughEachSource(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(topic) inbox.Source{
		"kafka":      topic.source,
		"subscriber": func(k topic) inbox.Source { return inbox.FromSubscriber(k.subscriber(), k.name) },
		"router":     func(k topic) inbox.Source { return inbox.FromRouter(newRouter(k.t), k.subscriber(), k.name) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, k := newWorld(t, single), newTopic(t)
			k.publish(interleaved(4, 10)...)
			var broken atomic.Bool
			poison := failing("k0-1", &broken, inbox.Permanent(errBroken))
			g := newGate("k2-5") // at offset 22
			c := w.build(inbox.Config{MaxAttempts: 1})
			handle(c.Inbox, w.mode, w.schema, changed, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
				return errors.Join(poison(ctx, tx, m), g.hook(ctx, tx, m))
			})
			c.run(source(k))
			await(t, g.entered)
			k.awaitCommitted(22) // past what is parked and held, up to what is running

			g.verdict <- inbox.RetryAfter(time.Second, nil)
			require.NoError(t, c.stop())
			require.EqualValues(t, 22, k.committed())

			k.publish(interleaved(4, 10)...)
			c = w.build(inbox.Config{})
			handle(c.Inbox, w.mode, w.schema, changed, nil)
			c.run(source(k))
			w.retry(false)
			k.awaitCommitted(80)
			w.awaitCount(aside, 0)
			w.requireInterleaved(4, 10)
			require.NoError(t, c.Ready())
		})
	}
}

func TestAcknowledgedLastOnKafkaWhenStoppedDuringAnOutage(t *testing.T) {
	t.Parallel()
	w, k := newWorld(t, batch), newTopic(t)
	proxy := w.proxy()
	start := func() *consumer {
		c := w.build(inbox.Config{MaxAttempts: 1})
		handle(c.Inbox, w.mode, w.schema, changed, nil)
		return c.run(k.source())
	}
	records := interleaved(4, 10)
	k.publish(records[:10]...)
	c := start()
	k.awaitCommitted(10)
	proxy.Down()
	k.publish(records[10:]...)
	testenv.Eventually(t, "a failed transaction", func() bool { return c.logs.Count("for want of PostgreSQL") > 0 })
	require.NoError(t, c.stop())
	require.EqualValues(t, 10, k.committed())

	proxy.Restore()
	start()
	k.awaitCommitted(40)
	w.requireInterleaved(4, 10)
	require.Zero(t, w.count(aside))
}

// lateSubscriber stands for a broker that is not up yet.
type lateSubscriber struct {
	message.Subscriber
	up *atomic.Bool
}

func (s lateSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	if !s.up.Load() {
		return nil, errBroken
	}
	return s.Subscriber.Subscribe(ctx, topic)
}

func TestWatermillSourcesWaitForTheBrokerAndReportItsEnd(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	for name, source := range map[string]func(message.Subscriber) inbox.Source{
		"subscriber": func(s message.Subscriber) inbox.Source { return inbox.FromSubscriber(s, " orders ", "orders") },
		"router":     func(s message.Subscriber) inbox.Source { return inbox.FromRouter(newRouter(t), s, "orders") },
		"running router": func(s message.Subscriber) inbox.Source {
			router := newRouter(t)
			go func() { _ = router.Run(t.Context()) }()
			await(t, router.Running())
			return inbox.FromRouter(router, s, "orders")
		},
	} {
		broker := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
		var up atomic.Bool
		c := w.build(inbox.Config{})
		handle(c.Inbox, single, w.schema, changed, nil)
		result, from := make(chan error, 1), source(lateSubscriber{broker, &up})
		go func() { result <- c.Run(t.Context(), from) }()
		c.awaitUnready("subscribe to orders")
		up.Store(true)
		c.awaitReady()
		require.NoError(t, broker.Publish("orders", asMessage(record(name, 0))))
		require.Equal(t, ids(name, 1), w.applied(name))
		require.NoError(t, broker.Close())
		require.ErrorContains(t, await(t, result), "closed", name)
	}
}
