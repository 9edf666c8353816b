package relay_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// asideCosts returns the buffers of the costliest statement on outbox_aside, and of them all.
func asideCosts(costs []testenv.Cost) (highest, total int) {
	for _, cost := range costs {
		if strings.Contains(cost.SQL, "outbox_aside") {
			highest, total = max(highest, cost.Buffers), total+cost.Buffers
		}
	}
	return highest, total
}

func TestContainedMissingTopicCostsTheSameHoweverManyEventsWait(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	for _, n := range []int{500, 5000} {
		r := newRigOn(t, url)
		r.out.failWith(func(string, string) error { return relay.ErrTopicUnavailable })
		r.generate(n, "'t'", "i % 100", "'x'")
		pool, costs := testenv.MeteredPool(t, url)
		rl := r.startWith(pool, r.out, relay.Config{})
		r.awaitStored()

		before, attempts := len(costs.All()), r.out.failed()
		testenv.Eventually(t, "three attempts", func() bool { return r.out.failed() >= attempts+3 })
		rl.stop()
		_, buffers := asideCosts(costs.All()[before:])
		require.Less(t, r.out.failed()-attempts, 10, "an attempt needs only one event")
		require.Less(t, buffers, 30*(r.out.failed()-attempts+1), n)
	}
}

func TestContainedNoStatementCostsMoreAsEventsAreParked(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	measure := func(n int) (atStart, later int) {
		r := newRigOn(t, url)
		r.generate(n, "'t'", "i", "'x'")
		r.exec(`INSERT INTO {s}.outbox_aside (position, topic, key, parked_at) SELECT position, topic, key, now() FROM {s}.outbox ORDER BY position;
			UPDATE {s}.outbox_cursor SET (mark, mark_id, newest) = (SELECT position, id, now() FROM {s}.outbox ORDER BY position DESC LIMIT 1)`)
		pool, costs := testenv.MeteredPool(t, url)
		rl := r.startWith(pool, r.out, relay.Config{})
		defer rl.stop()
		r.exec(retryAll+" AND position = $1", n)
		r.awaitCount(n-1, anyAside)
		atStart, _ = asideCosts(costs.All())

		// The relay is still for three renewals of its lease, once its passes are over.
		var before int
		testenv.Eventually(t, "the parked events to cost nothing", func() bool {
			before = len(costs.All())
			r.awaitCount(1, fmt.Sprintf("{s}.outbox_cursor WHERE revision > %d", 1+r.count("generate_series(1, (SELECT revision FROM {s}.outbox_cursor))")))
			_, buffers := asideCosts(costs.All()[before:])
			return buffers == 0
		})
		r.commit("a1")
		r.await("x", "a1")
		later, _ = asideCosts(costs.All()[before:])
		return atStart, later
	}
	atStart, later := measure(5000)
	atStartOfMany, laterOfMany := measure(50_000)
	// An index may be one level deeper.
	require.Less(t, atStartOfMany, 2*atStart)
	require.LessOrEqual(t, laterOfMany, 2*later)
}

func TestContainedLookingForAKeyReadsNoRowsOfOthers(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	r, keys := newRigOn(t, url), append(series("a", 100, 100), "held", "pending")
	// The statistics know nothing of the topic "t". The keys that begin with "b" leave dead entries.
	r.exec(`INSERT INTO {s}.outbox_aside (position, topic, key) SELECT -i, 'u', i FROM generate_series(1, 1000) AS i; ANALYZE {s}.outbox_aside`)
	r.exec(`INSERT INTO {s}.outbox_aside (position, topic, key) SELECT i, 't', 'b' || i FROM generate_series(1, 50000) AS i;
		INSERT INTO {s}.outbox_aside (position, topic, key, parked_at)
		VALUES (50001, 't', 'held', now()), (50002, 't', 'held', NULL), (50003, 't', 'pending', NULL), (50004, 'u', 'a0-0', NULL);
		DELETE FROM {s}.outbox_aside WHERE key LIKE 'b%'`)
	for _, plans := range []string{"force_custom_plan", "force_generic_plan"} {
		pool, costs := testenv.MeteredPool(t, url+"&plan_cache_mode="+plans)
		found, err := outboxstore.New(pool, schema.Name(r.schema)).FirstAside(t.Context(), "t", keys)
		require.NoError(t, err)
		require.Equal(t, map[string]bool{"held": true, "pending": false}, found)
		buffers, _ := asideCosts(costs.All())
		t.Log(plans, buffers)
		require.Positive(t, buffers)
		require.Less(t, buffers, 6*len(keys), plans)
	}
}

