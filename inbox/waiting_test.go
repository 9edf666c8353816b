package inbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

// meter has the costs of the consumers' statements recorded.
func (w *world) meter() *testenv.Costs {
	pool, costs := testenv.MeteredPool(w.t, w.url)
	w.tune = func(c *pgxpool.Config) { c.ConnConfig.OnNotice = pool.Config().ConnConfig.OnNotice }
	return costs
}

// fillAside stores rows as a consumer of the first release does. key and parked are expressions of n.
func (w *world) fillAside(rows int, key, parked string) {
	w.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, exact, payload, reason, parked_at)
		SELECT 'stock', 'orders', key, 'shop', 'changed', id, '', '', ARRAY['orders', key, 'shop', 'changed', id, '', '']::bytea[], '1',
			CASE WHEN parked THEN 'broken' ELSE '' END, CASE WHEN parked THEN now() END
		FROM generate_series(0, $1::int - 1) AS n, LATERAL (SELECT `+key+` AS key, `+parked+` AS parked) AS chosen, concat(key, '-', n) AS id ORDER BY n`, rows)
}

// typicalCosts returns the buffers that each statement touches in its cheapest
// run that touches any, since other runs also fill caches or split pages.
func typicalCosts(costs []testenv.Cost, w *world) map[string]int {
	typical := map[string]int{}
	for _, cost := range costs {
		statement := strings.ReplaceAll(cost.SQL, string(w.schema), "")
		if known := typical[statement]; cost.Buffers > 0 && (known == 0 || cost.Buffers < known) {
			typical[statement] = cost.Buffers
		}
	}
	return typical
}

func TestContainedWaitingCostsTheSameAtAnySize(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()

	t.Run("parked and held", func(t *testing.T) {
		// Each kind of message is measured by itself, so that the cheap ones hide nothing.
		measure := func(n int) (phases []map[string]int) {
			w := newWorldAt(t, single, url)
			w.fillAside(n, "'parked' || n", "true")
			w.fillAside(n, "'held'", "n = 0")
			costs := w.meter()
			c := w.start(inbox.Config{}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
				if strings.HasPrefix(m.Key, "bad") {
					return inbox.Permanent(errBroken)
				}
				return nil
			})
			w.awaitCount(aside+" WHERE parked_at IS NULL AND waits_for IS NULL", 0)
			w.exec(`VACUUM {schema}.inbox_aside`)
			for _, key := range []string{"good#", "held", "bad#"} {
				before := len(costs.All())
				for i := range 10 {
					c.send(record(strings.ReplaceAll(key, "#", fmt.Sprint(i)), n+i)).await()
				}
				if key == "bad#" {
					w.awaitPolls()
				}
				phases = append(phases, typicalCosts(costs.All()[before:], w))
			}
			require.Equal(t, 2*n+20, w.count(aside))
			require.NoError(t, c.stop())
			return phases
		}
		small, large := measure(700), measure(7000)
		for i := range large {
			require.NotEmpty(t, large[i])
			for statement, buffers := range large[i] {
				// Failing keys are counted for a tenth as many messages when there are ten times as many.
				if base := small[i][statement]; base > 0 && !strings.Contains(statement, "AS failing") {
					require.LessOrEqual(t, buffers, 2*base+10, statement)
				}
			}
		}
	})

	t.Run("a retry of one key while a snapshot keeps the deleted rows", func(t *testing.T) {
		measure := func(n int) (reading, taking int) {
			w := newWorldAt(t, batch, url)
			w.fillAside(n, "'k'", "n = 0")
			costs := w.meter()
			c := w.start(inbox.Config{BatchSize: 16}, nil)
			w.awaitCount(aside+" WHERE parked_at IS NULL AND waits_for IS NULL", 0)
			snapshot, err := w.db.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
			require.NoError(t, err)
			defer snapshot.Rollback(t.Context())
			_, err = snapshot.Exec(t.Context(), "SELECT")
			require.NoError(t, err)
			w.retry(false)
			w.awaitCount(aside, 0)
			require.NoError(t, c.stop())
			require.Equal(t, ids("k", n), w.applied("k"))
			var transactions int
			for _, cost := range costs.All() {
				if strings.Contains(cost.SQL, "AS oldest\n") {
					reading += cost.Buffers
				} else if strings.Contains(cost.SQL, "inbox_take_rows") {
					taking, transactions = taking+cost.Buffers, transactions+1
				}
			}
			require.Less(t, transactions, n/8, "a batch handler gets held messages in batches")
			return reading, taking
		}
		reading, taking := measure(300)
		readingMore, takingMore := measure(3000)
		t.Logf("buffers for reading: %d, then %d; for taking: %d, then %d", reading, readingMore, taking, takingMore)
		require.Less(t, readingMore, 15*reading)
		require.Less(t, takingMore, 15*taking)
	})
}

func TestContainedOneRetryAppliesAllThatWaitedAtTheCap(t *testing.T) {
	t.Parallel()
	for _, err := range []error{errBroken, inbox.Permanent(errBroken)} {
		t.Run(fmt.Sprintf("%T", err), func(t *testing.T) {
			t.Parallel()
			const messages, limit = 600, 50
			w := newWorld(t, single)
			var mended atomic.Bool
			failed := make([]atomic.Bool, messages)
			c := w.start(inbox.Config{MaxFailingKeys: limit, MaxAttempts: 1, Concurrency: 1}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
				var key int
				if _, scanErr := fmt.Sscanf(m.Key, "k%d", &key); scanErr != nil || mended.Load() {
					return scanErr
				}
				failed[key].Store(true)
				return err
			})
			sent := c.send(interleaved(messages, 1)...)
			testenv.Eventually(t, "every message to fail, and the status to say why they wait", func() bool {
				return failed[messages-1].Load() && len(w.status().Limits) == 1
			})
			require.Equal(t, "MaxFailingKeys", w.status().Limits[0].Setting)
			require.Equal(t, limit, w.count(aside))

			mended.Store(true)
			w.retry(false)
			sent.await()
			require.Zero(t, w.count(parkedRows))
			w.awaitCount(effects, messages)
		})
	}
}

// slowKey takes 50 ms for each message of the key "hot", until it is told to hurry.
func slowKey(hurry *atomic.Bool) hook {
	return func(_ context.Context, tx handlerTx, m inbox.Message) error {
		if m.Key != "hot" || hurry.Load() {
			return nil
		}
		return tx.exec("SELECT pg_sleep(0.05)")
	}
}

func TestContainedHotKeyLetsItsPartitionGoOn(t *testing.T) {
	t.Parallel()
	const hot = 6000 // more than the source has outstanding
	w, k := newWorld(t, shared), newTopic(t)
	k.publish(append(series("hot", hot), record("other", 0))...)
	var hurry atomic.Bool
	c := w.build(inbox.Config{})
	handle(c.Inbox, w.mode, w.schema, changed, slowKey(&hurry))
	c.run(k.source())
	w.awaitCount(effects+" WHERE key = 'other'", 1)
	require.Less(t, len(w.applied("hot")), 1000)
	status := w.status()
	require.Zero(t, status.Parked+status.Retrying, "a busy key is no failure")

	hurry.Store(true)
	w.awaitCount(aside, 0)
	held := c.logs.Count("result=held")
	k.publish(record("hot", hot))
	k.awaitCommitted(hot + 2)
	require.Equal(t, ids("hot", hot+1), w.applied("hot"))
	require.Equal(t, held, c.logs.Count("result=held"), "the key is back on the direct path")
}

func TestContainedHotKeyAtItsCapIsNamed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	var hurry atomic.Bool
	c := w.start(inbox.Config{MaxHeldPerKey: 200}, slowKey(&hurry))
	sent := c.send(series("hot", 600)...)
	testenv.Eventually(t, "the key to be named", func() bool {
		limits := w.status().Limits
		return len(limits) == 1 && limits[0].Key == "hot" && strings.Contains(fmt.Sprint(c.Ready()), `key "hot"`)
	})
	require.LessOrEqual(t, w.count(aside), 201)
	hurry.Store(true)
	sent.await()
	w.awaitCount(aside, 0)
	require.Equal(t, ids("hot", 600), w.applied("hot"))
}

func TestContainedRetriesLeaveAWorkerForNewMessages(t *testing.T) {
	t.Parallel()
	w, release := newWorld(t, single), make(chan struct{})
	w.fillAside(1200, "'due' || n", "false")
	var running atomic.Int64
	c := w.start(inbox.Config{Concurrency: 3, Timeout: time.Hour}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
		if m.Key != "new" {
			running.Add(1)
			<-release
		}
		return nil
	})
	testenv.Eventually(t, "retries to run", func() bool { return running.Load() >= 2 })
	w.awaitPolls()
	c.send(series("new", 3)...).await()
	close(release)
	w.awaitCount(aside, 0)
}

func TestContainedHeldMessagesFollowADeletedRowWhoeverDeletesIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	// Rows that were marked while the ones before them were being deleted, which no trigger has seen.
	w.fillAside(2, "'missed'", "false")
	w.exec(`UPDATE {schema}.inbox_aside SET waits_for = 'key'`)
	c := w.start(inbox.Config{}, nil)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("missed", 2), w.applied("missed"))

	w.fillAside(3, "'k'", "n = 0")
	w.awaitCount(aside+" WHERE waits_for = 'key'", 2)
	require.NoError(t, c.stop())
	w.discard("k-0")
	require.Equal(t, []string{"k-1"}, column[string](w, `SELECT biz_id FROM `+aside+` WHERE waits_for IS NULL`))
}

func TestCompleteAHeldMessageRunsBehindIgnoredOnes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, shared)
	records := series("k", 8)
	for _, i := range []int{0, 1, 3, 4, 6} {
		records[i] = with(records[i], wire.Type, "viewed")
	}
	before := w.start(inbox.Config{MaxAttempts: 1}, nil)
	before.send(records...).await()
	require.NoError(t, before.stop())

	c := w.build(inbox.Config{})
	handle(c.Inbox, w.mode, w.schema, changed, nil)
	c.Ignore("viewed")
	c.run(c.feed).warm()
	require.Equal(t, 1, w.retry(false))
	w.awaitCount(aside, 0)
	require.Equal(t, []string{"k-2", "k-5", "k-7"}, w.applied("k"))
}
