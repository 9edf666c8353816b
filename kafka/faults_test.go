package kafka_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

// scripted is a kfake cluster with the topic "events", whose every broker is behind a proxy.
type scripted struct {
	*kfake.Cluster
	proxies []*stack.Proxy
	config  kafka.Config
}

// disguised makes kfake advertise a proxy's address.
type disguised struct {
	net.Listener
	addr net.Addr
}

func (d disguised) Addr() net.Addr { return d.addr }

func script(t *testing.T, brokers int, partitions int32, options ...kfake.Opt) *scripted {
	t.Helper()
	s := &scripted{}
	listen := func(network, _ string) (net.Listener, error) {
		listener, err := net.Listen(network, "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		proxy := testenv.Proxy(t, listener.Addr().String())
		s.proxies = append(s.proxies, proxy)
		addr, err := net.ResolveTCPAddr(network, proxy.Addr())
		return disguised{listener, addr}, err
	}
	var err error
	s.Cluster, err = kfake.NewCluster(append(options, kfake.NumBrokers(brokers), kfake.SeedTopics(partitions, "events"), kfake.ListenFn(listen))...)
	require.NoError(t, err)
	t.Cleanup(s.Close)
	s.config = at(t, s.ListenAddrs()...)
	return s
}

// observe counts the requests of one kind.
func (s *scripted) observe(key kmsg.Key, also func(kmsg.Request)) *atomic.Int64 {
	var count atomic.Int64
	s.ControlKey(key.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		if also != nil {
			also(request)
		}
		count.Add(1)
		return nil, nil, false
	})
	return &count
}

// every picks each nth request. kfake may ask about one request several times.
func every(n int) func(kmsg.Request) bool {
	var last kmsg.Request
	count := 0
	return func(request kmsg.Request) bool {
		if request != last {
			last, count = request, count+1
		}
		return count%n == 0
	}
}

func requireRetryable(t *testing.T, results []error) {
	t.Helper()
	for _, err := range results {
		require.Error(t, err)
		require.NotErrorIs(t, err, relay.ErrRejected)
		require.NotErrorIs(t, err, relay.ErrTopicUnavailable)
		require.NotErrorIs(t, err, kafka.ErrAccessDenied)
	}
}

func TestPartitionsOfABrokerShareARequestThatAllReplicasAcknowledge(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 8)
	var acks atomic.Int64
	requests := s.observe(kmsg.Produce, func(r kmsg.Request) { acks.Store(int64(r.(*kmsg.ProduceRequest).Acks)) })
	publish(t, newPublisher(t, s.config), "events", events(0, 1000, 100, 10)...)
	require.EqualValues(t, 1, requests.Load())
	require.EqualValues(t, -1, acks.Load())
}

func TestPartitionStopsAtItsFirstFailure(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	// Requests start small, and this lets them grow.
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "events", event(0, "a", 500<<10))
	// Two of these fill a batch. The second batch is refused, and the third would be taken.
	messages := events(0, 6, 1, 400<<10)
	s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicas, When: every(2)})
	results := publisher.PublishBatch(t.Context(), "events", messages)
	require.Equal(t, []error{nil, nil}, results[:2])
	requireRetryable(t, results[2:])
	require.EqualValues(t, 1+2, s.PartitionInfo("events", 0).HighWatermark)
}

func TestMovedLeaderIsFollowedWithinOneCall(t *testing.T) {
	t.Parallel()
	s := script(t, 2, 1)
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "events", event(0, "a", 1))
	require.NoError(t, s.MoveTopicPartition("events", 0, 1-s.LeaderFor("events", 0)))
	require.Equal(t, []error{nil, nil}, publisher.PublishBatch(t.Context(), "events", events(1, 2, 1, 1)))
}

func TestOrderHoldsWhileRepliesAreLostAndLeadersMove(t *testing.T) {
	t.Parallel()
	s := script(t, 3, 4)
	publisher := newPublisher(t, s.config)
	s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicas, Count: -1, When: every(5)})
	const rounds, each = 6, 60
	for round := range rounds {
		for _, proxy := range s.proxies {
			// A header's name is only in produce requests. Two lost replies outlast a call's own retry.
			proxy.DropReplyTo([]byte("ce_partitionkey"))
			proxy.DropReplyTo([]byte("ce_partitionkey"))
		}
		s.ShufflePartitionLeaders()
		publish(t, publisher, "events", events(round*each, each, 6, 100<<10)...)
	}
	for _, proxy := range s.proxies {
		proxy.Restore()
	}
	var stored int64
	for _, partition := range s.PartitionInfos("events") {
		stored += partition.HighWatermark
	}
	require.Greater(t, stored, int64(rounds*each), "no reply was lost")
	requireKeysInOrder(t, consume(t, s.config, reading("events"), nil).await(t, rounds*each))
}

func TestBrokerThatCreatesTopicsOnFirstUseDoesSoOnlyForThePublisher(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1, kfake.AllowAutoTopicCreation())
	consume(t, s.config, reading("events", "read"), nil).awaitReady(t)
	require.Nil(t, s.TopicInfo("read"))
	require.NoError(t, newPublisher(t, s.config).Publish("written", event(0, "a", 1)))
}

