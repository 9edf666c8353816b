package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	firstPublished = report.Metric{Name: "until the first is published", Unit: "s"}
	slowestHealthy = report.Metric{Name: "slowest event of a healthy partition", Unit: "ms"}
	usualHealthy   = report.Metric{Name: "median event of a healthy partition", Unit: "ms"}
)

func cutOffMeasure() measure {
	troubles := tenfold(10_000, "events waiting")
	return measure{
		name: "contained-lease", rounds: 1, budget: 40 * time.Second,
		title: "Contained: the active relay is cut off from Kafka",
		method: "The active relay's connections to a broker of its own go silent, while the standby's work. Events are then committed. " +
			"The clock runs from the cut until a Kafka consumer has the first of them. The cut ends after 30 seconds.",
		targets: limitsOn(troubles, firstPublished, 20),
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			var proxy *stack.Proxy
			cluster, err := stack.StartKafka(ctx, stack.KafkaOptions{Advertise: func(_ int, addr string) (_ string, err error) {
				if proxy, err = s.newProxy(addr); err != nil {
					return "", err
				}
				return proxy.Addr(), nil
			}})
			if err != nil {
				return nil, err
			}
			s.onExit(func(context.Context) error { return cluster.Close() })
			return contestantsOf(troubles, func(events int) round { return cutOff(cluster, proxy, s.size(events)) }), nil
		},
	}
}

func (s *scope) newProxy(target string) (*stack.Proxy, error) {
	proxy, err := stack.StartProxy(target)
	if err == nil {
		s.onExit(func(context.Context) error { return proxy.Close() })
	}
	return proxy, err
}

// cutOff has the active relay alone reach the cluster through proxy.
func cutOff(cluster *stack.Kafka, proxy *stack.Proxy, events int) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		if err := s.useCluster(cluster.DirectBrokers()); err != nil {
			return nil, err
		}
		l, err := s.newLive(ctx, func(_ context.Context, _ *scope, at site) (carrier, error) {
			c, err := relayAt(at)
			c.brokers, c.ownProcess = cluster.Brokers(), true
			return c, err
		}, atKafka, 1+events)
		if err != nil {
			return nil, err
		}
		if err := s.startStandby(ctx, l.site); err != nil {
			return nil, err
		}
		proxy.Blackhole()
		defer proxy.Restore()
		// With this, a standby that never takes over is a miss with a figure, and no long wait.
		defer time.AfterFunc(30*time.Second, proxy.Restore).Stop()
		cut := time.Now()
		if _, err := l.db.Exec(ctx, l.seedStatement(l.carrier, keyCount), 1, events); err != nil {
			return nil, err
		}
		if err := l.await(ctx, l.events); err != nil {
			return nil, err
		}
		arrived, err := l.arrivals(ctx)
		if err != nil {
			return nil, err
		}
		return []reading{{firstPublished, slices.MinFunc(arrived[1:], time.Time.Compare).Sub(cut).Seconds()}}, nil
	}
}

// fakeCluster is kfake with a proxy before each of three brokers.
type fakeCluster struct {
	*kfake.Cluster
	proxies []*stack.Proxy
}

// proxiedListener makes kfake send its clients to the proxy.
type proxiedListener struct {
	net.Listener
	proxy *stack.Proxy
}

func (l proxiedListener) Addr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(l.proxy.Addr()))
}

// useFakeCluster starts a fakeCluster, and makes the scope work on it.
func (s *scope) useFakeCluster(ctx context.Context) (c *fakeCluster, err error) {
	c = new(fakeCluster)
	c.Cluster, err = kfake.NewCluster(kfake.NumBrokers(3), kfake.ListenFn(func(network, address string) (net.Listener, error) {
		listener, err := new(net.ListenConfig).Listen(ctx, network, address)
		if err != nil {
			return nil, err
		}
		proxy, err := s.newProxy(listener.Addr().String())
		if err != nil {
			return nil, errors.Join(err, listener.Close())
		}
		c.proxies = append(c.proxies, proxy)
		return proxiedListener{listener, proxy}, nil
	}))
	if err != nil {
		return nil, err
	}
	s.onExit(func(context.Context) error { c.Close(); return nil })
	return c, s.useCluster(c.ListenAddrs())
}

