package admin_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func (b *books) reconcile(r admin.ReconcileOptions) (report admin.ReconcileReport, missing []string) {
	b.t.Helper()
	r.Consumer = "stock"
	r.OnMissing = func(_ context.Context, m admin.Message) error {
		missing = append(missing, m.BizID)
		return nil
	}
	report, err := b.Reconcile(b.t.Context(), r)
	require.NoError(b.t, err)
	return report, missing
}

func TestReconcileAccountsForEveryEventThatTheConsumerTakes(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("applied", "#sha256:looks-like-a-digest", "parked", "discarded", "expired", "lost", "just-sent", "unhandled", "other-occurrence",
		"ignored", "other-topic", "in-a-gap", "outbox-parked", "outbox-discarded")
	b.publishAll()
	b.claim(`biz_id IN ('applied', '#sha256:looks-like-a-digest', 'parked', 'discarded', 'other-occurrence')`)
	b.setAsideInInbox("parked", true, false)
	b.setAsideInInbox("discarded", true, false)
	b.setAside("outbox-parked", true)
	b.setAside("outbox-discarded", true)
	decision := admin.DiscardOptions{By: "test", Reason: "test"}
	changes(t, 1)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", BizID: "discarded"}, decision))
	changes(t, 1)(b.Discard(t.Context(), admin.Selector{BizID: "outbox-discarded"}, decision))
	b.enqueue("unread")
	b.exec(`
		UPDATE {schema}.inbox_consumer SET horizon = now() - interval '1 day', ignored = '{ignored}';
		UPDATE {schema}.outbox SET created_at = now() - interval '2 days' WHERE biz_id = 'expired';
		UPDATE {schema}.outbox SET type = biz_id WHERE biz_id IN ('unhandled', 'ignored');
		UPDATE {schema}.outbox SET occurrence = 'after:60s' WHERE biz_id = 'other-occurrence';
		UPDATE {schema}.outbox SET topic = 'payments' WHERE biz_id = 'other-topic';
		INSERT INTO {schema}.outbox_gap (first, last) SELECT position, position FROM {schema}.outbox WHERE biz_id = 'in-a-gap';
		INSERT INTO {schema}.outbox_published (position, late) SELECT position, true FROM {schema}.outbox WHERE biz_id = 'just-sent';
		SELECT {schema}.claim('billing', 'shop', 'placed', 'lost')`)

	report, missing := b.reconcile(admin.ReconcileOptions{Grace: 30 * time.Minute})
	require.Equal(t, admin.ReconcileReport{Checked: 9, Applied: 2, Aside: 1, Discarded: 1, InFlight: 1, Expired: 1, Missing: 3}, report)
	require.Equal(t, []string{"lost", "unhandled", "other-occurrence"}, missing)

	b.exec(`UPDATE {schema}.inbox_consumer SET ignored = '{*}'`)
	_, missing = b.reconcile(admin.ReconcileOptions{Grace: -1})
	require.Equal(t, []string{"lost", "just-sent", "other-occurrence"}, missing)
}

func TestARepairedEventIsInFlightUntilItIsLostAgain(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.fill(25_000, `'order-' || i`)
	b.publishAll()
	b.claim(`position NOT IN (1, 10000, 10001, 25000)`)

	var progress []float64
	report, missing := b.reconcile(admin.ReconcileOptions{Repair: true, Progress: func(done float64) { progress = append(progress, done) }})
	require.Equal(t, admin.ReconcileReport{Checked: 25_000, Applied: 24_996, Missing: 4, Repaired: 4}, report)
	require.Equal(t, []string{"order-1", "order-10000", "order-10001", "order-25000"}, missing)
	require.Equal(t, []float64{0.4, 0.8, 1}, progress)

	report, _ = b.reconcile(admin.ReconcileOptions{Repair: true})
	require.Equal(t, admin.ReconcileReport{Checked: 25_000, Applied: 24_996, InFlight: 4}, report)
	b.publishAll()
	_, again := b.reconcile(admin.ReconcileOptions{})
	require.Equal(t, missing, again)
	_, recent := b.reconcile(admin.ReconcileOptions{Since: time.Now().Add(-20 * time.Hour), Until: time.Now().Add(-4 * time.Hour)})
	require.Equal(t, []string{"order-10000", "order-10001"}, recent)
}

