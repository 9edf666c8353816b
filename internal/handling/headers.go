package handling

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/baggage"

	"github.com/pgonce/pgonce/internal/wire"
)

// AddHeaders adds the cause, the correlation and the baggage of an event that is
// made under ctx, and returns the headers, which may have been nil.
func AddHeaders(ctx context.Context, headers map[string]string) map[string]string {
	call, bag := From(ctx), baggage.FromContext(ctx)
	caused := call != nil && !call.Batch
	if headers == nil && (caused || bag.Len() > 0) {
		headers = map[string]string{}
	}
	if caused {
		// The cause overrules the event's own, which can only have been copied from an earlier event.
		headers[wire.Cause] = call.ID
		headers[wire.Correlation] = cmp.Or(headers[wire.Correlation], call.Correlation)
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
