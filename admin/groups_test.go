package admin_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// threeCauses is a reason for message i: half have the first cause, a third the second, a sixth the third.
const threeCauses = `CASE WHEN i % 2 = 0 THEN 'order ' || gen_random_uuid() || ' is 100% sold'
	WHEN i % 3 > 0 THEN 'no price for "sku_' || i || '"' ELSE 'timeout after ' || i || 'ms' END`

// parkMany parks n messages, in an inbox or for "" in the outbox. Each
// has a key of its own, and number i was parked i seconds into the year 2020.
func (b *books) parkMany(consumer string, n int, reason string) {
	b.t.Helper()
	const numbers, parkedAt = ` FROM generate_series(1, $1::int) AS i`, `timestamptz '2020-01-01Z' + i * interval '1 second'`
	if consumer != "" {
		b.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, reason)
			SELECT $2, 'orders', i, 'shop', 'placed', i, '', i, `+parkedAt+`, `+reason+numbers, n, consumer)
		return
	}
	b.exec(`INSERT INTO {schema}.outbox (position, id, source, topic, type, key, biz_id, payload) SELECT i, i, 'shop', 'orders', 'placed', i, i, ''`+numbers, n)
	b.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key, parked_at, reason) SELECT i, 'orders', i, `+parkedAt+`, `+reason+numbers, n)
	b.publishAll()
}

func (b *books) groups(sel admin.Selector, g admin.ParkedGroupOptions) (groups []admin.ParkedGroup, summaries []string) {
	b.t.Helper()
	groups, err := b.ParkedGroups(b.t.Context(), sel, g)
	require.NoError(b.t, err)
	for _, g := range groups {
		summaries = append(summaries, fmt.Sprintf("%d+%d %s", g.Count, g.Retrying, g.Error))
	}
	return groups, summaries
}

// everyPage returns the biz IDs of a whole list.
func everyPage(t *testing.T, read func(after string) ([]admin.Message, string, error)) (bizIDs []string) {
	t.Helper()
	for after := ""; ; {
		messages, next, err := read(after)
		require.NoError(t, err)
		require.NotEmpty(t, messages)
		for _, m := range messages {
			bizIDs = append(bizIDs, m.BizID)
		}
		if after = next; after == "" {
			return bizIDs
		}
	}
}

func TestFailuresAreCountedAndChosenByCause(t *testing.T) {
	t.Parallel()
	for _, consumer := range []string{"", "stock"} {
		b := newBooks(t)
		b.parkMany(consumer, 2400, threeCauses)
		groups, summaries := b.groups(admin.Selector{}, admin.ParkedGroupOptions{Everywhere: true})
		require.Equal(t, []string{"1200+0 order <*> is <*> sold", "800+0 no price for <*>", "400+0 timeout after <*>"}, summaries)
		start := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
		require.Equal(t, []any{consumer, start.Add(2 * time.Second), start.Add(2400 * time.Second)}, []any{groups[0].Consumer, groups[0].First, groups[0].Last})

		for want, sel := range map[int]admin.Selector{
			1200: {Error: "%"}, 800: {Error: "_"}, 400: {Group: groups[2].ID},
			10: {Since: start.Add(10 * time.Second), Until: start.Add(20 * time.Second)}, 1: {Group: groups[2].ID, Error: "after 3ms"},
		} {
			sel.Consumer = consumer
			require.Len(t, everyPage(t, func(after string) ([]admin.Message, string, error) { return b.ParkedPage(t.Context(), sel, after, 400) }), want)
		}
		sold := admin.Selector{Consumer: consumer, Group: groups[0].ID}
		shown, _, err := b.Show(t.Context(), sold)
		require.NoError(t, err)
		require.Equal(t, sold.Group, shown.Group)

		changes(t, 1200)(b.Retry(t.Context(), sold, admin.RetryOptions{}))
		changes(t, 0)(b.Discard(t.Context(), sold, givenUp))
		changes(t, 0)(b.Discard(t.Context(), admin.Selector{Consumer: consumer, Error: "no_price"}, givenUp))
		changes(t, 800)(b.Discard(t.Context(), admin.Selector{Consumer: consumer, Error: "no price"}, givenUp))
		_, summaries = b.groups(admin.Selector{Consumer: consumer}, admin.ParkedGroupOptions{})
		require.Equal(t, []string{"400+0 timeout after <*>", "0+1200 order <*> is <*> sold"}, summaries)

		groups, summaries = b.groups(admin.Selector{Consumer: consumer}, admin.ParkedGroupOptions{MaxMessages: 400})
		require.Equal(t, "0+400 order <*> is <*> sold", summaries[1])
		require.True(t, groups[1].More)

		_, err = b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{Error: "sold"}})
		require.ErrorIs(t, err, admin.ErrInvalid, "it would replay everything")
	}
}