// sickness makes some partitions of a topic take no records, until cure is called.
type sickness func(c *fakeCluster, topic string) (sick func(partition int32) bool, cure func())

func silentBroker(c *fakeCluster, topic string) (func(int32) bool, func()) {
	const broker = 1
	c.proxies[broker].Blackhole()
	return func(partition int32) bool { return c.LeaderFor(topic, partition) == broker }, c.proxies[broker].Restore
}

func tooFewReplicas(c *fakeCluster, topic string) (func(int32) bool, func()) {
	const sick = 0
	fault := c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: topic, Partitions: []int32{sick}, Err: kerr.NotEnoughReplicas, Count: -1})
	return func(partition int32) bool { return partition == sick }, func() { fault.Remove() }
}

func sickBrokerMeasure() measure {
	silent, short := tenfold(1000, "events/s, one broker silent"), tenfold(1000, "events/s, one partition short of replicas")
	return measure{
		name: "contained-broker", rounds: 1, budget: 60 * time.Second,
		title: "Contained: one broker or partition takes nothing",
		method: "On kfake, with three brokers and four partitions on each. The silence lasts 25 seconds at 1,000 events a second, and the other faults 6. " +
			"Events are timed from their commit to a Kafka consumer. Once the fault is lifted, those of the other partitions must arrive too.",
		targets: limitsOn(slices.Concat(silent, short), slowestHealthy, 1000),
		prepare: func(context.Context, *scope) ([]contestant, error) {
			const brief, long = 6 * time.Second, 25 * time.Second
			lasting := func(window time.Duration, fault sickness) func(int) round {
				return func(rate int) round { return besideSickness(schedule{rate: rate, window: window}, fault) }
			}
			return slices.Concat(
				contestantsOf(silent[:1], lasting(brief, silentBroker)),
				contestantsOf(silent[1:], lasting(long, silentBroker)),
				contestantsOf(short, lasting(brief, tooFewReplicas))), nil
		},
	}
}

func besideSickness(sc schedule, fault sickness) round {
	// The fault outlasts the load by more than the target, so that the cure helps no event to meet it.
	const leadIn, afterwards = 100, 1200 * time.Millisecond
	return func(ctx context.Context, s *scope) ([]reading, error) {
		cluster, err := s.useFakeCluster(ctx)
		if err != nil {
			return nil, err
		}
		spreadOut := func(ctx context.Context, s *scope, at site) (carrier, error) {
			for partition := range int32(partitions) {
				if err := cluster.MoveTopicPartition(at.topic, partition, partition%3); err != nil {
					return nil, err
				}
			}
			return newRelay(ctx, s, at)
		}
		l, err := s.newLive(ctx, spreadOut, atKafka, leadIn+sc.events(s.window(sc.window)))
		if err != nil {
			return nil, err
		}
		// After the lead-in, the relay and the consumer are connected to every broker.
		if err := errors.Join(schedule{rate: 1000}.send(ctx, 1, leadIn, l.send), l.await(ctx, leadIn), l.db.fillPool(ctx)); err != nil {
			return nil, err
		}
		var sick func(int32) bool
		err = s.timed(ctx, func() error {
			var cure func()
			sick, cure = fault(cluster, l.topic)
			defer cure()
			return errors.Join(sc.send(ctx, leadIn, l.events, l.send), sleep(ctx, afterwards))
		})
		if err != nil {
			return nil, err
		}
		delays, err := l.delays(ctx)
		if err != nil {
			return nil, err
		}
		var healthy []float64
		for id := leadIn; id < l.events; id++ {
			if !sick(l.partitions[id]) {
				healthy = append(healthy, delays[id])
			} else if delays[id] < milliseconds(afterwards) {
				return nil, fmt.Errorf("the fault did not hold: event %d reached partition %d during it", id, l.partitions[id])
			}
		}
		return []reading{{slowestHealthy, report.Quantile(healthy, 1)}, {usualHealthy, report.Quantile(healthy, 0.5)}}, nil
	}
}
