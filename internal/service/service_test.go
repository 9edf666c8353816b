package service_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestABadDatabaseURLNeverShowsItsPassword(t *testing.T) {
	t.Parallel()
	for _, bad := range []string{
		"mysql://app:hunter2@db/shop",
		"postgres://app:hunter2@db:port/shop",
		"postgres://app:x@hunter2@db/shop",
		"postgres://app:1/hunter2@db/shop",
		"postgres://app:1/x?hunter2@db/shop",
		"postgres://app:hunter2%zz@db/shop",
		"postgres://app:hunter2@db/shop?sslmode=maybe",
		"postgres://app@db/shop?password=x&hunter2",
		"postgres://app:hunter2@db/shop?pool_max_conns=many",
		"host=db password=x hunter2",
		"app:hunter2@db/shop",
	} {
		_, err := service.DatabaseConfig(bad, "test")
		require.ErrorContains(t, err, "postgres://USER:PASSWORD@HOST", bad)
		require.NotContains(t, err.Error(), "hunter2", bad)
	}
}

func FuzzDatabaseConfigKeepsThePasswordOutOfSight(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "?", "#", "%", ":", " ", "1/", "1/a?b=", "@[", "\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, noise string) {
		const secret = "hunter2"
		cfg, err := service.DatabaseConfig("postgres://app:"+noise+secret+"@db/shop", "test")
		if err != nil {
			require.NotContains(t, err.Error(), secret)
			return
		}
		require.NotContains(t, cfg.ConnConfig.Host+cfg.ConnConfig.Database, secret)
	})
}

func TestOrdinaryDatabaseURLsWorkBehindAPoolerUnlessTheyChooseAMode(t *testing.T) {
	t.Parallel()
	for given, mode := range map[string]pgx.QueryExecMode{
		" postgresql://app:p%40ss@db/shop\n":                         pgx.QueryExecModeCacheDescribe,
		"POSTGRES://db/shop?user=app@cloud&password=p@ss":            pgx.QueryExecModeCacheDescribe,
		"host=db dbname=shop password=p@ss":                          pgx.QueryExecModeCacheDescribe,
		"postgres://app:p%40ss@db/shop?default_query_exec_mode=exec": pgx.QueryExecModeExec,
	} {
		cfg, err := service.DatabaseConfig(given, "test")
		require.NoError(t, err, given)
		conn := cfg.ConnConfig
		require.Equal(t, []any{"db", "shop", "p@ss", mode}, []any{conn.Host, conn.Database, conn.Password, conn.DefaultQueryExecMode})
	}
}

func TestAwaitOutlastsAnOutageButNotAMistake(t *testing.T) {
	t.Parallel()
	answers := []error{io.EOF, io.EOF, schema.ErrNotMigrated, nil}
	var logged strings.Builder
	err := service.Await(t.Context(), slog.New(slog.NewTextHandler(&logged, nil)), "PostgreSQL", func(context.Context) (err error) {
		err, answers = answers[0], answers[1:]
		return err
	})
	require.ErrorIs(t, err, schema.ErrNotMigrated)
	require.Equal(t, 1, strings.Count(logged.String(), "waiting for PostgreSQL"))
}

func TestProbesReportEachFailureAndServeMetrics(t *testing.T) {
	t.Parallel()
	telemetry, err := service.NewTelemetry(t.Context(), "test")
	require.NoError(t, err)
	defer telemetry.Close()
	counter, err := telemetry.MeterProvider.Meter("test").Int64Counter("pgonce.test.events")
	require.NoError(t, err)
	counter.Add(t.Context(), 3)
	failing := func(text string) func(context.Context) error {
		return func(context.Context) error { return errors.New(text) }
	}
	get := func(path string, checks ...func(context.Context) error) (int, string) {
		response := httptest.NewRecorder()
		service.Probes(telemetry.Metrics, checks...).ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
		return response.Code, response.Body.String()
	}

	code, body := get("/readyz", failing("no\n\tdatabase"), failing("no broker"))
	require.Equal(t, http.StatusServiceUnavailable, code)
	require.Equal(t, "no database\nno broker\n", body)
	code, _ = get("/readyz")
	require.Equal(t, http.StatusOK, code)
	code, _ = get("/healthz", failing("no broker"))
	require.Equal(t, http.StatusOK, code)
	_, body = get("/metrics")
	require.Contains(t, body, "pgonce_test_events_total 3")
}

func TestServeStopsThoughARequestNeverEnds(t *testing.T) {
	t.Parallel()
	listener, err := service.Listen(t.Context(), "HTTP_ADDR", "127.0.0.1:0")
	require.NoError(t, err)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+listener.Addr().String(), nil)
	require.NoError(t, err)
	answered := make(chan error)
	go func() {
		response, err := http.DefaultClient.Do(request)
		if err == nil {
			_ = response.Body.Close()
		}
		answered <- err
	}()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	require.NoError(t, service.Serve(ctx, listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		stop()
		<-r.Context().Done()
	})))
	require.Error(t, <-answered)
}

func TestSpansGoToTheCollectorThatTheEnvironmentNames(t *testing.T) {
	bodies := make(chan string, 1)
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- r.URL.Path + string(body)
	}))
	defer collector.Close()
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.URL)
	t.Setenv("OTEL_SERVICE_NAME", "renamed")
	telemetry, err := service.NewTelemetry(t.Context(), "test")
	require.NoError(t, err)
	_, span := telemetry.TracerProvider.Tracer("test").Start(t.Context(), "send orders")
	span.End()
	telemetry.Close()
	require.Len(t, bodies, 1)
	require.Regexp(t, `(?s)^/v1/traces.*renamed.*send orders`, <-bodies)
}

func TestAnUnsupportedOTELValueIsAWarning(t *testing.T) {
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer collector.Close()
	for _, c := range []struct {
		name, value, warning string
		exports              bool
	}{
		{"OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf", false},
		{"OTEL_TRACES_EXPORTER", "jaeger", "OTEL_TRACES_EXPORTER", false},
		{"OTEL_TRACES_EXPORTER", "console, otlp", "console", true},
		{"OTEL_METRICS_EXPORTER", "otlp", "OTEL_METRICS_EXPORTER", true},
		{"OTEL_PROPAGATORS", "tracecontext,b3", "b3", true},
		{"OTEL_RESOURCE_ATTRIBUTES", "team=shop,eu", "OTEL_RESOURCE_ATTRIBUTES", true},
		{"OTEL_EXPORTER_OTLP_ENDPOINT", strings.TrimPrefix(collector.URL, "http://"), "http://HOST:4318", false},
		{"OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2", "headers", true},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.URL)
			t.Setenv(c.name, c.value)
			var logged strings.Builder
			service.LogTelemetryErrors(slog.New(slog.NewTextHandler(&logged, nil)))
			telemetry, err := service.NewTelemetry(t.Context(), "test")
			require.NoError(t, err)
			_, span := telemetry.TracerProvider.Tracer("test").Start(t.Context(), "send orders")
			require.Equal(t, c.exports, span.IsRecording())
			telemetry.Close()
			said := logged.String() + strings.Join(telemetry.Warnings, "\n")
			require.Contains(t, said, c.warning)
			require.NotContains(t, said, "hunter2")
		})
	}
}
