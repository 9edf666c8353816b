package kafka

import (
	"math/rand/v2"
	"testing"
	"unicode"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/wire"
)

// randomText is often empty, and not always valid UTF-8.
func randomText(random *rand.Rand) string {
	var text []byte
	for range oneOf(random, 0, 1, random.IntN(40)) {
		text = append(text, oneOf(random, "a", "Z", " ", "\x00", "é", "\xff", string(random.Int32N(unicode.MaxRune)))...)
	}
	return string(text)
}

func randomMessage(random *rand.Rand) *message.Message {
	m := &message.Message{UUID: randomText(random), Metadata: message.Metadata{}, Payload: oneOf(random, nil, []byte(randomText(random)))}
	for range random.IntN(6) {
		m.Metadata[oneOf(random, randomText(random), oneOf(random, wire.Key, wire.BizID, wire.WatermillID))] = randomText(random)
	}
	if m.Metadata[wire.WatermillID] == "" {
		// Watermill would send it as a second, empty UUID.
		delete(m.Metadata, wire.WatermillID)
	}
	return m
}

func TestEncoderAgreesWithWatermillsMarshaler(t *testing.T) {
	t.Parallel()
	forSeeds(t, 500, func(random *rand.Rand) {
		messages := make([]*message.Message, random.IntN(10))
		for i := range messages {
			messages[i] = randomMessage(random)
		}
		c := encoders.Get().(*encoder)
		defer c.release()
		for i, e := range c.encode(messages) {
			want, err := Marshaler().Marshal("topic", messages[i])
			require.Equal(t, err != nil, e.invalid != nil)
			if err != nil {
				continue
			}
			require.Equal(t, want.Key, sarama.ByteEncoder(e.record.Key))
			require.Equal(t, want.Value, sarama.ByteEncoder(e.record.Value))
			var headers []sarama.RecordHeader
			for _, header := range e.record.Headers {
				headers = append(headers, *header)
			}
			require.ElementsMatch(t, want.Headers, headers)
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	row := wire.Event{ID: "01ARZ3NDEKTSV4RRFFQ69G5FAV", Source: "orders", Type: "order.placed", Key: "key", BizID: "order"}
	metadata, err := row.Metadata()
	require.NoError(b, err)
	messages := []*message.Message{{UUID: row.ID, Metadata: metadata, Payload: make([]byte, 256)}}
	b.Run("encoder", func(b *testing.B) {
		b.ReportAllocs()
		for c := new(encoder); b.Loop(); {
			c.encode(messages)
		}
	})
	b.Run("marshaler", func(b *testing.B) {
		b.ReportAllocs()
		for marshaler := Marshaler(); b.Loop(); {
			_, _ = marshaler.Marshal("topic", messages[0])
		}
	})
}
