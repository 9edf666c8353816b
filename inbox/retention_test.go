package inbox_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	day     = 24 * time.Hour
	archive = "{schema}.inbox_archive"
)

func aged(r inbox.Record, days int) inbox.Record {
	return with(r, wire.Time, time.Now().Add(-time.Duration(days)*day).Format(time.RFC3339Nano))
}

// backdate makes it look as if each message had come at its event's time.
func (w *world) backdate() { w.exec(`UPDATE {schema}.inbox SET applied_at = least(event_time, now())`) }

func (w *world) claimed() []string {
	return column[string](w, `SELECT biz_id FROM {schema}.inbox ORDER BY biz_id`)
}

func (w *world) cleanUp(cfg inbox.Config) int {
	w.t.Helper()
	removed, err := w.build(cfg).CleanUp(w.t.Context())
	require.NoError(w.t, err)
	return int(removed)
}

func TestOnceWhenAMessageReturnsAfterItsClaimWasCleanedUp(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		expired, kept := aged(record("expired", 0), 91), aged(record("kept", 0), 89)
		c := w.start(inbox.Config{}, nil)
		c.send(expired, kept).await()
		require.NoError(t, c.stop())
		w.backdate()

		c = w.start(inbox.Config{}, nil)
		w.awaitCount(claims, 1)
		require.Zero(t, w.count(archive))
		c.send(expired, kept).await()
		require.Equal(t, 2, w.count(effects))
		require.Equal(t, []string{"expired-0"}, column[string](w, "SELECT biz_id FROM "+parkedRows+" AND unprovable"))
	}, single, batch)
}

func TestCleanupKeepsWhatIsAsideRecentOrAnothers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.start(inbox.Config{Retention: -1}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
		return map[string]error{"parked-0": inbox.Permanent(errBroken), "retrying-0": inbox.RetryAfter(time.Hour, nil)}[m.BizID]
	})
	c.send(aged(record("parked", 0), 50), aged(record("parked", 1), 50), aged(record("retrying", 0), 50),
		aged(record("expired", 0), 40), aged(record("future", 0), -1)).await()
	other := w.start(inbox.Config{Consumer: "other"}, nil)
	other.send(aged(record("others", 0), 50)).await()
	w.backdate()
	w.exec(`UPDATE {schema}.inbox SET applied_at = '2020-01-01Z' WHERE biz_id = 'future-0'`)
	c.send(aged(record("late", 0), 50)).await()
	require.Equal(t, 2, w.count(`{schema}.inbox_consumer WHERE (consumer, retention) = ('other', '90 days') OR consumer = 'stock' AND retention IS NULL`))

	require.Zero(t, w.cleanUp(inbox.Config{Retention: -1}))
	require.Zero(t, w.cleanUp(inbox.Config{Retention: 45 * day}))
	require.Zero(t, w.count(`{schema}.inbox_consumer WHERE isfinite(horizon)`), "raised with nothing to remove")
	require.Equal(t, 1, w.cleanUp(inbox.Config{Retention: 30 * day, Archive: true}))
	require.Equal(t, []string{"future-0", "late-0", "others-0", "parked-0", "parked-1", "retrying-0"}, w.claimed())
	require.Equal(t, []string{"event-expired-0"}, column[string](w, "SELECT message_id FROM "+archive))

	c.send(aged(record("unseen", 0), 35)).await()
	require.Equal(t, ids("unseen", 1), w.applied("unseen"), "past the retention, but newer than all that was removed")
}

func TestCleanupForUsersOfOnceAndOfSQL(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.isolate("serializable")
	c := w.build(inbox.Config{})
	_, err := w.once(c.Inbox, payment, nothing)
	require.NoError(t, err)
	w.exec(`SELECT {schema}.claim('jobs', 'cron', 'run', n::text) FROM generate_series(1, 4500) AS n`)
	w.exec(`UPDATE {schema}.inbox SET event_time = '2020-01-01Z', applied_at = '2020-01-01Z' WHERE biz_id <> '1'`)

	require.Equal(t, 1, w.cleanUp(inbox.Config{}))
	_, err = c.pool.Exec(t.Context(), w.schema.SQL(`CALL {schema}.clean_up('jobs', archive => true)`))
	require.NoError(t, err)
	require.Equal(t, []string{"1"}, w.claimed())
	require.Equal(t, []int{499, 2000, 2000}, column[int](w, "SELECT count(*) FROM "+archive+" GROUP BY xmin::text ORDER BY 1"))

	_, err = c.pool.Exec(t.Context(), w.schema.SQL(`CALL {schema}.clean_up('jobs', '-1 day')`))
	require.ErrorContains(t, err, "at least a minute")
}

