package command

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

// applyFrom runs an instance of the consumer stock, which adds each payload to the table effect.
func (s *site) applyFrom(source inbox.Source) (stop func()) {
	s.t.Helper()
	s.exec(`CREATE TABLE IF NOT EXISTS {schema}.effect (seq bigserial, key text, n int)`)
	logger, _ := testenv.Logger(s.t)
	in, err := inbox.New(testenv.Pool(s.t), inbox.Config{Consumer: "stock", Schema: s.schema, Concurrency: 3, Logger: logger})
	require.NoError(s.t, err)
	inbox.Handle(in, "order.placed", inbox.JSON[int], func(ctx context.Context, tx pgx.Tx, m inbox.Message, n int) error {
		_, err := tx.Exec(ctx, `INSERT INTO `+s.schema+`.effect (key, n) VALUES ($1, $2)`, m.Key, n)
		return err
	})
	stop = background(s.t, func(ctx context.Context) error { return in.Run(ctx, source) })
	testenv.Eventually(s.t, "the consumer to start", func() bool { return in.Ready() == nil })
	return stop
}

func (s *site) number(query string) (n int) {
	s.t.Helper()
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), strings.ReplaceAll(query, "{schema}", s.schema)).Scan(&n))
	return n
}

func (s *site) awaitReader(what string, cond func(admin.Reader) bool) {
	s.t.Helper()
	testenv.Eventually(s.t, what, func() bool { return slices.ContainsFunc(decoded[[]admin.Reader](s, 0, "readers", "list"), cond) })
}

func (s *site) traced(bizID string) (whats []string) {
	s.t.Helper()
	for _, step := range decoded[[]admin.Step](s, 0, "trace", bizID) {
		whats = append(whats, step.What)
	}
	return whats
}

func TestOperatingAnOutboxThatHasOnlyReaders(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	stop := s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	s.enqueueNumbered(3)
	s.awaitReader("it to catch up", func(r admin.Reader) bool { return r.Position == 3 })
	require.Contains(t, s.expect(0, "status", "--check").stdout, "none is needed")
	require.Empty(t, s.status().Verdict.Unchecked)
	require.NotContains(t, command(t, s.env, "doctor").stdout, "KAFKA_BROKERS")
	require.Equal(t, []string{"enqueued", "applied"}, s.traced("order-0"))
	require.Contains(t, s.expect(exitMistake, "readers", "drop", "--consumer", "stock").stderr, "stop it first")
	require.Contains(t, s.expect(0, "erase", "--biz-id", "order-2", "--reason", "asked").stderr, "no consumer's database was given")
	require.Contains(t, s.expect(0, "parked", "list").stdout, "in the outbox. For a consumer's messages add --consumer")

	// One claim is lost, and two events are unread.
	stop()
	s.exec(`DELETE FROM {schema}.inbox WHERE biz_id = 'order-1'`)
	s.enqueueNumbered(2)
	require.Equal(t, []string{"enqueued", "unread"}, s.traced("order-3"))
	require.Contains(t, s.expect(exitMistake, "erase", "--biz-id", "order-3", "--reason", "asked").stderr, "not all is delivered")
	report := decoded[admin.ReconcileReport](s, exitNo, "reconcile", "--consumer", "stock")
	require.Equal(t, []int64{1, 1, 2}, []int64{report.Applied, report.Missing, report.InFlight})
	require.Contains(t, s.expect(0, "replay", "--biz-id", "order-1").stdout, "1")
	require.Zero(t, decoded[admin.ReconcileReport](s, 0, "reconcile", "--consumer", "stock").Missing)

	s.exec(`UPDATE {schema}.outbox_reader SET seen_at = now() - interval '1 hour'`)
	status := s.status()
	require.Equal(t, []int64{0, 3, 3}, []int64{status.Pending, status.Readers[0].Unread, status.Consumers[0].Lag})
	require.Len(t, status.Verdict.Problems, 1)
	require.Equal(t, "consumer_down", status.Verdict.Problems[0].Kind)
	require.Contains(t, s.expect(exitMistake, "readers", "drop", "--consumer", "stock").stderr, "3 events unread")
	s.expect(exitMistake, "readers", "drop")
	s.expect(exitNo, "readers", "drop", "--consumer", "stok")
	s.expect(0, "readers", "drop", "--consumer", "stock", "--force")
	require.Empty(t, s.status().Readers)

	s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	s.awaitReader("it to catch up again", func(r admin.Reader) bool { return r.Position == 6 })
	require.Equal(t, 6, s.number(`SELECT count(*) FROM {schema}.effect`))
	s.expect(0, "status", "--check")
}

