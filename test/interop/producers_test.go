package interop

import (
	"context"
	"encoding/json"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	cekafka "github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

func (w *world) kcat(input string, args ...string) string {
	w.t.Helper()
	command := exec.CommandContext(w.t.Context(), testenv.Program(w.t, "kcat"), append([]string{"-q", "-b", strings.Join(testenv.Brokers(w.t), ",")}, args...)...)
	command.Stdin = strings.NewReader(input)
	output, err := command.Output()
	require.NoError(w.t, err)
	return string(output)
}

type kcatRecord struct {
	Key       string
	Partition json.Number
}

func (w *world) kcatRecords(topic string) (records []kcatRecord) {
	for line := range strings.Lines(w.kcat("", "-C", "-t", topic, "-e", "-J")) {
		var record kcatRecord
		require.NoError(w.t, json.Unmarshal([]byte(line), &record))
		records = append(records, record)
	}
	return records
}

func (w *world) source(topic, group string) inbox.Source {
	source, err := kafka.NewSource(w.kafka(), kafka.SourceConfig{Topics: []string{topic}, Group: group})
	require.NoError(w.t, err)
	return source
}

func (w *world) stockSubscriber(topic, group string) inbox.Source {
	subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
		Brokers: testenv.Brokers(w.t), ConsumerGroup: group, Unmarshaler: wmkafka.DefaultMarshaler{}, OverwriteSaramaConfig: saramaConfig(),
	}, watermill.NopLogger{})
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, subscriber.Close()) })
	return inbox.FromSubscriber(subscriber, topic)
}

// consume reads a topic to its end. It returns the source, type, biz ID and
// payload of each message that was applied, with the topic's name as TOPIC.
func (w *world) consume(topic string, source func(topic, group string) inbox.Source, cfg inbox.Config) []string {
	w.exec(`TRUNCATE effects, inbox, inbox_aside`)
	in, group := w.newInbox(cfg), testenv.Name()
	inbox.Handle(in, inbox.AnyType, inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, payload []byte) error {
		seen := strings.Join([]string{m.Source, m.Type, m.BizID, string(payload)}, " ")
		_, err := tx.Exec(ctx, insertEffect, "", strings.ReplaceAll(seen, topic, "TOPIC"))
		return err
	})
	from := source(topic, group)
	defer w.background(func(ctx context.Context) error { return in.Run(ctx, from) })()
	w.awaitConsumed(group, topic)
	return w.effects("")
}

// requireThroughEachSource also wants some records parked for having no identity.
func (w *world) requireThroughEachSource(topic string, parked int, want ...string) {
	w.t.Helper()
	for _, source := range []func(topic, group string) inbox.Source{w.source, w.stockSubscriber} {
		require.ElementsMatch(w.t, want, w.consume(topic, source, inbox.Config{}))
		require.Equal(w.t, parked, w.count(`inbox_aside WHERE parked_at IS NOT NULL AND reason LIKE '%no identity%'`))
	}
}

type OrderPlaced struct{ SKU string }

func TestOnceForRecordsFromStockWatermill(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	publisher, err := wmkafka.NewPublisher(wmkafka.PublisherConfig{Brokers: testenv.Brokers(t), Marshaler: wmkafka.DefaultMarshaler{}}, watermill.NopLogger{})
	require.NoError(t, err)
	defer func() { require.NoError(t, publisher.Close()) }()
	bus, err := cqrs.NewEventBusWithConfig(publisher, cqrs.EventBusConfig{
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return topic, nil },
		Marshaler:            cqrs.JSONMarshaler{NewUUID: func() string { return "u3" }},
	})
	require.NoError(t, err)
	for range 2 {
		for _, uuid := range []string{"u1", "u2", ""} {
			require.NoError(t, publisher.Publish(topic, message.NewMessage(uuid, []byte("same"))))
		}
		require.NoError(t, bus.Publish(t.Context(), OrderPlaced{"A"}))
	}
	w.requireThroughEachSource(topic, 2, "TOPIC TOPIC u1 same", "TOPIC TOPIC u2 same", `TOPIC interop.OrderPlaced u3 {"SKU":"A"}`)
}

func TestOnceForCloudEventsInEitherMode(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	sender, err := cekafka.NewSenderFromSyncProducer(topic, w.saramaProducer())
	require.NoError(t, err)
	binary, structured := binding.WithForceBinary(t.Context()), binding.WithForceStructured(t.Context())
	var want []string
	for first, modes := range map[string][]context.Context{"binary": {binary, structured}, "structured": {structured, binary}} {
		for _, c := range []struct {
			contentType string
			data        any
			payload     string
		}{
			{event.ApplicationJSON, OrderPlaced{"A"}, `{"SKU":"A"}`},
			{event.TextPlain, `say "hi"`, `say "hi"`},
			{"application/octet-stream", []byte("\x01\x02"), "\x01\x02"},
		} {
			e := event.New()
			e.SetID(first + ":" + c.contentType)
			e.SetSource("/shop")
			e.SetType("order.placed")
			require.NoError(t, e.SetData(c.contentType, c.data))
			for _, mode := range modes {
				require.NoError(t, sender.Send(mode, binding.ToMessage(&e)))
			}
			want = append(want, "/shop order.placed "+e.ID()+" "+c.payload)
		}
	}
	w.requireThroughEachSource(topic, 0, want...)
}

