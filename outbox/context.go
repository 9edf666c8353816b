package outbox

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/baggage"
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
	call, bag := handling.From(ctx), baggage.FromContext(ctx)
	caused, traced := call != nil && !call.Batch, trace.SpanContextFromContext(ctx).IsValid()
	if headers == nil && (caused || traced || bag.Len() > 0) {
		headers = map[string]string{}
	}
	if caused {
		// The cause overrules the event's own, which can only have been copied from an earlier event.
		headers[wire.Cause] = call.ID
		headers[wire.Correlation] = cmp.Or(headers[wire.Correlation], call.Correlation)
	}
	if traced && headers[wire.TraceParent] == "" {
		propagation.TraceContext{}.Inject(ctx, propagation.MapCarrier(headers))
	}
	if bag.Len() > 0 && headers[wire.Baggage] == "" {
		if text := encodeBaggage(bag); text != "" {
			headers[wire.Baggage] = text
		}
	}
	return headers
}

// encodeBaggage keeps the members that fit the limits, shortest first, so that one
// huge member does not push out the rest.
func encodeBaggage(bag baggage.Baggage) string {
	var members []string
	for _, m := range bag.Members() {
		// It is empty for a name that the W3C's format cannot hold.
		if text := m.String(); text != "" && len(text) <= wire.MaxBaggageBytes/2 {
			members = append(members, text)
		}
	}
	slices.SortFunc(members, func(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) })
	size := 0
	for i, text := range members {
		if size += len(text) + len(","); size > wire.MaxBaggageBytes || i == wire.MaxBaggageMembers {
			members = members[:i]
			break
		}
	}
	return strings.Join(members, ",")
}
