package kafka_test

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
)

func TestMarshalerTellsOfAForeignRecordAndDoesNotSendThatOn(t *testing.T) {
	t.Parallel()
	at := time.UnixMilli(1_900_000_000_123)
	msg, err := kafka.Marshaler().Unmarshal(&sarama.ConsumerMessage{
		Topic: "orders", Partition: 2, Offset: 7, Key: []byte("k\x00\xff&"), Timestamp: at,
		Headers: []*sarama.RecordHeader{{Key: []byte(wire.DeliveryKey), Value: []byte("topic=orders&key=stale&time=1")}},
	})
	require.NoError(t, err)
	delivery, ok := wire.DecodeDelivery(msg.Metadata[wire.DeliveryKey])
	require.True(t, ok)
	require.Equal(t, wire.Delivery{Topic: "orders", Key: "k\x00\xff&", Origin: "orders/2@7", Time: at}, delivery)

	record, err := kafka.Marshaler().Marshal("elsewhere", msg)
	require.NoError(t, err)
	for _, header := range record.Headers {
		require.NotEqual(t, wire.DeliveryKey, string(header.Key))
	}
}
