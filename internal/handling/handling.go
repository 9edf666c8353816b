// Package handling is what a handler's context says about the message being
// handled. The inbox puts it there, and the outbox and the packages above it
// read it, so that follow-up events name their cause with no code in the handler.
package handling

import (
	"context"
	"maps"
	"sync"

	"github.com/pgonce/pgonce/internal/identity"
)

// Message is a message as its follow-up events know it.
type Message struct {
	// Identity has the tenant folded into its source, so it differs by tenant.
	Identity identity.Parts
	// ID is the event's own ID, else its biz ID. It and Correlation are in stored form.
	ID          string
	Correlation string
	Tenant      string
}

// Call is one attempt at one message. It is safe for concurrent use.
type Call struct {
	Consumer string
	Message
	// Batch says that this is a batch handler that has named no cause. Of the
	// message, only Tenant is set then.
	Batch bool
	// BeforeCommit says that this is an effect's call. Its commit has a Call of
	// its own, which counts from 0 again.
	BeforeCommit bool
	// Sender is set in a saga's step, whose events are derived from the saga and not
	// from the message. It is given a name for Next, and returns the saga's identity
	// and how many such events its earlier steps have made, unless it does not know.
	Sender func(name string) (saga identity.Parts, earlier int, known bool)

	mu     sync.Mutex
	counts map[string]int
	causes map[identity.Parts]*Call
}

// Next counts the calls with one name, from 0. A handler that runs again and does
// the same things gets the same numbers.
func (c *Call) Next(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[string]int{}
	}
	c.counts[name]++
	return c.counts[name] - 1
}

// Counts returns how often Next has been called with each name.
func (c *Call) Counts() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.counts)
}

// callOf returns the same Call each time that a handler names m, so that Next goes on counting.
func (c *Call) callOf(m Message) *Call {
	if !c.Batch && c.Identity == m.Identity {
		return c
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.causes == nil {
		c.causes = map[identity.Parts]*Call{}
	}
	if c.causes[m.Identity] == nil {
		c.causes[m.Identity] = &Call{Consumer: c.Consumer, Message: m}
	}
	return c.causes[m.Identity]
}

type (
	callKey    struct{}
	handlerKey struct{}
	tenantKey  struct{}
)

// callContext answers all three keys, to cost each message one allocation, not three.
type callContext struct {
	context.Context
	call    *Call
	handler *Call // the one that the handler started with
}

func (c *callContext) Value(key any) any {
	switch key.(type) {
	case callKey:
		return c.call
	case handlerKey:
		return c.handler
	case tenantKey:
		return &c.call.Tenant
	}
	return c.Context.Value(key)
}

// Start returns the context for a handler.
func Start(ctx context.Context, call *Call) context.Context {
	return &callContext{ctx, call, call}
}

// CausedBy returns a context in which m is the message being handled.
func CausedBy(ctx context.Context, m Message) context.Context {
	handler, ok := ctx.Value(handlerKey{}).(*Call)
	if !ok {
		return Start(ctx, &Call{Message: m})
	}
	return &callContext{ctx, handler.callOf(m), handler}
}

// From returns nil outside a handler.
func From(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// WithTenant sets the tenant of the events that are enqueued under ctx.
func WithTenant(ctx context.Context, tenant string) context.Context {
	return context.WithValue(ctx, tenantKey{}, &tenant)
}

// Tenant returns the tenant from WithTenant or of the message being handled, whichever was set last.
func Tenant(ctx context.Context) string {
	if tenant, ok := ctx.Value(tenantKey{}).(*string); ok {
		return *tenant
	}
	return ""
}
