package relay

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"time"
)

const (
	// A fleet compares its share with the others' every balanceRounds rounds. That
	// leaves time for its last requests to show in the looks.
	balanceRounds = 3
	// shardSeparator comes between a fleet's name and a shard's number, in a holder's name.
	shardSeparator = "+"
	// pingShared is how long the answer to a ping serves all outboxes of a fleet.
	pingShared = 500 * time.Millisecond
)

// balance asks for outboxes from relays that have more. Nobody counts the relays: each
// sees who holds the leases of the outboxes that it can serve, and one that has too few asks.
func (f *Fleet) balance(ctx context.Context) {
	var members []*member
	var holders []string
	all := f.members()
	// By chance, so that two relays seldom ask for the same one.
	for _, i := range rand.Perm(len(all)) {
		if look := all[i].look(); look.Holder != "" {
			members, holders = append(members, all[i]), append(holders, fleetOf(cmp.Or(look.WantedBy, look.Holder)))
		}
	}
	wanted := outboxesToAskFor(f.holder, holders)
	if len(wanted) > 0 && !f.reachesBrokers(ctx) {
		return // It would take outboxes that work, and could not publish them.
	}
	for _, i := range wanted {
		members[i].wanted.Store(true)
	}
}

// pinger is a publisher that can tell whether its broker answers.
type pinger interface {
	Ping(ctx context.Context) error
}

// reachesBrokers reports whether all brokers answer, as far as the publisher can tell.
func (f *Fleet) reachesBrokers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	if f.brokers == nil {
		return f.pinger == nil || f.pinger.Ping(ctx) == nil
	}
	for _, err := range f.brokers.PingBrokers(ctx) {
		if err != nil {
			return false
		}
	}
	return true
}

// fleetOf returns a holder's name without the shard's number.
func fleetOf(holder string) string {
	if i := strings.LastIndex(holder, shardSeparator); i > strings.LastIndex(holder, "/") {
		return holder[:i]
	}
	return holder
}

// outboxesToAskFor takes the holder of each outbox, and returns the indexes of those
// that self should have. It takes from whoever has most, as long as that is two more
// than self has. So no outbox moves back, and a single relay keeps its own.
func outboxesToAskFor(self string, holders []string) (wanted []int) {
	held := map[string][]int{}
	for i, holder := range holders {
		held[holder] = append(held[holder], i)
	}
	for {
		most := self
		for holder := range held {
			if len(held[holder]) > len(held[most]) {
				most = holder
			}
		}
		if len(held[most]) < len(held[self])+len(wanted)+2 {
			return wanted
		}
		wanted, held[most] = append(wanted, held[most][0]), held[most][1:]
	}
}

// sharedPings lets the outboxes of a fleet share their pings of the brokers.
type sharedPings struct {
	ClusterPublisher
	// pinging has a value while the fields below are in use.
	pinging chan struct{}
	answers map[string]error
	expires time.Time
}

func (p *sharedPings) PingBrokers(ctx context.Context) map[string]error {
	select {
	case p.pinging <- struct{}{}:
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return nil
		}
		p.pinging <- struct{}{} // The ping in flight began earlier, so its time is up too.
	}
	defer func() { <-p.pinging }()
	if time.Now().After(p.expires) {
		answers := p.ClusterPublisher.PingBrokers(ctx)
		if errors.Is(ctx.Err(), context.Canceled) {
			return answers // That says nothing about the brokers.
		}
		p.answers, p.expires = answers, time.Now().Add(pingShared)
	}
	return p.answers
}