func TestOrderedAndUnwrappedWhenAStructuredEventIsRetried(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	w.kcat(`{"specversion":"1.0","source":"s","type":"t","partitionkey":"k","id":"1","data":{"n":1}}
{"specversion":"1.0","source":"s","type":"t","partitionkey":"k","id":"2","data":{"n":2}}
`, "-P", "-t", topic, "-H", "content-type=application/cloudevents+json; charset=UTF-8")
	in := w.newInbox(inbox.Config{RetryDelay: time.Millisecond})
	inbox.Handle(in, "t", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, data []byte) error {
		if m.ID == "1" && m.Attempt < 5 {
			return errRefused
		}
		_, err := tx.Exec(ctx, insertEffect, m.Key, string(data))
		return err
	})
	source := w.source(topic, testenv.Name())
	w.background(func(ctx context.Context) error { return in.Run(ctx, source) })
	w.awaitRows("effects", 2)
	require.Equal(t, []string{`{"n":1}`, `{"n":2}`}, w.effects("k"))
}

// Debezium's outbox router keys a record by its aggregate and sends the row's
// ID as a header. The type is one only where additional.placement says so.
func TestOnceForRecordsShapedLikeDebeziums(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	for _, headers := range [][]string{{"-H", "id=d1"}, {"-H", "id=d2", "-H", "type=Placed"}, {"-H", "id=d3", "-H", "eventType=Paid"}, {"-H", "id"}} {
		w.kcat("order-1:{}\norder-1:{}\n", append([]string{"-P", "-t", topic, "-K", ":"}, headers...)...)
	}
	want := []string{"TOPIC TOPIC d1 {}", "TOPIC Placed d2 {}", "TOPIC Paid d3 {}"}
	require.Equal(t, want, w.consume(topic, w.source, inbox.Config{}))
	require.Equal(t, 2, w.count("inbox_aside"))
}

func TestOnceByAHeaderTheKeyOrAJSONFieldOfRecordsFromKcat(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	w.kcat("k1|{\"id\":1}\nk1|{\"id\":1}\nk2|{\"id\":1}\n", "-P", "-t", topic, "-K", "|", "-H", "Event-ID=h1")
	w.kcat("no ID at all\n", "-P", "-t", topic)
	for _, c := range []struct {
		bizID func(inbox.Record) string
		want  []string
	}{
		{inbox.Header("event-id"), []string{`shop TOPIC h1 {"id":1}`}},
		{inbox.JSONField("id"), []string{`shop TOPIC 1 {"id":1}`}},
		{inbox.RecordKey, []string{`shop TOPIC k1 {"id":1}`, `shop TOPIC k2 {"id":1}`}},
	} {
		require.ElementsMatch(t, c.want, w.consume(topic, w.source, inbox.Config{Identify: inbox.IdentifyBy("shop", nil, c.bizID)}))
		require.Equal(t, 1, w.count("inbox_aside WHERE parked_at IS NOT NULL"))
	}
}

func TestTheCloudEventsSDKReadsOurRecords(t *testing.T) {
	w, topic := newWorld(t), testenv.Topic(t, 1)
	sent, err := outbox.JSON(outbox.Event{Topic: topic, Type: "order.placed", Key: "customer-1", BizID: "order-1"}, OrderPlaced{"A"})
	require.NoError(t, err)
	require.NoError(t, pgx.BeginFunc(t.Context(), w.pool, func(tx pgx.Tx) error {
		_, err := w.box.Enqueue(t.Context(), tx, sent)
		return err
	}))
	w.startRelay("")

	consumer, err := sarama.NewConsumer(testenv.Brokers(t), saramaConfig())
	require.NoError(t, err)
	defer func() { require.NoError(t, consumer.Close()) }()
	partition, err := consumer.ConsumePartition(topic, 0, sarama.OffsetOldest)
	require.NoError(t, err)
	defer func() { require.NoError(t, partition.Close()) }()
	var record *sarama.ConsumerMessage
	select {
	case record = <-partition.Messages():
	case <-time.After(testenv.Patience):
		t.Fatal("no record came")
	}

	got, err := binding.ToEvent(t.Context(), cekafka.NewMessageFromConsumerMessage(record))
	require.NoError(t, err)
	require.NoError(t, got.Validate())
	want := w.Enqueued(sent)
	require.Equal(t, []any{want.ID, "shop", "order.placed", want.Time, "order-1", "customer-1"},
		[]any{got.ID(), got.Source(), got.Type(), got.Time().UTC(), got.Extensions()["bizid"], got.Extensions()["partitionkey"]})
	var order OrderPlaced
	require.NoError(t, got.DataAs(&order))
	require.Equal(t, OrderPlaced{"A"}, order)
}
