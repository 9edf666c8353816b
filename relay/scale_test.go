package relay_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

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
