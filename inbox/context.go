package inbox

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	"go.opentelemetry.io/otel/baggage"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// CausedBy names the message that a batch handler is acting on. Events that are
// enqueued under the returned context carry m's correlation, tenant and baggage,
// and m as their cause. The context of any other handler names its message already.
func CausedBy(ctx context.Context, m Message) context.Context {
	// A loop that assigns to ctx must not hand one message's baggage to the next.
	if before := handling.From(ctx); before != nil && !before.Batch && before.Identity != m.parts() {
		ctx = baggage.ContextWithoutBaggage(ctx)
	}
	return handling.CausedBy(withBaggage(ctx, &m), m.asCause())
}

// OwnHeaders returns a copy of the headers that the application set, to be a
// follow-up event's Headers. It leaves out those that describe this one event,
// such as ce_* and the content type, those that travel by themselves, such as the
// trace and the correlation, and those that are not text.
func (m Message) OwnHeaders() map[string]string {
	own := make(map[string]string, len(m.Headers))
	for name, value := range m.Headers {
		if both := name + "=" + value; name != "" && !wire.OfOneEvent(name) && utf8.ValidString(both) && !strings.ContainsRune(both, 0) {
			own[name] = value
		}
	}
	return own
}

// withTenantOf gives ctx the tenant of ids, if they have one and the same.
func withTenantOf(ctx context.Context, ids []Identity) context.Context {
	tenantOf := func(id Identity) string {
		tenant, _ := identity.Unfold(id.Source)
		return tenant
	}
	tenant := tenantOf(ids[0])
	if tenant == "" || slices.ContainsFunc(ids, func(id Identity) bool { return tenantOf(id) != tenant }) {
		return ctx
	}
	return handling.WithTenant(ctx, tenant)
}

// handlerContext is the context for one attempt at one message.
func handlerContext(ctx context.Context, consumer string, m *Message) context.Context {
	return handling.Start(withBaggage(ctx, m), &handling.Call{Consumer: consumer, Message: m.asCause()})
}

// batchContext is the context for one attempt at a batch, which has one tenant.
func batchContext(ctx context.Context, consumer, tenant string) context.Context {
	return handling.Start(ctx, &handling.Call{Consumer: consumer, Message: handling.Message{Tenant: tenant}, Batch: true})
}

func (m *Message) asCause() handling.Message {
	id := m.storedID()
	return handling.Message{Identity: m.parts(), ID: id, Correlation: cmp.Or(identity.Typed(m.Correlation), id), Tenant: m.Tenant}
}

// storedID is what follow-up events call m. Another producer's ID may be any bytes.
func (m *Message) storedID() string { return identity.Stored(cmp.Or(m.ID, m.BizID)) }

// withBaggage leaves out what is malformed or too long: baggage never fails a message.
func withBaggage(ctx context.Context, m *Message) context.Context {
	header := m.Headers[wire.Baggage]
	if header == "" || len(header) > wire.MaxBaggageBytes {
		return ctx
	}
	bag, _ := baggage.Parse(header)
	return baggage.ContextWithBaggage(ctx, bag)
}