func TestCleanupPassesOverALockedClaim(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.expire(3)
	other, err := w.db.Begin(t.Context())
	require.NoError(t, err)
	defer other.Rollback(t.Context())
	_, err = other.Exec(t.Context(), w.schema.SQL(`SELECT FROM {schema}.inbox WHERE biz_id = 'old-0000002' FOR UPDATE`))
	require.NoError(t, err)
	require.Equal(t, 2, w.cleanUp(inbox.Config{}))
}

func (w *world) expire(n int) {
	w.exec(`INSERT INTO {schema}.inbox (consumer, source, type, biz_id, event_time, applied_at)
		SELECT 'stock', 'shop', 'changed', 'old-' || lpad(n::text, 7, '0'), at, at
		FROM generate_series(1, $1::int) AS n, LATERAL (SELECT timestamptz '2020-01-01Z' + n / 7 * interval '1 second' AS at) AS time`, n)
}

func TestThreeCleanersWorkInShortBatchesUnderLiveTraffic(t *testing.T) {
	t.Parallel()
	const expired, keys = 1_000_000, 8
	w := newWorld(t, shared)
	w.isolate("repeatable read")
	w.expire(expired)
	w.exec(`CREATE TABLE {schema}.batches (tx xid8, size bigint);
		CREATE FUNCTION {schema}.note() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN INSERT INTO {schema}.batches SELECT pg_current_xact_id(), count(*) FROM gone; RETURN NULL; END $$;
		CREATE TRIGGER note AFTER DELETE ON {schema}.inbox REFERENCING OLD TABLE AS gone EXECUTE FUNCTION {schema}.note()`)
	live := w.start(inbox.Config{Retention: -1}, nil).warm()

	var cleaners errgroup.Group
	var removed [3]int64
	var finished atomic.Int64
	for i := range removed {
		c := w.build(inbox.Config{})
		cleaners.Go(func() (err error) {
			defer finished.Add(1)
			removed[i], err = c.CleanUp(t.Context())
			return err
		})
	}
	// Each round also redelivers a message whose claim is about to go.
	rounds := 0
	for ; finished.Load() < 3; rounds++ {
		var records []inbox.Record
		for k := range keys {
			records = append(records, record(fmt.Sprint("k", k), rounds))
		}
		cleaned := column[int](w, `SELECT coalesce(sum(size), 0)::int FROM {schema}.batches`)[0]
		again := with(record("again", 0), wire.BizID, fmt.Sprintf("old-%07d", min(expired, cleaned+1000)))
		live.send(append(records, with(again, wire.Time, "2020-01-01T00:00:00Z"))...).await()
		testenv.Eventually(t, "more batches", func() bool {
			return finished.Load() == 3 || column[int](w, `SELECT coalesce(sum(size), 0)::int FROM {schema}.batches`)[0] > cleaned
		})
	}
	require.NoError(t, cleaners.Wait())

	require.EqualValues(t, expired, removed[0]+removed[1]+removed[2])
	require.NotContains(t, removed, int64(0), "a cleaner had no share")
	require.Equal(t, []int{2000}, column[int](w, `SELECT sum(size)::int FROM {schema}.batches GROUP BY tx ORDER BY 1 DESC LIMIT 1`))
	require.Greater(t, rounds, 10, "traffic waited for the cleaners")
	w.requireInterleaved(keys, rounds)
	require.Empty(t, w.applied("again"))
	require.Zero(t, live.logs.Count("deadlock"))
}

func TestADiscardLosesItsErrorTextAtItsRetentionAndItsRecordWithItsClaim(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.inbox_discarded
			SELECT 1, now() - days * interval '1 day', 'stock', '', '', 's', 't', name, '', '', 'why', '', ''
			FROM (VALUES ('new', 1), ('claimed', 100), ('old', 100)) AS d(name, days);
		INSERT INTO {schema}.inbox (biz_id, consumer, source, type) VALUES ('claimed', 'stock', 's', 't');
		INSERT INTO {schema}.message_history (noted_at, what, consumer, biz_id, source, type, occurrence, message_id, topic, key)
			SELECT discarded_at, 'failed', consumer, biz_id, '', '', '', '', '', '' FROM {schema}.inbox_discarded`)
	c := w.start(inbox.Config{}, nil)
	w.awaitCount("{schema}.message_history", 1)
	require.NoError(t, c.stop())
	require.Equal(t, 3, w.count("{schema}.inbox_discarded WHERE failure = 'why'"))

	w.start(inbox.Config{DiscardRetention: 30 * day}, nil)
	w.awaitCount("{schema}.inbox_discarded", 2)
	require.Equal(t, []string{"claimed:", "new:why"}, column[string](w, `SELECT biz_id || ':' || failure FROM {schema}.inbox_discarded ORDER BY 1`))
}
