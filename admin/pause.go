package admin

import (
	"context"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// Pause is an operator's order not to run a consumer, or one of its types: see [Admin.Pause].
type Pause struct {
	// Type is empty where the whole consumer is paused.
	Type   string    `json:"type"`
	Since  time.Time `json:"since"`
	By     string    `json:"by"`
	Reason string    `json:"reason"`
}

// ReachedLimit says that a running consumer may set no more messages aside for a key.
// That key's messages stay unacknowledged, so in time their partition waits too.
type ReachedLimit struct {
	// Setting is the field of inbox.Config: MaxHeldPerKey or MaxFailingKeys.
	Setting string `json:"setting"`
	// Topic and Key say whose messages wait. For MaxFailingKeys they name one of many.
	Topic string    `json:"topic"`
	Key   string    `json:"key"`
	Since time.Time `json:"since"`
}

// OpenBreaker says that a handler has failed so often in a row that the consumer has
// stopped calling it: see inbox.Policy.BreakAfter. The messages of that type and group
// wait at no cost in attempts, until one that is tried succeeds.
type OpenBreaker struct {
	// Type is the one that the policy was set for. Group is empty without Policy.GroupBy.
	Type  string    `json:"type"`
	Group string    `json:"group"`
	Since time.Time `json:"since"`
}

// PauseOptions narrows a pause, and says who asks for it and why. All are optional.
type PauseOptions struct {
	// Type pauses only the messages of this type, and the later ones of their keys.
	Type string
	// By and Reason are shown in the status.
	By, Reason string
}

// Pause stops a consumer from starting handlers until [Admin.Resume]. It reaches
// every instance within 2 seconds, outlasts restarts, and costs no attempt.
// Handlers that are running finish. It returns false if that was paused already.
//
// The messages of a paused consumer stay at the broker. Those of a paused type
// wait in PostgreSQL, so that other keys can go on.
func (a *Admin) Pause(ctx context.Context, consumer string, p PauseOptions) (changed bool, err error) {
	c, err := a.consumer(ctx, consumer)
	if err != nil {
		return false, err
	}
	typ := identity.Typed(p.Type)
	if err := c.checkPausable(typ); err != nil {
		return false, err
	}
	n, err := c.inboxes().Pause(ctx, c.Name, inboxstore.Pause{Type: typ, By: note(p.By), Reason: note(p.Reason)})
	return n > 0, err
}

// Resume ends the pause of one type or, if typ is empty, all of a consumer's
// pauses. It returns how many it has ended.
func (a *Admin) Resume(ctx context.Context, consumer, typ string) (int64, error) {
	c, err := a.consumer(ctx, consumer)
	if err != nil {
		return 0, err
	}
	typ = identity.Typed(typ)
	pauses, err := c.inboxes().Pauses(ctx, c.Name)
	if err != nil {
		return 0, err
	}
	// A type that is paused can be resumed even if the consumer no longer handles it.
	if typ != "" && !slices.ContainsFunc(pauses, func(p inboxstore.Pause) bool { return p.Type == typ }) {
		if err := c.checkPausable(typ); err != nil {
			return 0, err
		}
		if len(pauses) > 0 && pauses[0].Type == "" {
			return 0, invalid("all of consumer %q is paused, so one type cannot be resumed: leave the type out", c.Name)
		}
	}
	return c.inboxes().Resume(ctx, c.Name, typ)
}

// checkPausable refuses a pause that would stop nothing, such as one with a typing mistake.
func (c consumer) checkPausable(typ string) error {
	const anyType = "*"
	switch {
	case len(c.Handled) == 0 && len(c.Ignored) == 0:
		return invalid("consumer %q only calls Once or claim, which a pause cannot stop: stop the program that calls them", c.Name)
	case typ == "":
		return nil
	case typ == anyType:
		return invalid("%q is no type: leave the type out to choose all of consumer %q", typ, c.Name)
	case slices.Contains(c.Ignored, typ):
		return invalid("consumer %q ignores type %q, so no handler runs for it", c.Name, typ)
	case !slices.Contains(c.Handled, typ) && !slices.Contains(c.Handled, anyType):
		return invalid("consumer %q has no handler for type %q: it handles %q", c.Name, typ, c.Handled)
	}
	return nil
}

// addPausesAndLimits fills in what keeps a consumer's messages waiting.
func (c consumer) addPausesAndLimits(ctx context.Context, s *ConsumerStatus) error {
	pauses, err := c.inboxes().Pauses(ctx, c.Name)
	if err != nil {
		return err
	}
	open, err := c.inboxes().OpenBreakers(ctx, c.Name)
	if err != nil {
		return err
	}
	s.Breakers = convert(open, func(b inboxstore.OpenBreaker) OpenBreaker {
		typ, group := inboxstore.SplitTurnGate(b.Gate)
		return OpenBreaker{Type: typ, Group: group, Since: b.Since}
	})
	if len(open) > 0 {
		s.OpenBreakers = open[0].Among
	}
	limits, err := c.inboxes().Limits(ctx, c.Name)
	s.Pauses = convert(pauses, func(p inboxstore.Pause) Pause { return Pause(p) })
	s.Limits = convert(limits, func(l inboxstore.Limit) ReachedLimit { return ReachedLimit(l) })
	return err
}