func TestPublisherAbandonsASilentConnectionByItself(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "events", event(0, "a", 1))

	s.proxies[0].Strand()
	began := time.Now()
	results := publisher.PublishBatch(t.Context(), "events", events(1, 2, 1, 1))
	require.Less(t, time.Since(began), 20*time.Second, "it waited for sarama's own timeout")
	requireRetryable(t, results)
	require.ErrorContains(t, results[0], "no answer within 10s")
	require.Equal(t, []error{nil, nil}, publisher.PublishBatch(t.Context(), "events", events(1, 2, 1, 1)))
}

func TestSwallowedRepliesHoldUpNeitherCancellationNorClose(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"canceled", "closed"} {
		s := script(t, 1, 1)
		publisher := newPublisher(t, s.config)
		publish(t, publisher, "events", event(0, "a", 1))
		s.proxies[0].SwallowReplies()
		arrived := s.observe(kmsg.Produce, nil)
		asked := s.observe(kmsg.Metadata, nil)

		ctx, cancel := context.WithCancel(t.Context())
		returned := make(chan []error, 1)
		go func() { returned <- publisher.PublishBatch(ctx, "events", events(1, 3, 1, 1)) }()
		testenv.Eventually(t, "the request to arrive", func() bool { return arrived.Load()+asked.Load() > 0 })
		began := time.Now()
		if how == "closed" {
			require.NoError(t, publisher.Close())
		} else {
			cancel()
		}
		results := <-returned
		cancel()
		require.Less(t, time.Since(began), 7*time.Second, "it waited for the network timeout")
		requireRetryable(t, results)
		require.ErrorContains(t, results[0], how)
	}
}

func TestOutageIsNotMistakenForDeniedAccess(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	s.proxies[0].Down()
	publisher := newPublisher(t, s.config)
	requireRetryable(t, []error{publisher.Ping(t.Context()), newPublisher(t, at(t, stack.FreeAddr())).Ping(t.Context())})
	requireRetryable(t, publisher.PublishBatch(t.Context(), "events", events(0, 2, 1, 1)))
	s.proxies[0].Restore()
	require.NoError(t, publisher.Ping(t.Context()))
}

func TestDeadBootstrapAddressIsPassedOver(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	config := at(t, stack.FreeAddr(), s.config.Brokers[0])
	require.Equal(t, []error{nil}, newPublisher(t, config).PublishBatch(t.Context(), "events", events(0, 1, 1, 1)))
	consume(t, config, reading("events"), nil).await(t, 1)
}

func TestSourceRidesOutOutagesQuietly(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 2)
	publisher := newPublisher(t, s.config)
	config := s.config
	logger, logs := testenv.Logger(t)
	config.Logger = logger

	s.proxies[0].Down()
	source := consume(t, config, reading("events"), nil)
	testenv.Eventually(t, "a complaint", func() bool { return logs.Count("level=WARN") > 0 })
	require.ErrorContains(t, source.Ready(), "reach Kafka")
	s.proxies[0].Restore()
	publish(t, publisher, "events", events(0, 10, 5, 1)...)
	source.await(t, 10)
	source.awaitReady(t)

	s.proxies[0].Down()
	testenv.Eventually(t, "the outage to show", func() bool { return source.Ready() != nil })
	s.proxies[0].Restore()
	publish(t, publisher, "events", events(10, 10, 5, 1)...)
	requireKeysInOrder(t, source.await(t, 20))
	source.awaitReady(t)
	require.LessOrEqual(t, logs.Count("level=WARN"), 3)
}

func TestSourceShowsSilentConnectionsAndReplacesThem(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	source := consume(t, s.config, reading("events"), nil)
	publish(t, newPublisher(t, s.config), "events", event(0, "a", 1))
	source.await(t, 1)

	s.proxies[0].Strand()
	publish(t, newPublisher(t, s.config), "events", event(1, "a", 1))
	testenv.Eventually(t, "the stall to show", func() bool { return source.Ready() != nil })
	source.await(t, 2)
}

func TestSourceStopsInTimeThoughTheBrokerIsSilent(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	source := consume(t, s.config, reading("events"), nil)
	publish(t, newPublisher(t, s.config), "events", event(0, "a", 1))
	source.await(t, 1)

	s.proxies[0].Blackhole()
	began := time.Now()
	require.NoError(t, source.stop())
	// The bound is 8 seconds, and sarama's own timeout 20.
	require.Less(t, time.Since(began), 15*time.Second)
	require.ErrorContains(t, source.Ready(), "not running")
}

func TestSilentBrokerDoesNotDelayAnothersPartitions(t *testing.T) {
	t.Parallel()
	s := script(t, 2, 2)
	require.NoError(t, s.MoveTopicPartition("events", 0, 0))
	require.NoError(t, s.MoveTopicPartition("events", 1, 1))
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "events", events(0, 20, 20, 1)...)

	// With neither answering, only a publisher that waits for neither sends to both.
	s.proxies[0].SwallowReplies()
	s.proxies[1].SwallowReplies()
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
	defer cancel()
	var arrived atomic.Int64
	s.observe(kmsg.Produce, func(kmsg.Request) {
		if arrived.Add(1) == 2 {
			cancel()
		}
	})
	requireRetryable(t, publisher.PublishBatch(ctx, "events", events(20, 20, 20, 1)))
	require.EqualValues(t, 2, arrived.Load())
}
