package admin_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func (b *books) listed(sel admin.Selector) (states []string) {
	b.t.Helper()
	messages, err := b.Parked(b.t.Context(), sel, 100)
	require.NoError(b.t, err)
	for _, m := range messages {
		states = append(states, m.State+" "+m.BizID)
	}
	return states
}

// changes returns a check of an operation's results.
func changes(t *testing.T, want int64) func(int64, error) {
	return func(n int64, err error) {
		t.Helper()
		require.NoError(t, err)
		require.Equal(t, want, n)
	}
}

func TestAnUnprovableMessageIsRetriedOnlyByForce(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.setAsideInInbox("ancient", true, true)
	b.setAsideInInbox("recent", true, false)
	all := admin.Selector{Consumer: "stock", All: true}

	changes(t, 1)(b.Retry(t.Context(), all, admin.RetryOptions{}))
	require.Equal(t, []string{"parked ancient", "retrying recent"}, b.listed(all))
	changes(t, 2)(b.Retry(t.Context(), all, admin.RetryOptions{Force: true}))
	require.Equal(t, []string{"retrying ancient", "retrying recent"}, b.listed(all))
}

func TestADiscardTakesAHeldMessageOnlyByItsIDOrOnRequest(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	for i, bizID := range []string{"a1", "a2", "a3", "a4"} {
		b.setAsideInInbox(bizID, i == 0, false)
	}
	b.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at)
		SELECT 'billing', topic, key, source, type, biz_id, occurrence, message_id, now() FROM {schema}.inbox_aside`)
	key, decision := admin.Selector{Consumer: "stock", Key: "a"}, admin.DiscardOptions{By: "on-call", Reason: "bad\x00data"}

	_, err := b.Discard(t.Context(), key, admin.DiscardOptions{By: "on-call", Reason: " "})
	require.ErrorIs(t, err, admin.ErrInvalid)
	changes(t, 1)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", ID: "id-a3"}, decision))
	changes(t, 1)(b.Discard(t.Context(), key, decision))
	require.Equal(t, []string{"retrying a2", "held a4"}, b.listed(key))
	changes(t, 1)(b.Park(t.Context(), key, ""))
	require.Equal(t, []string{"parked a2", "held a4"}, b.listed(key))
	decision.Waiting = true
	changes(t, 2)(b.Discard(t.Context(), key, decision))

	require.Len(t, b.texts(`SELECT biz_id FROM {schema}.inbox_discarded WHERE discarded_by = 'on-call' AND reason = 'bad\x00data'`), 4)
	require.Len(t, b.texts(`SELECT biz_id FROM {schema}.inbox_aside WHERE consumer = 'billing'`), 4)
}

func TestParkingNeverPutsAnEventAheadOfAnEarlierOneInAGap(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a1", "published")
	b.publishAll()
	b.exec(`INSERT INTO {schema}.outbox_gap (first, last) VALUES (1, 1)`)
	b.enqueue("a2", "b1")

	changes(t, 0)(b.Park(t.Context(), admin.Selector{BizID: "a2"}, ""))
	changes(t, 1)(b.Park(t.Context(), admin.Selector{Key: "a"}, ""))
	require.Equal(t, []string{"parked a1"}, b.listed(admin.Selector{}))

	b.exec(`UPDATE {schema}.outbox_cursor SET lease_until = now() + interval '5 minutes'`)
	changes(t, 0)(b.Park(t.Context(), admin.Selector{Key: "b"}, ""))
}

func TestAConsumerInTwoDatabasesIsNotGuessedAt(t *testing.T) {
	t.Parallel()
	b, other := newBooks(t), newBooks(t)
	a := b.admin(b.pool, admin.Config{Consumers: []admin.Database{{Pool: testenv.Pool(t), Schema: other.schema}}})
	_, err := a.Retry(t.Context(), admin.Selector{Consumer: "stock", All: true}, admin.RetryOptions{})
	require.ErrorIs(t, err, admin.ErrInvalid)
	require.ErrorContains(t, err, other.schema)
}

func TestEachDiscardedCopyOfAnEventKeepsItsRecord(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.publishAll()
	chosen := admin.Selector{BizID: "a"}
	for reason, copies := range map[string]int64{"one": 1, "two": 2} {
		for range copies {
			changes(t, 1)(b.Replay(t.Context(), admin.ReplayOptions{Selector: chosen}))
		}
		b.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key)
			SELECT position, topic, key FROM {schema}.outbox WHERE position > (SELECT mark FROM {schema}.outbox_cursor)`)
		b.publishAll()
		changes(t, copies)(b.Discard(t.Context(), chosen, admin.DiscardOptions{By: "test", Reason: reason, Waiting: true}))
	}
	require.ElementsMatch(t, []string{"enqueued", "published", "not applied", "discarded by test: one", "discarded by test: two", "discarded by test: two"}, b.story("a"))
}

func TestAnEventThatAStoppingRelayHasPublishedIsNotParked(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.exec(`UPDATE {schema}.outbox_cursor SET lease_until = now() + interval '5 minutes'`)
	stopping, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer stopping.Rollback(context.Background())
	_, err = stopping.Exec(t.Context(), b.sql(`UPDATE {schema}.outbox_cursor SET mark = 1, lease_until = 'epoch'`))
	require.NoError(t, err)

	var parking errgroup.Group
	parking.Go(func() error {
		_, err := b.Park(t.Context(), admin.Selector{BizID: "a"}, "")
		return err
	})
	testenv.Eventually(t, "Park to wait for the relay", func() bool {
		return len(b.texts(fmt.Sprintf(`SELECT '' FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, stopping.Conn().PgConn().PID()))) > 0
	})
	require.NoError(t, stopping.Commit(t.Context()))
	require.NoError(t, parking.Wait())
	require.Empty(t, b.listed(admin.Selector{}))
}
