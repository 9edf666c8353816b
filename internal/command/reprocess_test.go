package command

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

// recordMessages runs a consumer, and returns a function that waits for it to have applied n messages.
func (s *site) recordMessages(name string) (await func(n int) []inbox.Message) {
	logger, _ := testenv.Logger(s.t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: name, Schema: s.schema, Logger: logger})
	require.NoError(s.t, err)
	var mu sync.Mutex
	var applied []inbox.Message
	inbox.Handle(in, "order.placed", inbox.Raw, func(_ context.Context, _ pgx.Tx, m inbox.Message, _ []byte) error {
		mu.Lock()
		defer mu.Unlock()
		applied = append(applied, m)
		return nil
	})
	source, err := kafka.NewSource(kafka.Config{Brokers: s.brokers, Logger: logger}, kafka.SourceConfig{Topics: []string{s.topic}, Group: s.schema + name})
	require.NoError(s.t, err)
	background(s.t, func(ctx context.Context) error { return in.Run(ctx, source) })
	return func(n int) (all []inbox.Message) {
		testenv.Eventually(s.t, "messages to be applied and committed", func() bool {
			mu.Lock()
			all = applied
			mu.Unlock()
			return len(all) >= n && decoded[reconcileResult](s, 0, "reconcile", "--consumer", name).Applied == 3
		})
		return all
	}
}

func TestReprocessGivesOneConsumerTheMessagesThatKafkaGaveItAndEraseTakesThemAway(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start("relay")
	stock, billing := s.recordMessages("stock"), s.recordMessages("billing")
	s.enqueue(
		outbox.Event{Key: "k", BizID: "first", Payload: []byte("10"), Headers: map[string]string{"tenant": "é", "content-type": "text/plain"}},
		outbox.Event{Key: "k", Payload: []byte{}},
		outbox.Event{Key: "k", BizID: "gone", Tombstone: true},
	)
	fromKafka := stock(3)
	billing(3)

	first := []string{"reprocess", "--consumer", "stock", "--biz-id", "first"}
	require.Contains(t, s.expect(0, append(first, "--dry-run")...).stdout, "--later follow")
	require.Contains(t, s.expect(exitMistake, first...).stderr, "--later follow")
	require.Contains(t, s.expect(0, append(first, "--later", "follow")...).stderr, `"Once"`)
	require.Equal(t, fromKafka, stock(6)[3:])
	require.Len(t, billing(3), 3)
	s.expect(exitNo, "reprocess", "--consumer", "stock", "--key", "none")
	s.expect(exitMistake, "reprocess", "--consumer", "stock")

	s.exec(`INSERT INTO {schema}.inbox_reprocess (consumer, asked_by, first_seq, last_seq, complete) VALUES ('stock', 'ann', 1, 1, true)`)
	require.Contains(t, s.expect(exitNo, "reprocess", "--consumer", "stock", "--all").stderr, "only the earlier reprocess")

	s.exec(`SELECT {schema}.enqueue('shop', 'orders', 'timeout', '', 'k', deliver_at => '2999-01-01Z')`)
	s.expect(exitMistake, "erase", "--key", "k")
	require.Contains(t, s.expect(exitMistake, "erase", "--key", "k", "--reason", "asked").stderr, "--discard")
	erased := decoded[admin.EraseReport](s, 0, "erase", "--key", "k", "--reason", "asked", "--by", "ann", "--discard")
	require.Equal(t, []int64{3, 1}, []int64{erased.Events, erased.Scheduled})
	require.Contains(t, s.expect(exitNo, "erase", "--key", "k", "--reason", "again").stdout, "Kafka")
	require.Contains(t, s.expect(0, "trace", "first").stdout, "by ann: asked")
	s.expect(exitNo, "reprocess", "--consumer", "stock", "--all")
}

func TestLoudReconcileExits3ForUpdatesThatShareABizID(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start("relay")
	stock := s.consume(s.pool, nil)
	for _, payload := range []string{"v1", "v2", "v3"} {
		s.enqueue(outbox.Event{BizID: "order-1", Payload: []byte(payload)})
	}
	s.enqueue(outbox.Event{Key: "order-1", BizID: "last"})
	stock.await(t, 2)
	s.awaitDrained(0, 0)

	r := decoded[reconcileResult](s, exitNo, "reconcile", "--consumer", "stock")
	require.EqualValues(t, 2, r.Mismatched)
	require.Len(t, r.Mismatches, 2)
	require.Equal(t, 2, strings.Count(s.expect(0, "trace", "order-1").stdout, " mismatch "))
}
