// Package conformance tests pgonce's promises on a broker, through any
// Watermill publisher and subscriber.
//
// Each scenario runs a real outbox, relay and inbox on a topic and a
// PostgreSQL schema of its own, and injects one kind of fault. It passes if
// every committed event took effect once, intact and in its key's order, and
// no other did.
//
// Everything runs in the test's process. A killed consumer is one that stops
// at a chosen message, answers nothing from then on, and has its subscriber closed.
package conformance

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/inbox"
)

// Broker is what the suite needs of a broker. Its functions are called
// concurrently. Topics and groups are named with lower-case letters, digits
// and underscores.
type Broker struct {
	// CreateTopic creates a topic whose messages are kept from then on for the
	// group of the same name. Give it several partitions where the broker has
	// them. Removing it is left to the caller.
	CreateTopic func(ctx context.Context, topic string) error
	// NewPublisher returns a publisher, which the suite closes.
	NewPublisher func() (message.Publisher, error)
	// NewSubscriber returns a new member of a group, which the suite closes.
	NewSubscriber func(group string) (message.Subscriber, error)
	// NewSource replaces NewSubscriber for a broker that has an inbox.Source.
	NewSource func(topic string) (inbox.Source, error)
	// Restart kills the broker, starts it on the same data and address, and
	// returns when it is up. No other scenario of the same Run is under way.
	Restart func(ctx context.Context) error
	// Tombstones says that a nil payload arrives as nil, and an empty one as
	// empty. It adds the scenario that tests this.
	Tombstones bool
}

func (b Broker) check() error {
	switch {
	case b.CreateTopic == nil || b.NewPublisher == nil:
		return errors.New("conformance: set Broker.CreateTopic and Broker.NewPublisher")
	case (b.NewSubscriber == nil) == (b.NewSource == nil):
		return errors.New("conformance: set one of Broker.NewSubscriber and Broker.NewSource")
	}
	return nil
}

// Run runs each scenario as a subtest. It creates and drops schemas in the
// database at databaseURL, and opens up to 42 connections. A scenario fails
// after waiting two minutes for its events. The Broker's own calls, and Close,
// are bounded only by the test's timeout.
func Run(t *testing.T, databaseURL string, broker Broker) {
	t.Helper()
	if err := broker.check(); err != nil {
		t.Fatal(err)
	}
	if broker.Restart == nil {
		t.Fatal("conformance: set Broker.Restart")
	}
	run := func(name string, play scenario) {
		t.Run(name, func(t *testing.T) {
			if err := play.on(t.Context(), databaseURL, broker); err != nil {
				t.Fatal(err)
			}
		})
	}
	// They mostly wait, so -parallel should not hold them to the number of cores.
	var running sync.WaitGroup
	for name, play := range scenarios {
		running.Go(func() { run(name, play) })
	}
	if broker.Tombstones {
		running.Go(func() { run("Tombstones", tombstones) })
	}
	running.Wait()
	run("BrokerRestart", brokerRestart)
}

// Benchmark reports, in a sub-benchmark, the events per second from the commit
// of a backlog to its last effect. Events have 256 bytes and 256 keys, and each
// is applied in a transaction of its own. Broker.Restart is not needed.
func Benchmark(b *testing.B, databaseURL string, broker Broker) {
	b.Helper()
	if err := broker.check(); err != nil {
		b.Fatal(err)
	}
	b.Run("EndToEnd", func(b *testing.B) {
		play := scenario(func(w *world) error { return drainBacklog(b, w) })
		if err := play.on(b.Context(), databaseURL, broker); err != nil {
			b.Fatal(err)
		}
	})
}

func drainBacklog(b *testing.B, w *world) error {
	const keys = 256
	w.padding = make([]byte, 256)
	w.startRelay(nil)
	w.startConsumer(nil)
	w.commit(w.rounds(keys, 1))
	w.awaitEffects()
	w.commit(w.rounds(keys, (b.N+keys-1)/keys))
	b.ResetTimer()
	events := len(w.committed) - keys
	w.await("the backlog to be applied", func() bool { return w.handled.Load() >= int64(len(w.committed)) })
	b.StopTimer()
	b.ReportMetric(float64(events)/b.Elapsed().Seconds(), "events/s")
	w.awaitEffects()
	return w.err()
}
