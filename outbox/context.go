package outbox

import (
	"context"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/wire"
)

// WithTenant returns a context in which events without an [Event.Tenant] are
// enqueued, and cancelled, for this tenant. A handler's context has its message's
// tenant already; an empty tenant takes that away.
func WithTenant(ctx context.Context, tenant string) context.Context {
	return handling.WithTenant(ctx, tenant)
}

// addContext adds what travels with every event that is enqueued under ctx, and
// returns the headers, which may have been nil.
func addContext(ctx context.Context, headers map[string]string) map[string]string {
	headers = handling.AddHeaders(ctx, headers)
	if trace.SpanContextFromContext(ctx).IsValid() && headers[wire.TraceParent] == "" {
		if headers == nil {
			headers = map[string]string{}
		}
		propagation.TraceContext{}.Inject(ctx, propagation.MapCarrier(headers))
	}
	return headers
}
