package kafka_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

// gate is a kfake broker with the topic "events", behind limits that kfake lacks. Zero is no limit.
type gate struct {
	*kfake.Cluster
	net.Listener
	config kafka.Config

	maxRequest, bytesPerSecond atomic.Int64
	// hangUps counts the requests over maxRequest, and largest is the largest of the others.
	hangUps, largest atomic.Int64
}

func newGate(t *testing.T, partitions int32) *gate {
	t.Helper()
	g := &gate{}
	var err error
	g.Cluster, err = kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(partitions, "events"),
		kfake.ListenFn(func(network, _ string) (_ net.Listener, err error) {
			g.Listener, err = net.Listen(network, "127.0.0.1:0")
			return gateListener{g.Listener, g}, err
		}))
	require.NoError(t, err)
	t.Cleanup(g.Cluster.Close)
	g.config = at(t, g.ListenAddrs()...)
	return g
}

func (g *gate) stored() (records int) {
	for _, partition := range g.PartitionInfos("events") {
		records += int(partition.HighWatermark)
	}
	return records
}

type gateListener struct {
	net.Listener
	gate *gate
}

func (l gateListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &gatedConn{Conn: conn, gate: l.gate}, err
}

// gatedConn takes in each request whole and only then delays it, as a link with
// large buffers does. So the sender sees no progress while it waits.
type gatedConn struct {
	net.Conn
	gate    *gate
	request bytes.Buffer
}

func (c *gatedConn) Read(p []byte) (int, error) {
	if c.request.Len() == 0 {
		if _, err := io.CopyN(&c.request, c.Conn, 4); err != nil {
			return 0, err
		}
		size := int64(binary.BigEndian.Uint32(c.request.Bytes()))
		if limit := c.gate.maxRequest.Load(); limit > 0 && size > limit {
			c.gate.hangUps.Add(1)
			return 0, errors.Join(io.EOF, c.Close())
		}
		if _, err := io.CopyN(&c.request, c.Conn, size); err != nil {
			return 0, err
		}
		c.gate.largest.Store(max(c.gate.largest.Load(), size))
		if rate := c.gate.bytesPerSecond.Load(); rate > 0 {
			<-time.After(time.Duration(size) * time.Second / time.Duration(rate))
		}
	}
	return c.request.Read(p)
}

// drain calls PublishBatch as the relay does, with limit for each call. Every call
// must get something acknowledged, and may leave the rest only for lack of time.
func drain(t *testing.T, publisher *kafka.Publisher, topic string, limit time.Duration, messages []*message.Message) (lastExcuse error) {
	t.Helper()
	for len(messages) > 0 {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		results := publisher.PublishBatch(ctx, topic, messages)
		cancel()
		var left []*message.Message
		for i, err := range results {
			if err != nil {
				require.ErrorIs(t, err, pace.ErrBusy)
				left, lastExcuse = append(left, messages[i]), err
			}
		}
		require.Less(t, len(left), len(messages), "a call made no progress: %v", lastExcuse)
		messages = left
	}
	return lastExcuse
}

func TestThrottleTimeHoldsBackEveryConnectionButNoPing(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	s.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		response := produceResponse(request, kmsg.ProduceResponseTopicPartition{})
		response.ThrottleMillis = int32(time.Hour.Milliseconds())
		return response, nil, true
	})
	var logs *testenv.Logs
	s.config.Logger, logs = testenv.Logger(t)
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "events", event(0, "a", 1))
	require.Contains(t, logs.String(), "raise the client's produce quota")
	require.NoError(t, publisher.Ping(t.Context()))

	testenv.Eventually(t, "a call to wait for the throttle", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		err := publisher.PublishBatch(ctx, "events", events(1, 1, 1, 1))[0]
		require.Error(t, err)
		require.Error(t, ctx.Err(), "a caller that retries at once would spin")
		return errors.Is(err, pace.ErrBusy)
	})
	require.Zero(t, s.PartitionInfo("events", 0).HighWatermark)
}

