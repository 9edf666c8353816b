package app

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/sdk/trace"
)

// startTelemetry sets OpenTelemetry's global providers, which pgonce uses unless
// it is given others. It returns the handler for /metrics, and a function that
// sends the last spans.
func startTelemetry(ctx context.Context, name string) (metrics http.Handler, flush func(), err error) {
	otel.SetLogger(logr.Discard()) // It would quote a malformed OTEL_EXPORTER_OTLP_HEADERS, API key and all.
	service, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", name)), resource.WithFromEnv())
	if err != nil {
		slog.Warn("part of OTEL_RESOURCE_ATTRIBUTES is ignored: use NAME=VALUE,NAME=VALUE")
	}
	reader, err := prometheus.New(prometheus.WithoutScopeInfo(), prometheus.WithoutTargetInfo())
	if err != nil {
		return nil, nil, err
	}
	otel.SetMeterProvider(metric.NewMeterProvider(metric.WithResource(service), metric.WithReader(reader)))
	otel.SetTextMapPropagator(propagation.TraceContext{})
	if !exportsTraces() {
		return promhttp.Handler(), func() {}, nil
	}

	exporter, err := otlptracehttp.New(ctx)
	if err != nil {
		slog.Warn("traces are off: check the OTEL_EXPORTER_OTLP_ variables", "error", err)
		return promhttp.Handler(), func() {}, nil
	}
	traces := trace.NewTracerProvider(trace.WithResource(service), trace.WithBatcher(exporter))
	otel.SetTracerProvider(traces)
	return promhttp.Handler(), func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_ = traces.Shutdown(ctx) // A collector that is down must not fail the exit.
	}, nil
}

// exportsTraces reports whether the standard variables ask for OTLP, which goes over HTTP.
func exportsTraces() bool {
	if strings.EqualFold(env("OTEL_SDK_DISABLED"), "true") {
		return false
	}
	exporter := strings.ToLower(env("OTEL_TRACES_EXPORTER"))
	endpoint := cmp.Or(env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), env("OTEL_EXPORTER_OTLP_ENDPOINT"))
	protocol := strings.ToLower(cmp.Or(env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), env("OTEL_EXPORTER_OTLP_PROTOCOL")))
	switch {
	case exporter == "none", exporter == "" && endpoint == "":
		return false
	case exporter != "" && exporter != "otlp":
		slog.Warn("traces are off: OTEL_TRACES_EXPORTER supports only otlp and none")
		return false
	case protocol != "" && !strings.HasPrefix(protocol, "http/"):
		slog.Warn("OTEL_EXPORTER_OTLP_PROTOCOL is ignored: traces go out over HTTP, which collectors usually take on port 4318")
	}
	return true
}
