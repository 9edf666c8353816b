package rabbitmq_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/rabbitmq"
)

// Two members take turns. Each time, the active one holds all that it may, finishes
// a few messages from the middle and gives up the rest. Its successor must start
// with exactly the oldest unfinished messages, in order.
func (s *server) whatComesAgainIsInOrder(t *testing.T, quorum bool) {
	const prefetch, turns, finishedPerTurn = 256, 4, 10
	publisher, topic := s.publisher(t), testenv.Name()
	ctx, stop := context.WithCancel(t.Context())
	var members sync.WaitGroup
	defer members.Wait()
	defer stop()

	held := make(chan inbox.Record, 2*prefetch)
	for range 2 {
		source, err := s.source(topic, quorum)
		require.NoError(t, err)
		members.Go(func() {
			assert.NoError(t, source.Consume(ctx, topic, func(owned context.Context, records []inbox.Record) {
				for _, r := range records {
					var once sync.Once
					done := r.Done
					r.Done = func(err error) { once.Do(func() { done(err) }) }
					context.AfterFunc(owned, func() { r.Done(owned.Err()) })
					held <- r
				}
			}))
		})
		testenv.Eventually(t, "the member to subscribe", func() bool { return source.Ready() == nil })
	}
	var unfinished []string
	for n := range prefetch + (turns+1)*finishedPerTurn {
		unfinished = append(unfinished, strconv.Itoa(n))
		require.NoError(t, publisher.Publish(topic, message.NewMessage("", []byte(unfinished[n]))))
	}
	take := func(n int) (records []inbox.Record, payloads []string) {
		testenv.Eventually(t, "deliveries", func() bool { return len(held) >= n })
		for range n {
			r := <-held
			records, payloads = append(records, r), append(payloads, string(r.Payload))
		}
		return records, payloads
	}
	for turn := range turns {
		records, payloads := take(prefetch)
		require.Equal(t, unfinished[:prefetch], payloads, "turn %d", turn)
		for _, r := range records[100 : 100+finishedPerTurn] {
			r.Done(nil)
		}
		// As many new ones come, which shows that the server has the acknowledgements.
		_, payloads = take(finishedPerTurn)
		require.Equal(t, unfinished[prefetch:prefetch+finishedPerTurn], payloads, "turn %d", turn)
		unfinished = append(unfinished[:100], unfinished[100+finishedPerTurn:]...)
		records[0].Done(errors.New("given up"))
	}
}

func (s *server) queueOfAnotherTypeIsAnError(t *testing.T) {
	topic := testenv.Name()
	require.NoError(t, s.broker().CreateTopic(t.Context(), topic))
	source, err := s.source(topic, true)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	require.ErrorContains(t, source.Consume(ctx, topic, nil), "SourceConfig.Quorum")
}

func (s *server) pingTellsAWrongPassword(t *testing.T) {
	publisher, err := rabbitmq.NewPublisher(rabbitmq.Config{URL: strings.Replace(s.url, ":guest@", ":secret@", 1)})
	require.NoError(t, err)
	defer publisher.Close()
	err = publisher.Ping(t.Context())
	require.ErrorIs(t, err, amqp.ErrCredentials)
	require.NotContains(t, err.Error(), "secret")
}