func produceResponse(request kmsg.Request, partition kmsg.ProduceResponseTopicPartition) *kmsg.ProduceResponse {
	return &kmsg.ProduceResponse{Version: request.GetVersion(), Topics: []kmsg.ProduceResponseTopic{
		{Topic: "events", Partitions: []kmsg.ProduceResponseTopicPartition{partition}},
	}}
}

func TestNarrowLinkGivesProgressInEveryCallAndNoDuplicate(t *testing.T) {
	t.Parallel()
	g := newGate(t, 3)
	g.bytesPerSecond.Store(100 << 10)
	// In one request these would take 12 seconds.
	const n = 1200
	require.ErrorContains(t, drain(t, newPublisher(t, g.config), "events", 11*time.Second, events(0, n, 30, 950)), "is slow")
	require.Equal(t, n, g.stored())
	requireKeysInOrder(t, consume(t, g.config, reading("events"), nil).await(t, n))
}

func TestOneLargeEventGetsTheTimeThatANarrowLinkNeeds(t *testing.T) {
	t.Parallel()
	g := newGate(t, 1)
	g.bytesPerSecond.Store(80 << 10)
	require.NoError(t, newPublisher(t, g.config).Publish("events", event(0, "a", 900<<10)))
	require.Equal(t, 1, g.stored())
}

func TestRequestsShrinkToABrokersLimitAndGrowBack(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]int64{"Event Hubs": 1_046_528, "far stricter": 50_000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := newGate(t, 8)
			g.maxRequest.Store(limit)
			publisher := newPublisher(t, g.config)
			const n = 4000
			require.NoError(t, errors.Join(publisher.PublishBatch(t.Context(), "events", events(0, n, 50, 1000))...))
			require.Equal(t, n, g.stored())
			require.Positive(t, g.hangUps.Load())
			require.Less(t, g.hangUps.Load(), int64(10), "the limit is not remembered")
			source := consume(t, g.config, reading("events"), nil)
			requireKeysInOrder(t, source.await(t, n))
			require.NoError(t, source.stop())

			g.maxRequest.Store(0)
			testenv.Eventually(t, "a request over the old limit", func() bool {
				publish(t, publisher, "events", events(0, 50, 50, int(limit/40))...)
				return g.largest.Load() > limit || !pace.Sleep(t.Context(), time.Second)
			})
		})
	}
}

func TestEventOverABrokersLimitWaitsAloneUnlessTheLimitIsGiven(t *testing.T) {
	t.Parallel()
	for name, given := range map[string]int{"unknown": 0, "given": 100_000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := newGate(t, 1)
			g.maxRequest.Store(100_000)
			config := g.config
			config.MaxRequestBytes = given
			publisher, messages := newPublisher(t, config), events(0, 300, 3, 1000)
			messages[100].Payload = make([]byte, 150_000)

			var withheld []*message.Message
			for i, err := range publisher.PublishBatch(t.Context(), "events", messages) {
				if i < 100 || i%3 != 1 {
					require.NoError(t, err, "event %d", i)
					continue
				}
				require.Error(t, err, "event %d", i)
				require.Equal(t, i == 100 && given > 0, errors.Is(err, relay.ErrRejected), "event %d: %v", i, err)
				if i == 100 {
					require.ErrorContains(t, err, "KAFKA_MAX_REQUEST_BYTES")
				}
				withheld = append(withheld, messages[i])
			}
			require.Equal(t, given == 0, g.hangUps.Load() > 0)

			g.maxRequest.Store(0)
			publish(t, newPublisher(t, g.config), "events", withheld...)
			require.Equal(t, 300, g.stored())
			requireKeysInOrder(t, consume(t, g.config, reading("events"), nil).await(t, 300))
		})
	}
}

