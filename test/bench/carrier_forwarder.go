package main

import (
	"context"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
)

const forwarderTopic = "outbox"

// watermillSchema has the faster of the documented payload types. Each select
// sorts the whole backlog, so a batch a hundred times the default makes them rare.
var watermillSchema = wmsql.DefaultPostgreSQLSchema{
	GeneratePayloadType: func(string) string { return "BYTEA" },
	SubscribeBatchSize:  10_000,
}

// forwarderCarrier is Watermill's Forwarder, from watermill-sql to watermill-kafka.
type forwarderCarrier struct{ site }

func newForwarder(_ context.Context, _ *scope, at site) (carrier, error) {
	c := forwarderCarrier{at}
	subscriber, err := c.subscriber(watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	defer func() { _ = subscriber.Close() }()
	return c, subscriber.SubscribeInitialize(forwarderTopic)
}

// subscriber polls every millisecond, more often than pgonce's relay. The default is every second.
func (c forwarderCarrier) subscriber(log watermill.LoggerAdapter) (*wmsql.Subscriber, error) {
	return wmsql.NewSubscriber(wmsql.BeginnerFromPgx(c.db.Pool), wmsql.SubscriberConfig{
		SchemaAdapter: watermillSchema, OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{}, PollInterval: time.Millisecond,
	}, log)
}

// seedSQL writes the envelope that forwarder.Publisher does.
func (forwarderCarrier) seedSQL() string {
	return fmt.Sprintf(`
		INSERT INTO %s (uuid, payload, metadata, transaction_id)
		SELECT md5(n::text)::uuid, convert_to(format(
			'{"destination_topic":"%%s","uuid":"%%s","payload":"%%s","metadata":{"key":"%%s","type":"%s"}}',
			topic, md5(n::text)::uuid, replace(encode(payload, 'base64'), E'\n', ''), key), 'UTF8'), '{}', pg_current_xact_id()
		FROM event`, watermillSchema.MessagesTable(forwarderTopic), eventType)
}

func (c forwarderCarrier) message(id int) *message.Message {
	m := message.NewMessage(watermill.NewUUID(), c.format.Payload(id))
	m.Metadata = message.Metadata{"key": keyOf(id), "type": eventType}
	return m
}

func watermillPublisher(tx pgx.Tx) (message.Publisher, error) {
	return wmsql.NewPublisher(wmsql.TxFromPgx(tx), wmsql.PublisherConfig{SchemaAdapter: watermillSchema}, watermill.NopLogger{})
}

func (c forwarderCarrier) enqueue(_ context.Context, tx pgx.Tx, id int) error {
	publisher, err := watermillPublisher(tx)
	if err != nil {
		return err
	}
	return forwarder.NewPublisher(publisher, forwarder.PublisherConfig{ForwarderTopic: forwarderTopic}).Publish(c.topic, c.message(id))
}

func (c forwarderCarrier) start(ctx context.Context, s *scope, _ goal) (func(), error) {
	if err := c.db.execAll(ctx, "TRUNCATE "+wmsql.DefaultPostgreSQLOffsetsAdapter{}.MessagesOffsetsTable(forwarderTopic)); err != nil {
		return nil, err
	}
	return s.background(ctx, func(ctx context.Context) error {
		log := s.watermillLog(ctx)
		config := wmkafka.DefaultSaramaSyncPublisherConfig()
		config.Producer.RequiredAcks = sarama.WaitForAll
		publisher, err := wmkafka.NewPublisher(wmkafka.PublisherConfig{
			Brokers: s.brokers, OverwriteSaramaConfig: config,
			Marshaler: wmkafka.NewWithPartitioningMarshaler(func(_ string, m *message.Message) (string, error) { return m.Metadata["key"], nil }),
		}, log)
		if err != nil {
			return err
		}
		defer func() { _ = publisher.Close() }()
		subscriber, err := c.subscriber(log)
		if err != nil {
			return err
		}
		defer func() { _ = subscriber.Close() }()
		f, err := forwarder.NewForwarder(subscriber, publisher, log, forwarder.Config{ForwarderTopic: forwarderTopic})
		if err != nil {
			return err
		}
		return f.Run(ctx)
	}), nil
}

// watermillLog passes on Watermill's errors until ctx is done, after which they
// only describe the shutdown. Other levels cost nothing.
func (s *scope) watermillLog(ctx context.Context) watermill.LoggerAdapter {
	return errorLog{report: func(text string, err error) {
		if ctx.Err() == nil {
			s.log.Error(text, "error", err)
		}
	}}
}

type errorLog struct {
	watermill.NopLogger
	report func(string, error)
}

func (l errorLog) Error(text string, err error, _ watermill.LogFields) { l.report(text, err) }

func (l errorLog) With(watermill.LogFields) watermill.LoggerAdapter { return l }
