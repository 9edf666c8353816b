package admin_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

var (
	traceEvents     = flag.Int("trace-events", 10_000_000, "events stored for BenchmarkTrace, at about 750 bytes of disk each")
	reconcileEvents = flag.Int("reconcile-events", 1_000_000, "events compared by BenchmarkReconcile")
	mismatches      = flag.Int("mismatches", 1_000_000, "mismatches stored for BenchmarkMismatches")
)

func BenchmarkTrace(b *testing.B) {
	stored := newBooks(b)
	stored.fill(*traceEvents, `'order-' || lpad(i::text, 20, '0')`)
	stored.publishAll()
	stored.claim(`true`)
	stored.exec(`ANALYZE {schema}.outbox, {schema}.outbox_published, {schema}.inbox`)

	var slowest time.Duration
	for b.Loop() {
		began := time.Now()
		steps, err := stored.Trace(b.Context(), fmt.Sprintf("order-%020d", 1+rand.IntN(*traceEvents)))
		slowest = max(slowest, time.Since(began))
		require.NoError(b, err)
		require.Len(b, steps, 3)
	}
	b.ReportMetric(slowest.Seconds()*1000, "slowest-ms")
}

// Random biz IDs are the harder case: each probe lands on another page of an index.
func BenchmarkReconcile(b *testing.B) {
	stored := newBooks(b)
	stored.fill(*reconcileEvents, `md5(i::text)`)
	stored.publishAll()
	stored.claim(`position % 1000 <> 0`)
	stored.exec(`ANALYZE {schema}.outbox, {schema}.outbox_published, {schema}.inbox`)

	var peak uint64
	for b.Loop() {
		report, err := stored.Reconcile(b.Context(), admin.ReconcileOptions{Consumer: "stock", Progress: func(float64) {
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			peak = max(peak, memory.HeapInuse)
		}})
		require.NoError(b, err)
		require.Equal(b, []int{*reconcileEvents, *reconcileEvents / 1000}, []int{int(report.Checked), int(report.Missing)})
	}
	b.ReportMetric(float64(*reconcileEvents*b.N)/b.Elapsed().Seconds(), "events/s")
	b.ReportMetric(float64(peak)/1e6, "peak-heap-MB")
}

// A producer that has given one biz ID to half of its messages.
func BenchmarkMismatches(b *testing.B) {
	stored := newBooks(b)
	stored.fillMismatches(*mismatches, `CASE i % 2 WHEN 0 THEN 'reused' ELSE md5(i::text) END`)
	stored.exec(`ANALYZE {schema}.inbox_mismatch`)
	b.Run("status", func(b *testing.B) {
		for b.Loop() {
			require.Len(b, stored.status().Anomalies, 1)
		}
	})
	b.Run("list", func(b *testing.B) {
		for b.Loop() {
			listed, err := stored.Anomalies(b.Context(), admin.AnomalySelector{}, 100)
			require.NoError(b, err)
			require.Len(b, listed, 100)
		}
	})
	b.Run("trace", func(b *testing.B) {
		for b.Loop() {
			require.Len(b, stored.story("reused"), 1000)
		}
	})
	began := time.Now()
	cleared, err := stored.ClearAnomalies(b.Context(), admin.AnomalySelector{All: true})
	require.NoError(b, err)
	b.Logf("cleared %d in %s", cleared, time.Since(began))
	b.Run("status once cleared", func(b *testing.B) {
		for b.Loop() {
			require.Empty(b, stored.status().Anomalies)
		}
	})
}
