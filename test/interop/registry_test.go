package interop

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/IBM/sarama"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestOrderedAvroWaitsForItsRegistryAndParksAnUnknownSchema(t *testing.T) {
	w, topic, fake := newWorld(t), testenv.Topic(t, 1), srfake.New()
	t.Cleanup(fake.Close)
	fake.SeedSchema("orders-value", 1, 7, sr.Schema{Schema: avroOrderSchema})
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(answer http.ResponseWriter, request *http.Request) {
		if requests.Add(1) <= 2 {
			answer.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		fake.Handler().ServeHTTP(answer, request)
	}))
	t.Cleanup(server.Close)
	registry, err := sr.NewClient(sr.URLs(server.URL))
	require.NoError(t, err)

	producer := w.saramaProducer()
	for i, value := range []sarama.ByteEncoder{
		[]byte("\x00\x00\x00\x00\x07\x02A\x04"), nil, []byte("\x00\x00\x00\x00\x07\x02B\x06"), []byte("\x00\x00\x00\x00\x08\x02C\x08"),
	} {
		record := &sarama.ProducerMessage{Topic: topic, Key: sarama.StringEncoder("k"), Value: value}
		if value != nil {
			record.Headers = []sarama.RecordHeader{{Key: []byte("id"), Value: fmt.Append(nil, i)}}
		}
		_, _, err := producer.SendMessage(record)
		require.NoError(t, err)
	}

	in := w.newInbox(inbox.Config{MaxAttempts: 1})
	inbox.Handle(in, topic, avroDecoder[*avroOrder](registry), func(ctx context.Context, tx pgx.Tx, m inbox.Message, o *avroOrder) error {
		_, err := tx.Exec(ctx, insertEffect, m.Key, fmt.Sprint(o))
		return err
	})
	source := w.source(topic, testenv.Name())
	w.background(func(ctx context.Context) error { return in.Run(ctx, source) })
	w.awaitRows(`inbox_aside WHERE parked_at IS NOT NULL`, 1)
	require.Equal(t, []string{"&{A 2}", "<nil>", "&{B 3}"}, w.effects("k"))
	require.Equal(t, 1, w.count(`inbox_aside WHERE reason LIKE '%schema 8%'`))
}