func TestContainedEventsThatFailedDoNotWaitForAWalkOverHeldOnes(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	for _, failure := range []error{relay.ErrPartitionUnavailable, errBroken} {
		t.Run(failure.Error(), func(t *testing.T) {
			t.Parallel()
			r, held := newRigOn(t, url), series("h", 1, 1000)
			r.commit(append(held, "a1")...)
			r.exec(`INSERT INTO {s}.outbox_aside (position, topic, key, parked_at)
				SELECT position, topic, key, CASE WHEN position = 1 THEN now() END FROM {s}.outbox ORDER BY position;
				UPDATE {s}.outbox_cursor SET (mark, mark_id, newest) = (SELECT position, id, now() FROM {s}.outbox ORDER BY position DESC LIMIT 1)`)
			pool, costs := testenv.MeteredPool(t, url)
			r.startWith(pool, r.out, relay.Config{})
			r.awaitCount(len(held), anyAside) // The term's first pass is over.
			before := len(costs.All())

			r.out.failWith(func(string, string) error { return failure })
			r.commit("a2", "a3")
			r.awaitStored()
			attempts := r.out.failed()
			testenv.Eventually(t, "two attempts", func() bool { return r.out.failed() >= attempts+2 })
			r.out.failWith(nil)
			r.await("a1", "a2", "a3")
			for _, cost := range costs.All()[before:] {
				if strings.Contains(cost.SQL, "outbox_aside") {
					require.Less(t, cost.Rows, 10, cost.SQL)
				}
			}

			// A retry still reaches the old rows, also while a later pass keeps failing.
			r.out.failWith(func(_, name string) error {
				if name == "a4" {
					return errBroken
				}
				return nil
			})
			r.commit("a4", "h0-1000")
			r.awaitStored()
			r.exec(retryAll)
			r.await(append(held, "h0-1000", "a1", "a2", "a3")...)
		})
	}
}

func TestContainedManyTopicsShareBoundedMetricsReportsAndLogs(t *testing.T) {
	t.Parallel()
	const topics = 300
	r, reader := newRig(t), sdkmetric.NewManualReader()
	r.out.failWith(func(string, string) error { return relay.ErrTopicUnavailable })
	r.generate(topics, "'t' || i", "'k'", "'k' || i")
	rl := r.startWith(r.pool, r.out, relay.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	require.Len(t, r.awaitStatus("every topic", troubles(topics)).RelayTrouble, 100)
	require.Less(t, rl.logs.Count("cannot publish"), 50)

	r.out.failWith(nil)
	r.awaitStatus("no trouble", troubles(0))
	r.awaitCount(0, anyAside)
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	var published int64
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == "pgonce.relay.published" {
			require.Len(t, sum.DataPoints, 101)
			for _, point := range sum.DataPoints {
				published += point.Value
			}
		}
	}
	require.EqualValues(t, topics, published)
}

func TestContainedUnreadableEventsAreParkedTogether(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.generate(1000, "'t'", "i", "'x'")
	r.exec(`UPDATE {s}.outbox SET headers = '{"n": 1}'`)
	r.commit("a1")
	rl := r.start()
	r.await("a1")
	r.awaitCount(1000, parked)
	require.LessOrEqual(t, rl.logs.Count("parked; later events"), 1)
}