func TestAGroupWithoutOffsetsExcusesNoLoss(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	topic := testenv.Topic(t, 1)
	b.enqueue("lost")
	b.publishAll()
	b.exec(`UPDATE {schema}.outbox SET topic = $1`, topic)
	b.exec(`UPDATE {schema}.inbox_consumer SET topics = ARRAY[$1]`, topic)
	b.Admin = b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: testenv.Brokers(t)}, Groups: map[string]string{"stock": testenv.Name()}})

	_, missing := b.reconcile(admin.ReconcileOptions{})
	require.Equal(t, []string{"lost"}, missing)
	_, missing = b.reconcile(admin.ReconcileOptions{Grace: 2 * time.Hour})
	require.Empty(t, missing, "nor does its empty lag prove one")
}

func TestAScheduledReconcileOutlivesAFailingCallback(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("too-old")
	b.exec(`UPDATE {schema}.outbox SET created_at = now() - interval '2 days';
		SELECT {schema}.enqueue('shop', 'orders', 'placed', 'body', biz_id => 'lost', headers => '{"content-type": "text/plain", "a": "b"}')`)
	b.publishAll()
	logger, logs := testenv.Logger(t)
	ctx, stop := context.WithTimeout(t.Context(), testenv.Patience)
	defer stop()

	var told []admin.Message
	require.NoError(t, b.admin(b.pool, admin.Config{Logger: logger}).ReconcileEvery(ctx, time.Millisecond, 24*time.Hour, admin.ReconcileOptions{
		Consumer: "stock", Payloads: true,
		OnMissing: func(_ context.Context, m admin.Message) error {
			if told = append(told, m); len(told) == 1 {
				return errors.New("the refund service is down")
			}
			stop()
			return nil
		},
	}))
	require.Len(t, told, 2)
	require.Equal(t, told[0], told[1])
	require.Equal(t, []any{"lost", "body", map[string]string{"content-type": "text/plain", "a": "b"}}, []any{told[0].BizID, string(told[0].Payload), told[0].Headers})
	require.Contains(t, logs.String(), "the refund service is down")
}

