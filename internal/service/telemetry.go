package service

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/pgonce/pgonce/internal/pace"
)

// maxSeries bounds one instrument. The default is too low for several series for each of a thousand outboxes.
const maxSeries = 20_000

// Telemetry is a process's OpenTelemetry providers.
type Telemetry struct {
	// TracerProvider exports over OTLP/HTTP if the standard OTEL_ variables ask
	// for it. Otherwise it records nothing and only passes a trace's context on.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Metrics serves MeterProvider's instruments, and Go's, to Prometheus.
	Metrics http.Handler
	// Warnings name the OTEL_ variables that are not obeyed. They are no errors,
	// because a platform often sets the same ones for every process.
	Warnings []string

	traces *sdktrace.TracerProvider
}

// NewTelemetry builds the providers. OTEL_SERVICE_NAME overrules name.
func NewTelemetry(ctx context.Context, name string) (*Telemetry, error) {
	export, warnings := readOTELVariables()
	res, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", name)), resource.WithFromEnv())
	if err != nil {
		warnings = append(warnings, "part of OTEL_RESOURCE_ATTRIBUTES is ignored: use NAME=VALUE,NAME=VALUE")
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithoutScopeInfo(), otelprom.WithoutTargetInfo())
	if err != nil {
		return nil, fmt.Errorf("start the Prometheus exporter: %w", err)
	}
	t := &Telemetry{
		Warnings:       warnings,
		TracerProvider: noop.NewTracerProvider(),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithResource(res), sdkmetric.WithReader(reader), sdkmetric.WithCardinalityLimit(maxSeries)),
		Metrics:        promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}),
	}
	if export {
		exporter, err := otlptracehttp.New(ctx)
		if err != nil {
			t.Warnings = append(t.Warnings, "traces are off: check the OTEL_EXPORTER_OTLP_ variables: "+Line(err))
			return t, nil
		}
		t.traces = sdktrace.NewTracerProvider(sdktrace.WithResource(res), sdktrace.WithBatcher(exporter))
		t.TracerProvider = t.traces
	}
	return t, nil
}

// Close gives the last spans one second to go out.
func (t *Telemetry) Close() {
	if t.traces == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = t.traces.Shutdown(ctx) // A collector that is down must not fail the exit.
}

// LogTelemetryErrors sends OpenTelemetry's own failures, such as a collector that
// is down, to log, at most every 30 seconds. It holds for the whole process.
func LogTelemetryErrors(log *slog.Logger) {
	var trouble pace.Trouble
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		if trouble.Fail(err) {
			log.Warn("telemetry failed", "error", err)
		}
	}))
	otel.SetLogger(logr.FromSlogHandler(withoutDetails{log.Handler()}))
}

// withoutDetails keeps only the message of OpenTelemetry's complaint about a
// variable. The details quote its value, and OTEL_EXPORTER_OTLP_HEADERS holds API keys.
type withoutDetails struct{ slog.Handler }

func (h withoutDetails) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelError && h.Handler.Enabled(ctx, slog.LevelWarn)
}

func (h withoutDetails) Handle(ctx context.Context, r slog.Record) error {
	if !h.Enabled(ctx, r.Level) { // logr passes errors on without asking.
		return nil
	}
	return h.Handler.Handle(ctx, slog.NewRecord(r.Time, slog.LevelWarn, "an OTEL_ variable is ignored: OpenTelemetry failed to "+r.Message, 0))
}

// readOTELVariables reports whether traces are to be exported, and what is asked for in vain.
func readOTELVariables() (export bool, warnings []string) {
	setting := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }
	// list returns a variable's items, and warns of each that is neither supported nor "none".
	list := func(name string, supported ...string) []string {
		items := strings.Fields(strings.ReplaceAll(setting(name), ",", " "))
		for _, item := range items {
			if item != "none" && !slices.Contains(supported, item) {
				warnings = append(warnings, fmt.Sprintf("%.40q in %s is not supported, and is ignored", item, name))
			}
		}
		return items
	}
	// forTraces returns the variable for traces if it is set, or else the one for all signals.
	forTraces := func(suffix string) (name, value string) {
		if name = "OTEL_EXPORTER_OTLP_TRACES_" + suffix; setting(name) == "" {
			name = "OTEL_EXPORTER_OTLP_" + suffix
		}
		return name, setting(name)
	}
	if setting("OTEL_SDK_DISABLED") == "true" {
		return false, nil
	}
	list("OTEL_METRICS_EXPORTER", "prometheus")
	list("OTEL_LOGS_EXPORTER")
	list("OTEL_PROPAGATORS", "tracecontext", "baggage")
	exporters := list("OTEL_TRACES_EXPORTER", "otlp")
	endpointName, endpoint := forTraces("ENDPOINT")
	protocolName, protocol := forTraces("PROTOCOL")
	address, err := url.Parse(endpoint)
	switch {
	case !slices.Contains(exporters, "otlp") && (len(exporters) > 0 || endpoint == ""):
		return false, warnings
	case !slices.Contains([]string{"", "http/protobuf", "http/json"}, protocol):
		return false, append(warnings, fmt.Sprintf("traces are off: %s is %.40q, which is not supported: use http/protobuf, usually on port 4318", protocolName, protocol))
	case endpoint != "" && (err != nil || address.Host == ""):
		return false, append(warnings, "traces are off: "+endpointName+" is not a URL: use http://HOST:4318")
	}
	return true, warnings
}
