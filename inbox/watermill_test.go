package inbox_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/wire"
)

func TestWatermillSourcesKeepAForeignRecordsKeyAndTime(t *testing.T) {
	t.Parallel()
	w, k := newWorld(t, single), newTopic(t)
	settings, err := k.config.Sarama()
	require.NoError(t, err)
	producer, err := sarama.NewSyncProducer(k.config.Brokers, settings)
	require.NoError(t, err)
	defer func() { require.NoError(t, producer.Close()) }()
	send := func(key, id string, value sarama.Encoder, at time.Time) {
		record := &sarama.ProducerMessage{Topic: k.name, Key: sarama.StringEncoder(key), Value: value, Timestamp: at}
		if id != "" {
			record.Headers = []sarama.RecordHeader{{Key: []byte("id"), Value: []byte(id)}}
		}
		_, _, err := producer.SendMessage(record)
		require.NoError(t, err)
	}
	now := time.Now()
	send("k", "a", sarama.StringEncoder(orderA), now)
	send("k", "", nil, now)
	send("k", "b", sarama.StringEncoder(orderB), now)
	send("old", "c", sarama.StringEncoder(orderB), now.Add(-2*time.Hour))
	w.exec(`INSERT INTO {schema}.inbox_consumer (consumer, horizon) VALUES ('stock', now() - interval '1 hour')`)

	var refused atomic.Bool
	c := w.build(inbox.Config{})
	inbox.Handle(c.Inbox, inbox.AnyType, inbox.JSON[*OrderPlaced], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o *OrderPlaced) error {
		if _, shown := m.Headers[wire.DeliveryKey]; shown || m.BizID == "a" && !refused.Swap(true) {
			return inbox.Permanent(errBroken)
		}
		return note[*OrderPlaced](w)(ctx, tx, m, o)
	})
	c.run(inbox.FromSubscriber(k.subscriber(), k.name))
	k.awaitCommitted(4)
	require.Zero(t, w.count(effects), "two are held behind the first, and one is below the horizon")
	require.Equal(t, 1, w.count(parkedRows+" AND unprovable"))
	w.retry(false)
	w.awaitCount(aside, 1)
	require.Equal(t, []string{"&{A 2}", "deleted <nil>", "&{B 3}"}, w.applied("k"))
}

// eager is a subscriber that sends all its messages without waiting for any
// acknowledgement, as one with a prefetch does.
type eager []inbox.Record

func (e eager) Close() error { return nil }

func (e eager) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	messages := make(chan *message.Message, len(e))
	for _, r := range e {
		msg := message.NewMessage(r.Headers[wire.ID], r.Payload)
		msg.Metadata = with(r, wire.Key, r.Key).Headers
		messages <- msg
	}
	context.AfterFunc(ctx, func() { close(messages) })
	return messages, nil
}

func TestOrderedThroughARouterWhoseSubscriberSendsAhead(t *testing.T) {
	t.Parallel()
	w, router := newWorld(t, single), newRouter(t)
	router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			switch msg.Metadata[wire.Key] {
			case "dropped":
				return nil, nil
			case "failed":
				return nil, errBroken
			}
			return next(msg)
		}
	})
	records := append(eager{record("slow", 0), record("dropped", 0), record("failed", 0)}, interleaved(2, 50)...)
	c, g := w.build(inbox.Config{}), newGate("slow-0")
	handle(c.Inbox, single, w.schema, changed, g.hook)
	c.run(inbox.FromRouter(router, records, "orders"))
	w.awaitCount(effects, 100) // while the first is still in its handler
	g.verdict <- nil
	w.awaitCount(effects, 101)
	w.requireInterleaved(2, 50)
}