func TestErrorsThatAllDifferMakeABoundedNumberOfGroups(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.parkMany("stock", 1500, `translate(i::text, '0123456789', 'ghijklmnop')`)
	groups, _ := b.groups(admin.Selector{Consumer: "stock"}, admin.ParkedGroupOptions{})
	require.Len(t, groups, 1001)
	require.Equal(t, []any{"", int64(500)}, []any{groups[0].ID, groups[0].Count})
}

func TestADiscardLeavesAMessageThatHasLeftItsGroupMeanwhile(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.parkMany("stock", 2, `'no price'`)
	groups, _ := b.groups(admin.Selector{Consumer: "stock"}, admin.ParkedGroupOptions{})
	failing, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer failing.Rollback(context.Background())
	_, err = failing.Exec(t.Context(), b.sql(`UPDATE {schema}.inbox_aside SET reason = 'timeout' WHERE biz_id = '1'`))
	require.NoError(t, err)

	var discarding errgroup.Group
	discarding.Go(func() error {
		_, err := b.Discard(t.Context(), admin.Selector{Consumer: "stock", Group: groups[0].ID}, givenUp)
		return err
	})
	testenv.Eventually(t, "Discard to wait for the row", func() bool {
		return len(b.texts(fmt.Sprintf(`SELECT '' FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, failing.Conn().PgConn().PID()))) > 0
	})
	require.NoError(t, failing.Commit(t.Context()))
	require.NoError(t, discarding.Wait())
	require.Equal(t, []string{"parked 1"}, b.listed(admin.Selector{Consumer: "stock"}))
}

func TestADiscardInBatchesFreesAKeyOnlyWithItsLastBatch(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id)
		SELECT 'stock', 'orders', 'k', 'shop', 'placed', i, '', i FROM generate_series(1, 2500) AS i`)
	changes(t, 2500)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", Key: "k"}, admin.DiscardOptions{By: "test", Reason: "test", Waiting: true}))
	require.Equal(t, []string{"1", "501", "1501"},
		b.texts(`SELECT min(seq)::text FROM {schema}.inbox_discarded GROUP BY xmin::text ORDER BY max(discarded_at) DESC`))
}

func TestAListPagesThroughEveryStateAndSaysWhatHoldsAMessage(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a1", "a2", "a3", "b1", "c1")
	for _, bizID := range []string{"a1", "a2", "a3", "b1", "c1"} {
		b.setAside(bizID, bizID == "a1" || bizID == "c1")
		b.setAsideInInbox(bizID, bizID == "a1" || bizID == "c1", false)
	}
	for _, bizID := range []string{"x", "y", "z"} {
		changes(t, 1)(b.Park(t.Context(), admin.Selector{Consumer: "stock", Source: "shop", Type: "placed", BizID: bizID}, ""))
	}
	for consumer, want := range map[string]string{"": "[a1 c1 a2 a3 b1]", "stock": "[a1 c1 a2 a3 b1 x y z]"} {
		for limit := 1; limit < 10; limit++ {
			require.Equal(t, want, fmt.Sprint(everyPage(t, func(after string) ([]admin.Message, string, error) {
				return b.ParkedPage(t.Context(), admin.Selector{Consumer: consumer}, after, limit)
			})))
		}
		for bizID, holder := range map[string]string{"a1": "", "a3": "a1", "b1": ""} {
			m, _, err := b.Show(t.Context(), admin.Selector{Consumer: consumer, BizID: bizID})
			require.NoError(t, err)
			require.Equal(t, holder, m.HeldByBizID)
		}
	}
}

func TestOnlyARetryThatMeansThemTakesInterceptedMessages(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.setAsideInInbox("crashed-on-a-retry", false, false)
	b.setAsideInInbox("looks-wrong", false, false)
	for _, bizID := range []string{"crashed-on-a-retry", "on-its-way", "named"} {
		changes(t, 1)(b.Park(t.Context(), admin.Selector{Consumer: "stock", Source: "shop", Type: "placed", BizID: bizID}, ""))
	}
	changes(t, 1)(b.Park(t.Context(), admin.Selector{Consumer: "stock", Key: "l"}, ""))

	changes(t, 1)(b.Retry(t.Context(), admin.Selector{Consumer: "stock", Type: "placed"}, admin.RetryOptions{Force: true}))
	changes(t, 1)(b.Retry(t.Context(), admin.Selector{Consumer: "stock", BizID: "named"}, admin.RetryOptions{}))
	intercepted := admin.Selector{Consumer: "stock", Intercepted: true}
	require.Equal(t, []string{"parked crashed-on-a-retry", "intercepted on-its-way"}, b.listed(intercepted))
	changes(t, 2)(b.Retry(t.Context(), intercepted, admin.RetryOptions{}))
	require.Empty(t, b.listed(intercepted))
}

func TestContainedAHealthyConsumerCanBeOperatedWhileTheOutboxsDatabaseIsAway(t *testing.T) {
	t.Parallel()
	for name, addr := range map[string]string{"down": stack.FreeAddr(), "silent": silent(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			b.parkMany("stock", 2, `'no price'`)
			a := b.admin(testenv.Connect(t, "postgres://"+addr+"/shop"), admin.Config{Consumers: []admin.Database{{Pool: b.pool}}})

			s, err := a.Status(t.Context())
			require.ErrorContains(t, err, "database shop")
			require.NotErrorIs(t, err, admin.ErrPartial, "the outbox's zeros mean nothing")
			require.Equal(t, []string{"database", "parked"}, kindsOf(s))
			groups, err := a.ParkedGroups(t.Context(), admin.Selector{}, admin.ParkedGroupOptions{Everywhere: true})
			require.ErrorIs(t, err, admin.ErrPartial)
			changes(t, 2)(a.Retry(t.Context(), admin.Selector{Consumer: "stock", Group: groups[0].ID}, admin.RetryOptions{}))
		})
	}
}

func kindsOf(s admin.Status) (kinds []string) {
	for _, p := range s.Verdict.Problems {
		kinds = append(kinds, p.Kind)
	}
	return kinds
}

func TestScheduledEventsAreListedToTheEndAndCancelled(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	// Many share a due time, so a page can end in the midst of them.
	b.exec(`SELECT {schema}.enqueue('shop', 'orders', 'remind', '', (i % 2)::text, i::text, deliver_at => timestamptz '2999-01-01Z' + i / 1000 * interval '1 day')
		FROM generate_series(1, 2500) AS i`)
	list := func(sel admin.Selector) []string {
		return everyPage(t, func(after string) ([]admin.Message, string, error) { return b.Scheduled(t.Context(), sel, after, 300) })
	}
	require.Equal(t, b.texts(`SELECT i::text FROM generate_series(1, 2500) AS i`), list(admin.Selector{}))
	day := time.Date(2999, 1, 2, 0, 0, 0, 0, time.UTC)
	require.Len(t, list(admin.Selector{Since: day, Until: day.AddDate(0, 0, 1)}), 1000)

	for _, sel := range []admin.Selector{{}, {Consumer: "stock", All: true}, {Error: "x"}} {
		_, err := b.CancelScheduled(t.Context(), sel)
		require.ErrorIs(t, err, admin.ErrInvalid)
	}
	changes(t, 1250)(b.CancelScheduled(t.Context(), admin.Selector{Key: "0"}))
	changes(t, 750)(b.CancelScheduled(t.Context(), admin.Selector{Since: day}))
	changes(t, 0)(b.CancelScheduled(t.Context(), admin.Selector{BizID: "2"}))
	require.Len(t, list(admin.Selector{Key: "1"}), 500)
}