func TestBrokerThatHangsUpOnEveryWriteParksNothing(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 2)
	s.ControlKey(kmsg.Produce.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		return nil, io.EOF, true
	})
	publisher := newPublisher(t, s.config)
	requireRetryable(t, publisher.PublishBatch(t.Context(), "events", events(0, 3, 3, 500<<10)))
	requireRetryable(t, publisher.PublishBatch(t.Context(), "events", events(0, 1000, 1000, 10)))
}

func TestBrokersOwnWordsArePassedOn(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1)
	publisher := newPublisher(t, s.config)
	for _, refusal := range []*kerr.Error{kerr.PolicyViolation, kerr.InvalidRecord, kerr.MessageTooLarge, kerr.TopicAuthorizationFailed} {
		s.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
			return produceResponse(request, kmsg.ProduceResponseTopicPartition{
				ErrorCode: refusal.Code, ErrorMessage: new("the plan is used up\x1b[2J"),
				ErrorRecords: []kmsg.ProduceResponseTopicPartitionErrorRecord{{ErrorMessage: new("no schema fits")}},
			}), nil, true
		})
		err := publisher.PublishBatch(t.Context(), "events", events(0, 1, 1, 1))[0]
		require.ErrorContains(t, err, "the plan is used up")
		require.ErrorContains(t, err, "no schema fits")
		require.NotContains(t, err.Error(), "\x1b")
	}
}

func TestTooManyConnectionsIsAnOutage(t *testing.T) {
	t.Parallel()
	requireOutage := func(t *testing.T, config kafka.Config, want string) {
		publisher := newPublisher(t, config)
		errs := append(publisher.PublishBatch(t.Context(), "events", events(0, 1, 1, 1)),
			publisher.Ping(t.Context()), kafka.EnsureTopics(t.Context(), config, 1, "events"))
		requireRetryable(t, errs)
		for _, err := range errs {
			require.ErrorContains(t, err, want)
		}
	}
	for want, answer := range map[string]func(*kmsg.SASLAuthenticateResponse) error{
		"limits on connections": func(*kmsg.SASLAuthenticateResponse) error { return io.EOF },
		"Too many connects": func(response *kmsg.SASLAuthenticateResponse) error {
			response.ErrorCode, response.ErrorMessage = kerr.SaslAuthenticationFailed.Code, new("[446c81dc]: Too many connects")
			return nil
		},
	} {
		t.Run("during SASL: "+want, func(t *testing.T) {
			s := script(t, 1, 1, kfake.EnableSASL(), kfake.Superuser("PLAIN", "alice", password))
			s.ControlKey(kmsg.SASLAuthenticate.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
				s.KeepControl()
				response := &kmsg.SASLAuthenticateResponse{Version: request.GetVersion()}
				return response, answer(response), true
			})
			s.config.SASL = kafka.SASL{Mechanism: "PLAIN", Username: "alice", Password: password}
			requireOutage(t, s.config, want)
		})
	}
	t.Run("during TLS", func(t *testing.T) {
		full := &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, errors.New("full") }}
		config := script(t, 1, 1, kfake.TLS(full)).config
		config.TLS.Enabled = true
		requireOutage(t, config, "internal error")
	})
}

func TestEachCodecReachesApacheKafkaAndItsConsumers(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t)
	for _, codec := range []string{"gzip", "snappy", "LZ4", "zstd"} {
		config, topic := shared(t), testenv.TopicName(t)
		config.Compression = codec
		// Only compressed do the events fit.
		require.NoError(t, stack.CreateTopic(t.Context(), config.Brokers, topic, 1, map[string]string{"max.message.bytes": "20000"}))
		require.NoError(t, newPublisher(t, config).Publish(topic, events(0, 5, 1, 100_000)...), codec)
		require.Equal(t, "100000\n", kcat(t, "", "-C", "-t", topic, "-o", "4", "-c", "1", "-f", "%S\n"), codec)
	}
}
