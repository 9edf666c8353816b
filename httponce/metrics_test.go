package httponce_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgonce/pgonce/httponce"
)

func TestEachResultIsCounted(t *testing.T) {
	s, reader := newSite(t), sdkmetric.NewManualReader()
	s = s.replica(s.direct, httponce.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	routed := func(next http.Handler) http.Handler {
		mux := http.NewServeMux()
		mux.Handle("/{collection}", s.RequireKey(next))
		return mux
	}
	orders := routed(s.order(nil))

	finish := s.inFlight(routed, keyed("a"))
	serve(orders, keyed("a"))
	finish()
	serve(orders, keyed("a"))
	serve(orders, keyed("a"))
	serve(orders, post("a chair", keyHeader, "a"))
	serve(orders, post("no key"))
	serve(routed(s.order(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })), keyed("b"))
	serve(routed(s.order(func(_ http.ResponseWriter, r *http.Request) { _ = httponce.Tx(r.Context()).Commit(r.Context()) })), keyed("b"))
	require.Panics(t, func() {
		serve(routed(s.order(func(http.ResponseWriter, *http.Request) { panic("broken") })), keyed("b"))
	})
	leaving, hangUp := context.WithCancel(t.Context())
	serve(routed(s.order(func(http.ResponseWriter, *http.Request) { hangUp() })), keyed("b").WithContext(leaving))
	unguarded := keyed("c")
	unguarded.Method = http.MethodGet
	serve(routed(http.NotFoundHandler()), unguarded)

	var data metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &data))
	counted, timed := map[string]int64{}, map[string]int64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		switch m.Name {
		case "pgonce.http.requests":
			for _, p := range m.Data.(metricdata.Sum[int64]).DataPoints {
				result, _ := p.Attributes.Value("result")
				route, _ := p.Attributes.Value("route")
				require.Equal(t, "/{collection}", route.AsString())
				counted[result.AsString()] = p.Value
			}
		case "pgonce.http.duration":
			for _, p := range m.Data.(metricdata.Histogram[float64]).DataPoints {
				result, _ := p.Attributes.Value("result")
				timed[result.AsString()] = int64(p.Count)
			}
		}
	}
	require.Equal(t, map[string]int64{
		"committed": 1, "in_flight": 1, "replayed": 2, "mismatch": 1, "refused": 1, "rolled_back": 1, "failed": 2, "cancelled": 1,
	}, counted)
	require.Equal(t, counted, timed)
}
