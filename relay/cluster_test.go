package relay_test

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// cluster is a simulated Kafka of three brokers. Its topic "t" has six partitions,
// and partition p is led by broker p % 3. Each broker is behind a proxy, which
// only the relays go through.
type cluster struct {
	*kfake.Cluster
	proxies []*stack.Proxy
}

// disguised makes kfake advertise a proxy's address.
type disguised struct {
	net.Listener
	addr net.Addr
}

func (d disguised) Addr() net.Addr { return d.addr }

func newCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{}
	listen := func(network, _ string) (net.Listener, error) {
		listener, err := net.Listen(network, "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		proxy := testenv.Proxy(t, listener.Addr().String())
		c.proxies = append(c.proxies, proxy)
		addr, err := net.ResolveTCPAddr(network, proxy.Addr())
		return disguised{listener, addr}, err
	}
	var err error
	c.Cluster, err = kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(6, "t"), kfake.ListenFn(listen))
	require.NoError(t, err)
	t.Cleanup(c.Close)
	for partition := range int32(6) {
		require.NoError(t, c.MoveTopicPartition("t", partition, partition%3))
	}
	return c
}

func (c *cluster) each(fault func(*stack.Proxy)) {
	for _, proxy := range c.proxies {
		fault(proxy)
	}
}

// stored counts the records in some partitions of a topic, or in all.
func (c *cluster) stored(topic string, partitions ...int32) (records int) {
	for _, info := range c.PartitionInfos(topic) {
		if len(partitions) == 0 || slices.Contains(partitions, info.Partition) {
			records += int(info.HighWatermark)
		}
	}
	return records
}

func (r *rig) startOn(c *cluster, name string) running {
	r.Helper()
	return r.startWith(r.pool, batchPublisher(r.T, c.ListenAddrs()), relay.Config{Name: name})
}

func TestContainedPartitionsThatFailHoldNoOthers(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		healthy []int32
		cause   string
		fault   func(*cluster) (mend func())
	}{
		"a silent broker": {[]int32{0, 1, 3, 4}, "no answer", func(c *cluster) func() {
			c.proxies[2].Blackhole()
			return c.proxies[2].Restore
		}},
		"too few replicas": {[]int32{0, 1, 3, 4, 5}, "replicas", func(c *cluster) func() {
			return c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Partitions: []int32{2}, Err: kerr.NotEnoughReplicas, Count: -1}).Remove
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, c := newRig(t), newCluster(t)
			publisher := batchPublisher(t, c.ListenAddrs())
			_, partitionOf, err := publisher.(relay.ClusterPublisher).Partitions(t.Context(), "t")
			require.NoError(t, err)
			rl := r.startWith(r.pool, publisher, relay.Config{})

			// There are more keys than a sender remembers, and more events than the window holds.
			names, committed, healthy := series("k", 6000, 30_000), 0, 0
			commit := func(n int) {
				for _, name := range names[committed : committed+n] {
					if slices.Contains(tc.healthy, int32(partitionOf(named("t", name).Key))) {
						healthy++
					}
				}
				r.commit(names[committed : committed+n]...)
				committed += n
				testenv.Eventually(t, "the healthy partitions", func() bool { return c.stored("t", tc.healthy...) >= healthy })
			}
			commit(100)
			r.awaitStored()

			mend := tc.fault(c)
			for range 5 {
				commit(20)
			}
			require.Zero(t, r.count(anyAside), "the healthy partitions waited until the relay gave the others up")
			commit(25_000)
			r.awaitUnready(rl, "partition unavailable")
			r.awaitStatus("the partition", func(s admin.Status) bool {
				return slices.ContainsFunc(s.RelayTrouble, func(t admin.RelayTrouble) bool {
					return t.Topic == "t" && t.Partition != nil && *t.Partition == 2 && t.Broker == c.proxies[2].Addr() && strings.Contains(t.Error, tc.cause)
				})
			})
			r.awaitStatus("the partition in its verdict", func(s admin.Status) bool {
				return slices.ContainsFunc(s.Verdict.Problems, func(p admin.Problem) bool { return strings.Contains(p.Summary, "partition 2 of topic t") })
			})
			for range 5 {
				commit(20)
				require.ErrorIs(t, rl.Ready(), relay.ErrPartitionUnavailable)
			}
			require.Equal(t, healthy, c.stored("t", tc.healthy...), "an event of a healthy partition was sent twice")
			require.Zero(t, r.count(fmt.Sprint("{s}.outbox_published WHERE late AND position > ", committed-100)), "an event of a healthy partition was set aside")

			mend()
			for committed < len(names) {
				commit(100)
			}
			r.watch(c.ListenAddrs(), "t")
			r.await(names...)
			r.awaitCount(0, anyAside)
			r.awaitReady(rl)
			r.awaitStatus("no trouble", troubles(0))
		})
	}
}

