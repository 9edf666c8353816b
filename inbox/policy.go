package inbox

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// Policy says how the messages of one type are run. Every field is optional.
//
// With Concurrency, PerSecond, BreakAfter or GroupBy, each message is acknowledged once it is
// stored in PostgreSQL, and waits there for its turn. It holds no connection meanwhile,
// and delays only the later messages of its key. It then runs in a transaction of its own.
type Policy struct {
	// Timeout, MaxAttempts and RetryDelay replace those of Config. An effect has
	// Timeout for its call, and again for committing the result.
	Timeout     time.Duration
	MaxAttempts int
	RetryDelay  time.Duration
	// MaxRetryDelay is the longest wait between two attempts. The default is 10 minutes.
	MaxRetryDelay time.Duration
	// ExpireAfter parks a message, instead of running it, once its event is that
	// old by the database's clock. An operator's retry gives it that long again.
	ExpireAfter time.Duration

	// Concurrency is how many messages of a group run at once, in all instances together.
	Concurrency int
	// PerSecond is how many messages of a group start in a second, in all instances
	// together, retries included. It is an average: one second can have 5% more, and one besides.
	PerSecond float64
	// BreakAfter opens a group's breaker when that many different keys have failed
	// with no success between them. One message is then tried every 2 seconds, failures
	// cost no attempt, and the first success closes the breaker. Only a message's first
	// attempt counts, and no error from Permanent or RetryAfter. 5 suits most types.
	BreakAfter int
	// GroupBy names a message's group, as [ByTenant] does. Each group has its own limits
	// and breaker, and groups are served in turn. By default a type is one group.
	// GroupBy must be quick, safe for concurrent use, and give a message the same answer every time.
	GroupBy func(Message) string
}

// ByTenant is a [Policy.GroupBy] that makes each tenant a group.
func ByTenant(m Message) string { return m.Tenant }

// SetPolicy gives a policy to the handler of a type, or to that of [AnyType], whose
// types then share its limits. Call it before Run, which reports any mistake. All
// instances of a consumer should set the same policies.
func (in *Inbox) SetPolicy(typ string, p Policy) {
	in.setUp(fmt.Sprintf("the policy of type %q was set", typ), func() error {
		mistake := p.check()
		if _, twice := in.policies[typ]; twice {
			mistake = errors.New("it is set twice: put all its fields in one Policy")
		}
		if in.policies[typ] = p; mistake != nil {
			return fmt.Errorf("the policy of type %q: %w", typ, mistake)
		}
		return nil
	})
}

func (p Policy) check() error {
	const (
		mostBreakAfter = 1000
		slowest        = 1e-6 // about once in 12 days
		fastest        = 1e6
	)
	switch {
	case p.MaxAttempts < 0 || p.RetryDelay < 0 || p.MaxRetryDelay < 0 || p.Concurrency < 0:
		return errors.New("MaxAttempts, RetryDelay, MaxRetryDelay or Concurrency is negative: leave it zero for the default")
	case p.Timeout != 0 && (p.Timeout < time.Millisecond || p.Timeout > maxTimeout):
		return fmt.Errorf("Policy.Timeout is %s: use 1ms to %s, such as 30*time.Second", p.Timeout, maxTimeout)
	case p.ExpireAfter != 0 && p.ExpireAfter < time.Second:
		return fmt.Errorf("Policy.ExpireAfter is %s: use at least a second, such as 15*time.Minute", p.ExpireAfter)
	case p.MaxRetryDelay > 0 && p.MaxRetryDelay < p.RetryDelay:
		return fmt.Errorf("Policy.MaxRetryDelay is %s, less than RetryDelay: raise it", p.MaxRetryDelay)
	case p.PerSecond != 0 && !(slowest <= p.PerSecond && p.PerSecond <= fastest):
		return fmt.Errorf("Policy.PerSecond is %v: use %f to %.0f, such as 20, or 0.5 for one in two seconds", p.PerSecond, slowest, fastest)
	case p.BreakAfter != 0 && (p.BreakAfter < 2 || p.BreakAfter > mostBreakAfter):
		return fmt.Errorf("Policy.BreakAfter is %d: use 2 to %d keys, such as 5", p.BreakAfter, mostBreakAfter)
	}
	return nil
}

