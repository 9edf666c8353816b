package relay_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/relay"
)

func TestRetentionSparesWhatIsNotPublished(t *testing.T) {
	t.Parallel()
	for _, archive := range []bool{false, true} {
		t.Run(fmt.Sprint("archive=", archive), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.out.failWith(rejecting("p1"))
			old := series("old", 3, 5000)
			r.commit("p1", "p2")
			r.commit(old...)
			open := r.begin()
			r.enqueue(open, "late1")
			r.commit("b1", "b2")
			brief := relay.Config{Retention: time.Second, Archive: archive}
			for range 3 {
				r.startWith(r.pool, r.out, brief)
			}
			r.awaitCount(4, "{s}.outbox")
			require.Equal(t, 4, r.count("{s}.outbox WHERE payload IN ('p1', 'p2', 'b1', 'b2')"))
			require.Equal(t, map[bool]int{true: len(old)}[archive], r.count("{s}.outbox_archive"))

			require.NoError(t, open.Commit(t.Context()))
			r.out.failWith(nil)
			r.exec(retryAll)
			r.await(append(old, "p1", "p2", "late1", "b1", "b2")...)
			r.awaitCount(0, "{s}.outbox WHERE concat(source, topic, type, key, biz_id, headers) <> '' OR payload <> ''")
			require.Equal(t, 1, r.count("{s}.outbox JOIN {s}.outbox_cursor ON position = mark AND id = mark_id"), "a relay of the first release needs this row")

			r.commit("b3")
			r.awaitCount(0, "{s}.outbox WHERE payload <> '' OR position < (SELECT max(position) FROM {s}.outbox)")
			require.Equal(t, map[bool]int{true: len(old) + 6}[archive], r.count("{s}.outbox_archive"), "each event once, and no blank row")
			require.Zero(t, r.count("{s}.outbox_published WHERE late"))
		})
	}
}

func TestRetentionKeepsRecentEvents(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	first := r.start()
	r.commit("a1", "retried1")
	r.awaitStored()
	r.commit("a2", "a3")
	r.awaitStored()
	first.stop()
	// An hour ahead, the later checkpoint is still within the retention when the test ends.
	r.exec("UPDATE {s}.outbox_published SET published_at = now() + interval '1 hour' WHERE position > 2")
	r.exec("INSERT INTO {s}.outbox_published (position, published_at, late) VALUES (2, now() + interval '1 hour', true)")
	r.startWith(r.pool, r.out, relay.Config{Retention: time.Second})
	r.awaitCount(0, "{s}.outbox WHERE payload = 'a1'")
	require.Equal(t, 3, r.count("{s}.outbox"))
}

func TestTheRecordOfADiscardExpiresOnlyOnRequestAndNeverBeforeItsEvent(t *testing.T) {
	t.Parallel()
	for retention, left := range map[time.Duration]int{0: 3, time.Hour: 2} {
		t.Run(retention.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			// The gap below it keeps the event from expiring.
			r.enqueue(r.begin(), "open1")
			r.commit("kept1")
			r.exec(`INSERT INTO {s}.outbox_discarded SELECT position, now() - interval '1 day', id, '', '', '', '', '' FROM {s}.outbox;
				INSERT INTO {s}.outbox_discarded VALUES (8, now() - interval '1 day', 'old', '', '', '', '', ''), (9, now(), 'new', '', '', '', '', '')`)
			r.startWith(r.pool, r.out, relay.Config{Retention: time.Second, DiscardRetention: retention})
			for range 2 { // The second cleanup shows that the first has ended.
				r.exec(`INSERT INTO {s}.message_history (what, consumer, biz_id, source, type, occurrence, message_id, topic, key)
					VALUES ('retried', '', '', '', '', '', '', '', '')`)
				r.awaitCount(0, "{s}.message_history")
			}
			require.Equal(t, left, r.count("{s}.outbox_discarded"))
		})
	}
}