func TestOrderedWhileLeadersMoveAndPartitionsFailInTurn(t *testing.T) {
	t.Parallel()
	r, c := newRig(t), newCluster(t)
	r.startOn(c, "only")
	var names []string
	commit := func(n int) {
		for range n {
			names = append(names, fmt.Sprintf("k%d-%d", len(names)%50, len(names)))
		}
		r.commit(names[len(names)-n:]...)
	}
	for round, partitions := range [][]int32{{0, 1, 2, 3}, {2, 3, 4, 5}} {
		fault := c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Partitions: partitions, Err: kerr.NotEnoughReplicas, Count: -1})
		c.proxies[round].DropReplyTo([]byte("ce_partitionkey"))
		commit(15_000) // What fails fills several pages, so new events arrive in the middle of a pass.
		r.awaitStored()
		c.ShufflePartitionLeaders()
		fault.Remove()
		testenv.Eventually(t, "the partitions to catch up", func() bool {
			commit(50)
			return r.count(anyAside) < 1000
		})
	}
	r.awaitStored()
	r.awaitCount(0, anyAside)
	c.each((*stack.Proxy).Restore)
	r.watch(c.ListenAddrs(), "t")
	r.await(names...)
}

func TestContainedStandbyTakesOverFromARelayThatIsCutOff(t *testing.T) {
	t.Parallel()
	for name, cut := range map[string]int{"from every broker": 3, "from one": 1} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// Two clusters stand for one, as each of the two relays sees it.
			r, near, far := newRig(t), newCluster(t), newCluster(t)
			first := r.startOn(near, "first")
			testenv.Eventually(t, "the lease", first.Active)
			second := r.startOn(far, "second")
			r.awaitReady(second)

			for _, proxy := range near.proxies[:cut] {
				proxy.Blackhole()
			}
			r.commit(series("k", 100, 100)...)
			testenv.Eventually(t, "the standby to publish", func() bool { return far.stored("t", 0) > 0 })
			r.awaitStored()
			r.awaitCount(0, anyAside)
			require.GreaterOrEqual(t, near.stored("t")+far.stored("t"), 100)
			testenv.Eventually(t, "the first to stand down", func() bool { return !first.Active() })
			require.Equal(t, 1, second.logs.Count("reaches fewer brokers"))
			r.awaitStatus("no trouble", troubles(0))
		})
	}
}

func TestContainedLeaseStaysWhileNobodyReachesKafka(t *testing.T) {
	t.Parallel()
	r, c := newRig(t), newCluster(t)
	first := r.startOn(c, "first")
	r.commit("a1")
	r.awaitStored()
	r.awaitReady(r.startOn(c, "second"))

	c.each((*stack.Proxy).Down)
	r.commit("a2")
	s := r.awaitStatus("an outage that is long enough for a takeover", func(s admin.Status) bool {
		return len(s.RelayTrouble) > 3 && s.RelayTrouble[0].Seconds > 10
	})
	for _, trouble := range s.RelayTrouble[:3] {
		require.Contains(t, c.ListenAddrs(), trouble.Broker)
		require.Empty(t, trouble.Topic)
	}
	c.each((*stack.Proxy).Restore)
	r.awaitStatus("no trouble", troubles(0))
	r.awaitCount(0, anyAside)
	require.Equal(t, 2, c.stored("t"))
	require.True(t, first.Active())
	require.Equal(t, 1, r.count("{s}.outbox_cursor WHERE term = 1"))
}

// generate enqueues n events. Its arguments are SQL expressions of the event's number i.
func (r *rig) generate(n int, topic, key, payload string) {
	r.Helper()
	r.exec(fmt.Sprintf(`INSERT INTO {s}.outbox (id, source, topic, type, key, biz_id, occurrence, payload)
		SELECT gen_random_uuid(), 's', %s, 'x', %s, '', '', convert_to(%s, 'UTF8') FROM generate_series(1, %d) AS i`, topic, key, payload, n))
}

func TestContainedOversizedEventsCostNoRequestEach(t *testing.T) {
	t.Parallel()
	const n = 10_000
	r, c := newRig(t), newCluster(t)
	require.NoError(t, c.CreateTopic("small", 3, map[string]string{"max.message.bytes": "2000"}))
	requests := c.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Observe: true, Count: -1})
	r.generate(n, "'small'", "i", "CASE WHEN i % 100 = 0 THEN 'good' ELSE repeat('x', 2000 + i % 7) END")
	r.startOn(c, "only")
	r.awaitCount(n-n/100, parked+" AND reason LIKE '%max.message.bytes%'")
	r.awaitStored()
	require.Equal(t, n/100, c.stored("small"))
	require.Less(t, requests.Hits(), n/10)

	// Good events do not queue in outbox_aside behind them all, but their own keys' do.
	r.generate(200, "'small'", "CASE WHEN i < 100 THEN i ELSE -i END", "'good'")
	r.awaitStored()
	require.Equal(t, n/100+101, c.stored("small"))
	require.Equal(t, n-n/100+99, r.count(anyAside))
	require.Zero(t, r.count(fmt.Sprint("{s}.outbox_published WHERE late AND position > ", n)))
}