func TestOnlyItsFirstRunEndsAScheduledReconcileForARefusedPassword(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("lost")
	b.publishAll()
	var refusals atomic.Int32 // How many more connections are refused, as during a rotation.
	cfg := b.pool.Config()
	cfg.BeforeConnect = func(context.Context, *pgx.ConnConfig) error {
		if refusals.Add(-1) >= 0 {
			return &pgconn.PgError{Code: pgerrcode.InvalidPassword, Message: "password authentication failed"}
		}
		return nil
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	require.NoError(t, err)
	defer pool.Close()
	logger, logs := testenv.Logger(t)
	a := b.admin(pool, admin.Config{Logger: logger})
	ctx, stop := context.WithTimeout(t.Context(), testenv.Patience)
	defer stop()
	runs := 0
	r := admin.ReconcileOptions{Consumer: "stock", OnMissing: func(context.Context, admin.Message) error {
		if runs++; runs == 1 {
			refusals.Store(2)
			pool.Reset()
		} else {
			stop()
		}
		return nil
	}}

	refusals.Store(1)
	require.ErrorContains(t, a.ReconcileEvery(ctx, time.Millisecond, 24*time.Hour, r), "password authentication failed")
	require.Zero(t, runs)

	require.NoError(t, a.ReconcileEvery(ctx, time.Millisecond, 24*time.Hour, r))
	require.Equal(t, 2, runs)
	require.Contains(t, logs.String(), "password authentication failed")
}

func TestAScheduleThatCouldNeverReportALossIsRefused(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	ended, stop := context.WithCancel(t.Context())
	stop()
	r := admin.ReconcileOptions{Consumer: "stock"}
	require.ErrorContains(t, b.ReconcileEvery(ended, time.Second, time.Minute, r), "the interval plus Grace")
	require.NoError(t, b.ReconcileEvery(ended, time.Second, time.Hour, r))
	r.Until = time.Now()
	require.ErrorIs(t, b.ReconcileEvery(ended, time.Second, time.Hour, r), admin.ErrInvalid)
}

func TestLoudAnOffsetPastATruncatedLogExcusesNoLoss(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	topic, group := testenv.Topic(t, 1), testenv.Name()
	b.enqueue("kept", "lost")
	b.publishAll()
	b.claim(`biz_id = 'kept'`)
	b.exec(`UPDATE {schema}.outbox SET topic = $1`, topic)
	b.exec(`UPDATE {schema}.inbox_consumer SET topics = ARRAY[$1]`, topic)
	b.Admin = b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: testenv.Brokers(t)}, Groups: map[string]string{"stock": group}})

	client, err := kgo.NewClient(kgo.SeedBrokers(testenv.Brokers(t)...), kgo.MaxVersions(kversion.V3_0_0()))
	require.NoError(t, err)
	defer client.Close()
	require.NoError(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Timestamp: time.Now().Add(-2 * time.Hour)}).FirstErr())
	reconciledAt := func(offset int64) (report admin.ReconcileReport) {
		commit := kmsg.NewPtrOffsetCommitRequest()
		commit.Group = group
		commit.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: topic, Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Offset: offset, LeaderEpoch: -1}}}}
		testenv.Eventually(t, "the offset to be committed, and Kafka to tell the lag", func() bool {
			response, err := commit.RequestWith(t.Context(), client)
			if err != nil || response.Topics[0].Partitions[0].ErrorCode != 0 {
				return false
			}
			report, err = b.Reconcile(t.Context(), admin.ReconcileOptions{Consumer: "stock", Repair: true})
			return err == nil
		})
		return report
	}
	require.Equal(t, admin.ReconcileReport{Checked: 2, Applied: 1, InFlight: 1}, reconciledAt(0))
	require.Equal(t, admin.ReconcileReport{Checked: 2, Applied: 1, Missing: 1, Repaired: 1}, reconciledAt(5))
}

func TestATombstoneIsRepairedAsOneAndABlankedRowNotAtAll(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("tombstone", "empty", "blanked")
	b.exec(`
		UPDATE {schema}.outbox SET payload = '';
		UPDATE {schema}.outbox SET headers = '{"pgonce_tombstone": "true", "a": "b"}' WHERE biz_id = 'tombstone';
		UPDATE {schema}.outbox SET topic = '' WHERE biz_id = 'blanked'`)
	b.publishAll()
	require.Empty(t, b.story("blanked"))
	require.Contains(t, b.story("tombstone"), "enqueued a tombstone")
	changes(t, 0)(b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{BizID: "blanked"}}))

	var missing []admin.Message
	report, err := b.Reconcile(t.Context(), admin.ReconcileOptions{
		Consumer: "stock", Repair: true, Payloads: true,
		OnMissing: func(_ context.Context, m admin.Message) error { missing = append(missing, m); return nil },
	})
	require.NoError(t, err)
	require.Equal(t, admin.ReconcileReport{Checked: 2, Missing: 2, Repaired: 2}, report)
	require.Len(t, b.texts(`SELECT id FROM {schema}.outbox WHERE headers ? 'pgonce_tombstone'`), 2)
	b.setAside("tombstone", true)
	shown, _, err := b.Show(t.Context(), admin.Selector{})
	require.NoError(t, err)
	for _, m := range []admin.Message{missing[0], shown} {
		require.Equal(t, []any{true, []byte(nil), map[string]string{"a": "b"}}, []any{m.Tombstone, m.Payload, m.Headers})
	}
	require.Equal(t, []any{false, []byte{}}, []any{missing[1].Tombstone, missing[1].Payload})

	b.publishAll()
	b.exec(`UPDATE {schema}.outbox SET topic = '' WHERE position = 2`)
	require.ElementsMatch(t, []string{"enqueued", "published", "not applied"}, b.story("empty"), "the copy stands in for its blanked original")
}