func TestAReaderIsNotDroppedWithAnUnreadEventBelowItsMark(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	stop := s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	slow, err := s.pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = slow.Rollback(t.Context()) }()
	_, err = slow.Exec(t.Context(), `SELECT `+s.schema+`.enqueue('shop', $1, 'order.placed', '0', 'k', 'slow')`, s.topic)
	require.NoError(t, err)
	s.enqueueNumbered(1)
	s.awaitReader("it to pass the gap", func(r admin.Reader) bool { return r.HoldsRetention && r.Unread == 0 })
	stop()
	require.NoError(t, slow.Commit(t.Context()))
	require.Contains(t, s.expect(exitMistake, "readers", "drop", "--consumer", "stock").stderr, "events unread")
}

func TestARelayLeavesTopicsAloneAndWaitsForReaders(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	require.Contains(t, s.expect(exitMistake, "run", s.kafkaFlag(), "--exclude-topics", "a b").stderr, "PGONCE_EXCLUDE_TOPICS")
	relay := s.start("one", "PGONCE_EXCLUDE_TOPICS= other, "+s.topic, "PGONCE_RETENTION=1s")
	stop := s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	s.enqueueNumbered(2)
	s.awaitReader("it to catch up", func(r admin.Reader) bool { return r.Position == 2 })
	stop()
	s.enqueueNumbered(2)
	testenv.Eventually(t, "the read events to expire", func() bool { return s.number(`SELECT count(*) FROM {schema}.outbox WHERE topic <> ''`) <= 2 })
	testenv.Eventually(t, "the unread ones to be old enough", func() bool {
		return s.number(`SELECT count(*) FROM {schema}.outbox_published WHERE position = 4 AND published_at < now() - interval '2.5 s'`) == 1
	})
	require.Equal(t, []string{"enqueued", "left alone", "unread"}, s.traced("order-2"))
	status := s.status()
	require.Equal(t, []any{int64(0), false, "topic_unread", 1}, []any{status.Pending, status.Readers[0].CanMove, status.Verdict.Problems[0].Kind, len(status.Verdict.Problems)})
	require.Contains(t, s.expect(exitMistake, "readers", "drop", "--relay").stderr, "stop all relays")

	// A relay that has run is missed, until it is dropped.
	require.NoError(t, relay.Stop(t.Context()))
	s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	require.Equal(t, "no_relay", s.status().Verdict.Problems[0].Kind)
	s.expect(0, "readers", "drop", "--relay")
	s.expect(0, "status", "--check")
}

// These are the steps of docs/without-a-broker.md.
func TestOrderedAndCompleteThroughTheMoveToKafka(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: s.schema})
	require.NoError(t, err)
	var sent int
	stopTraffic := background(t, func(ctx context.Context) error {
		for ; pace.Sleep(ctx, 10*time.Millisecond); sent++ {
			err := pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error {
				_, err := box.Enqueue(t.Context(), tx, outbox.Event{Topic: s.topic, Type: "order.placed", Key: strconv.Itoa(sent % numberedKeys), Payload: []byte(strconv.Itoa(sent))})
				return err
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	awaitMoreEffects := func() {
		before := s.number(`SELECT count(*) FROM {schema}.effect`)
		testenv.Eventually(t, "more effects", func() bool { return s.number(`SELECT count(*) FROM {schema}.effect`) > before+10 })
	}
	stopReader := s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	relay := s.start("excluding", "PGONCE_EXCLUDE_TOPICS="+s.topic)
	s.awaitActive("excluding")
	awaitMoreEffects()

	// With the reader behind, some events are neither applied nor on their way to Kafka.
	stopReader()
	behind := s.status().Readers[0].Position
	testenv.Eventually(t, "the relay to pass the reader", func() bool { return s.status().Mark > behind+10 })
	require.NoError(t, relay.Stop(t.Context()))
	s.start("publishing")
	testenv.Eventually(t, "the exclusion to end", func() bool { return len(s.status().ExcludedTopics) == 0 })
	require.False(t, s.status().Readers[0].CanMove)
	require.Contains(t, s.expect(exitMistake, "readers", "drop", "--consumer", "stock").stderr, "no broker gets them all")

	stopReader = s.applyFrom(inbox.FromOutbox(s.pool, s.topic))
	s.awaitReader("it to be able to move", func(r admin.Reader) bool { return r.CanMove })
	source, err := kafka.NewSource(kafka.Config{Brokers: s.brokers}, kafka.SourceConfig{Topics: []string{s.topic}, Group: s.schema})
	require.NoError(t, err)
	s.applyFrom(source) // A rolling update runs both for a while.
	awaitMoreEffects()
	stopReader()
	awaitMoreEffects()
	s.expect(0, "readers", "drop", "--consumer", "stock")

	stopTraffic()
	testenv.Eventually(t, "every event to be applied", func() bool { return s.number(`SELECT count(DISTINCT n) FROM {schema}.effect`) == sent })
	require.Equal(t, sent, s.number(`SELECT count(*) FROM {schema}.effect`))
	require.Zero(t, s.number(`SELECT count(*) FROM (SELECT n < lag(n) OVER (PARTITION BY key ORDER BY seq) AS late FROM {schema}.effect) AS e WHERE late`))
	s.expect(0, "status", "--check")
}