// policy is a route's Policy with its defaults filled in.
type policy struct {
	Policy
	// typ is the stored form of the type that it was set for.
	typ      string
	failures state.Policy
	effect   bool
	// takesTurns says that its messages run only from inbox_aside, under a lease.
	takesTurns bool
}

// withPolicies returns a copy of rs in which each route has its policy, if it needs one.
func (rs routes) withPolicies(policies map[string]Policy, defaults state.Policy) (routes, error) {
	resolved := maps.Clone(rs)
	for typ, r := range rs {
		if r.effect != nil {
			resolved[typ] = r.withPolicy(typ, Policy{}, defaults)
		}
	}
	var mistakes error
	for _, typ := range slices.Sorted(maps.Keys(policies)) {
		r := rs.of(typ)
		if r == ignored || r == unhandled {
			handled, _ := rs.types()
			mistakes = errors.Join(mistakes, fmt.Errorf("type %q has a policy but no handler: a policy belongs to one of %q", typ, handled))
		} else {
			resolved[typ] = r.withPolicy(typ, policies[typ], defaults)
		}
	}
	return resolved, mistakes
}

func (r route) withPolicy(typ string, p Policy, defaults state.Policy) *route {
	failures := defaults
	failures.MaxAttempts, failures.RetryDelay = cmp.Or(p.MaxAttempts, defaults.MaxAttempts), cmp.Or(p.RetryDelay, defaults.RetryDelay)
	failures.MaxRetryDelay = p.MaxRetryDelay
	effect := r.effect != nil
	r.policy = &policy{
		Policy: p, typ: identity.Stored(typ), failures: failures, effect: effect,
		takesTurns: effect || p.Concurrency > 0 || p.PerSecond > 0 || p.BreakAfter > 0 || p.GroupBy != nil,
	}
	return &r
}

// failurePolicy is for the types that have no Policy.
func (c *Config) failurePolicy(source Source) state.Policy {
	return state.Policy{
		MaxAttempts: c.MaxAttempts, RetryDelay: c.RetryDelay, MaxHeldPerKey: c.MaxHeldPerKey, ParkMismatches: c.ParkMismatches,
		NoQuickTries: inLockstep(source),
	}
}

// timeoutOf returns how long handlers have under a policy, which may be nil, and which setting says so.
func (c *Config) timeoutOf(p *policy) (timeout time.Duration, setting string) {
	if p != nil && p.Timeout > 0 {
		return p.Timeout, "Policy.Timeout"
	}
	return c.Timeout, "Config.Timeout"
}

// followPolicy gives a new job what its route's policy says about it.
func followPolicy(j *job) {
	p := j.Item.route.policy
	if p == nil {
		return
	}
	if j.Policy = &p.failures; !p.takesTurns {
		return
	}
	if j.Item.ownGate = inboxstore.TurnGate(p.typ, ""); p.GroupBy == nil {
		return
	}
	defer func() {
		if cause := recover(); cause != nil {
			j.Progress = state.Next(j.Progress, state.Unusable{Reason: "Policy.GroupBy: " + describe(detach.Panicked(cause))}, nil)
		}
	}()
	j.Item.ownGate = inboxstore.TurnGate(p.typ, identity.Stored(p.GroupBy(j.Item.Message)))
}

// expiredBefore is the time before which a message is too old to run. It is zero if none is.
func (p *policy) expiredBefore(now time.Time) time.Time {
	if p.ExpireAfter == 0 {
		return time.Time{}
	}
	return now.Add(-p.ExpireAfter).Truncate(time.Microsecond)
}

// expire sends the jobs of the batch that are too old to be parked, and reports whether there were any.
// They have one policy, since each route with a policy has a class of its own.
func (w *worker) expire(before time.Time) (found bool) {
	for _, j := range w.batch.Jobs {
		since := j.Item.Time
		if j.Item.row != nil {
			since = j.Item.row.AgesFrom
		}
		if !before.IsZero() && !since.IsZero() && since.Before(before) {
			w.batch.Tell(j, state.Unusable{Reason: fmt.Sprintf("the message has expired after %s (Policy.ExpireAfter): retry it to run it all the same, or discard it", j.Item.route.policy.ExpireAfter)})
			found = true
		}
	}
	return found
}
