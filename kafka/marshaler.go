package kafka

import (
	"fmt"
	"slices"

	"github.com/IBM/sarama"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/internal/wire"
)

// Marshaler returns the wire format as a watermill-kafka marshaler. It keys a
// record by its "ce_partitionkey" metadata, else "ce_bizid", else the UUID.
//
// As a Subscriber's unmarshaler it reads what watermill-kafka's default reads,
// and also tells inbox.FromSubscriber and inbox.FromRouter the key, time and
// offset of other producers' records.
func Marshaler() wmkafka.MarshalerUnmarshaler {
	return marshaler{wmkafka.NewWithPartitioningMarshaler(func(_ string, m *message.Message) (string, error) {
		return wire.KeyOf(m), nil
	})}
}

type marshaler struct{ stock wmkafka.MarshalerUnmarshaler }

func (m marshaler) Marshal(topic string, msg *message.Message) (*sarama.ProducerMessage, error) {
	record, err := m.stock.Marshal(topic, msg)
	if err == nil {
		record.Headers = slices.DeleteFunc(record.Headers, func(h sarama.RecordHeader) bool { return string(h.Key) == wire.DeliveryKey })
	}
	return record, err
}

func (m marshaler) Unmarshal(record *sarama.ConsumerMessage) (*message.Message, error) {
	msg, err := m.stock.Unmarshal(record)
	if err != nil {
		return nil, err
	}
	delete(msg.Metadata, wire.DeliveryKey) // another publisher may have passed an old one on
	// pgonce's own records have their key and time in headers.
	if msg.Metadata[wire.Key] == "" || msg.Metadata[wire.Time] == "" {
		msg.Metadata[wire.DeliveryKey] = wire.Delivery{
			Topic: record.Topic, Key: string(record.Key), Time: record.Timestamp,
			Origin: fmt.Sprintf("%s/%d@%d", record.Topic, record.Partition, record.Offset),
		}.Encode()
	}
	return msg, nil
}
