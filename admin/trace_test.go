package admin_test

import (
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

func TestTraceShowsWhereEachEventOfAnOperationStands(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`SELECT {schema}.enqueue('shop', 'orders', type, '', 'k', 'order-1') FROM unnest('{placed, paid, shipped}'::text[]) AS type`)
	b.publishAll()
	b.claim(`type = 'placed'`)
	b.exec(`
		UPDATE {schema}.outbox_published SET published_at = clock_timestamp(); -- recorded only after the consumer was done
		INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at) VALUES (2, 'orders', 'k', 'too large', now()), (3, 'orders', 'k', '', NULL)`)
	b.exec(`SELECT {schema}.enqueue('shop', 'orders', 'timeout', '', 'k', 'order-1', deliver_at => '2999-01-01Z'),
		{schema}.enqueue('shop', 'orders', 'rated', '', 'other', 'order-1'), {schema}.enqueue('shop', 'orders', 'placed', '', 'k', 'order-2')`)

	steps, err := b.Trace(t.Context(), "order-1")
	require.NoError(t, err)
	stories := map[string]string{}
	for _, s := range steps {
		stories[s.Type] += "/" + s.What + ":" + s.Consumer + s.Detail
	}
	require.Equal(t, map[string]string{
		"placed":  "/enqueued:/published:/applied:stock",
		"paid":    "/enqueued:/parked:too large",
		"shipped": "/enqueued:/held:",
		"timeout": "/scheduled:due 2999-01-01T00:00:00Z",
		"rated":   "/enqueued:/pending:",
	}, stories)

	steps, err = b.Trace(t.Context(), "\x00\xff'")
	require.NoError(t, err)
	require.Empty(t, steps)
}

func (b *books) story(bizID string) (story []string) {
	b.t.Helper()
	steps, err := b.Trace(b.t.Context(), bizID)
	require.NoError(b.t, err)
	for _, s := range steps {
		story = append(story, strings.TrimSpace(s.What+" "+s.Detail))
	}
	return story
}

func TestTraceShowsADiscardedMessageThatWasReprocessed(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.claim(`true`)
	b.setAsideInInbox("a", true, false)
	changes(t, 1)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", BizID: "a"}, admin.DiscardOptions{By: "test", Reason: "a slip"}))
	require.NotContains(t, b.story("a"), "applied")

	b.exec(`DELETE FROM {schema}.inbox`)
	b.claim(`true`)
	require.Equal(t, []string{"enqueued", "parked", "discarded by test: a slip", "applied", "pending"}, b.story("a"))
}

func TestTraceFindsAKeyAnIDInLowerCaseAndOnRequestTheArchives(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a1", "a2", "b", "b1", "old")
	unnamed := b.texts(`SELECT {schema}.enqueue('shop', 'orders', 'placed', '')`)[0]
	b.claim(`true`)
	b.exec(`WITH gone AS (DELETE FROM {schema}.outbox WHERE biz_id = 'old' RETURNING *) INSERT INTO {schema}.outbox_archive SELECT * FROM gone;
		WITH gone AS (DELETE FROM {schema}.inbox WHERE biz_id = 'old' RETURNING *) INSERT INTO {schema}.inbox_archive SELECT * FROM gone;
		INSERT INTO {schema}.inbox (biz_id, consumer, source, type, message_id) VALUES ('foreign', 'stock', 's', 't', 'its-id')`)
	applied := func(name string, o admin.TraceOptions) (bizIDs []string) {
		steps, err := b.TraceWith(t.Context(), name, o)
		require.NoError(t, err)
		for _, s := range steps {
			if s.What == "applied" {
				bizIDs = append(bizIDs, s.BizID)
			}
		}
		return bizIDs
	}
	id := b.texts(`SELECT id FROM {schema}.outbox WHERE biz_id = 'a2'`)[0]
	for name, want := range map[string][]string{
		"a": {"a1", "a2"}, "b": {"b", "b1"}, id: {"a2"}, strings.ToLower(id): {"a2"}, strings.ToLower(unnamed): {unnamed}, "its-id": {"foreign"}, "old": nil,
	} {
		require.ElementsMatch(t, want, applied(name, admin.TraceOptions{}), name)
	}
	require.Equal(t, []string{"old"}, applied("old", admin.TraceOptions{Archives: true}))
	require.Equal(t, []string{"old"}, applied("o", admin.TraceOptions{Archives: true}))
}

func TestTraceSaysThatItShowsOnlyTheNewestOperationsOfAKey(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.fill(210, `'order-' || i`)
	b.exec(`UPDATE {schema}.outbox SET key = 'hot'`)
	steps, err := b.Trace(t.Context(), "hot")
	require.NoError(t, err)
	require.Equal(t, "omitted", steps[0].What)
	require.Equal(t, "order-11", steps[1].BizID)
}

func TestTraceRemembersParkingAndWhoRetriedOnceTheMessageIsApplied(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.publishAll()
	b.claim(`true`)
	b.setAside("a", true)
	changes(t, 1)(b.Retry(t.Context(), admin.Selector{BizID: "a"}, admin.RetryOptions{By: "bob"}))
	b.setAsideInInbox("a", true, false)
	b.exec(`UPDATE {schema}.inbox_aside SET attempts = 5, reason = 'no stock'`)
	retry := func() {
		changes(t, 1)(b.Retry(t.Context(), admin.Selector{Consumer: "stock", BizID: "a"}, admin.RetryOptions{By: "ann"}))
	}
	retry()
	require.Subset(t, b.story("a"), []string{"parked", "retried by bob", "parked attempt 5: no stock", "retried by ann"})

	for range 25 {
		retry()
	}
	b.exec(`UPDATE {schema}.inbox_aside SET attempts = 2, reason = 'slow'; DELETE FROM {schema}.inbox_aside`)
	require.Subset(t, b.story("a"), []string{"failed attempt 2: slow", "applied"})
	require.Len(t, b.texts(`SELECT '' FROM {schema}.message_history WHERE consumer = 'stock' AND what = 'retried'`), 20)
}

func TestLoudUpdatesThatShareABizIDAreMismatchesThoughTheConsumerNotedNone(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`SELECT {schema}.enqueue('shop', 'orders', 'placed', payload, 'k', 'order-1') FROM unnest('{v1, v2, v3, v1}'::bytea[]) AS payload`)
	b.publishAll()
	b.claim(`position = 1`)
	b.exec(`UPDATE {schema}.inbox SET payload_hash = $1`, int64(xxhash.Sum64String("v1")))

	report, _ := b.reconcile(admin.ReconcileOptions{Repair: true})
	require.Equal(t, admin.ReconcileReport{Checked: 4, Applied: 2, Mismatched: 2}, report)
	require.Equal(t, 2, strings.Count(strings.Join(b.story("order-1"), "/"), "/mismatch "))

	// One that was parked, and then applied by force, is applied.
	b.exec(`INSERT INTO {schema}.inbox_mismatch SELECT now(), $1, true, biz_id, 'stock', source, type, '', id, topic, key, '' FROM {schema}.outbox WHERE position = 2`,
		int64(xxhash.Sum64String("v2")))
	report, _ = b.reconcile(admin.ReconcileOptions{})
	require.Equal(t, admin.ReconcileReport{Checked: 4, Applied: 3, Mismatched: 1}, report)
	require.Equal(t, 2, strings.Count(strings.Join(b.story("order-1"), "/"), "/mismatch "))
}
