package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// replying returns a kfake broker with the topic "events", whose replies go through write.
func replying(t *testing.T, partitions int32, write func(to net.Conn, reply []byte) (int, error)) kafka.Config {
	t.Helper()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(partitions, "events"),
		kfake.ListenFn(func(network, _ string) (net.Listener, error) {
			listener, err := net.Listen(network, "127.0.0.1:0")
			return replyListener{listener, write}, err
		}))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return at(t, cluster.ListenAddrs()...)
}

type replyListener struct {
	net.Listener
	write func(net.Conn, []byte) (int, error)
}

func (l replyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return replyConn{conn, l.write}, err
}

type replyConn struct {
	net.Conn
	write func(net.Conn, []byte) (int, error)
}

func (c replyConn) Write(reply []byte) (int, error) { return c.write(c.Conn, reply) }

func TestFetchQuotaSlowsTheSourceAndDuplicatesNothing(t *testing.T) {
	t.Parallel()
	testenv.NeedApacheKafka(t)
	// Kafka lets ten seconds' worth pass at once. This is twenty.
	const quota, n = 1 << 20, 2000
	config, topic := shared(t), testenv.Topic(t, 12)
	publish(t, newPublisher(t, config), topic, events(0, n, 100, 10<<10)...)
	config.ClientID = testenv.Name()
	admin := newAdmin(t, config.Brokers)
	client := []sarama.QuotaEntityComponent{{EntityType: sarama.QuotaEntityClientID, MatchType: sarama.QuotaMatchExact, Name: config.ClientID}}
	require.NoError(t, admin.AlterClientQuotas(client, sarama.ClientQuotasOp{Key: "consumer_byte_rate", Value: quota}, false))
	t.Cleanup(func() {
		require.NoError(t, admin.AlterClientQuotas(client, sarama.ClientQuotasOp{Key: "consumer_byte_rate", Remove: true}, false))
	})
	testenv.Eventually(t, "the quota to apply", func() bool {
		quotas, err := admin.DescribeClientQuotas([]sarama.QuotaFilterComponent{
			{EntityType: sarama.QuotaEntityClientID, MatchType: sarama.QuotaMatchExact, Match: config.ClientID},
		}, true)
		return err == nil && len(quotas) == 1
	})

	began := time.Now()
	s := consume(t, config, reading(topic), nil)
	requireKeysInOrder(t, s.await(t, n))
	require.Greater(t, time.Since(began), 5*time.Second, "the quota never held it back")
	require.Len(t, s.all(), n)
}

func TestFetchesShrinkToWhatABrokerWillSend(t *testing.T) {
	t.Parallel()
	var hangUps atomic.Int64
	config := replying(t, 4, func(to net.Conn, reply []byte) (int, error) {
		if len(reply) > 300<<10 {
			hangUps.Add(1)
			return 0, errors.Join(io.EOF, to.Close())
		}
		return to.Write(reply)
	})
	publisher := newPublisher(t, config)
	for first := 0; first < 400; first += 10 {
		publish(t, publisher, "events", events(first, 10, 40, 10<<10)...)
	}
	s := consume(t, config, reading("events"), nil)
	requireKeysInOrder(t, s.await(t, 400))
	require.Positive(t, hangUps.Load())
	require.Len(t, s.all(), 400)
}

func TestOneLargeRecordGetsTheTimeThatItsFetchNeeds(t *testing.T) {
	t.Parallel()
	// Each takes 13 seconds, where silence may last 10.
	for name, c := range map[string]struct {
		before, between time.Duration
		fetches         int64
	}{
		"on a narrow link":   {between: time.Second, fetches: 1},
		"from a slow broker": {before: 13 * time.Second, fetches: 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var fetches atomic.Int64
			config := replying(t, 1, func(to net.Conn, reply []byte) (int, error) {
				if len(reply) < 100<<10 {
					return to.Write(reply)
				}
				fetches.Add(1)
				<-time.After(c.before)
				for piece := range slices.Chunk(reply, len(reply)/13+1) {
					<-time.After(c.between)
					if _, err := to.Write(piece); err != nil {
						return 0, err
					}
				}
				return len(reply), nil
			})
			publish(t, newPublisher(t, config), "events", event(0, "a", 500<<10))
			consume(t, config, reading("events"), nil).await(t, 1)
			require.Equal(t, c.fetches, fetches.Load())
		})
	}
}

func TestSourceWaitsOutTooManyConnectionsAndPassesTheBrokersWordsOn(t *testing.T) {
	t.Parallel()
	// The first login is that of the source's watch, and the later ones are its clients'.
	for _, admitted := range []int64{0, 1} {
		s := script(t, 1, 1, kfake.EnableSASL(), kfake.Superuser("PLAIN", "alice", password))
		s.config.SASL = kafka.SASL{Mechanism: "PLAIN", Username: "alice", Password: password}
		publish(t, newPublisher(t, s.config), "events", event(0, "a", 1))
		full, makeRoom := context.WithCancel(t.Context())
		var logins atomic.Int64
		s.ControlKey(kmsg.SASLAuthenticate.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
			s.KeepControl()
			return &kmsg.SASLAuthenticateResponse{
				Version: request.GetVersion(), ErrorCode: kerr.SaslAuthenticationFailed.Code, ErrorMessage: new("Too many connects"),
			}, nil, logins.Add(1) > admitted && full.Err() == nil
		})
		source := consume(t, s.config, reading("events"), nil)
		testenv.Eventually(t, "the broker's words", func() bool { return strings.Contains(fmt.Sprint(source.Ready()), "Too many connects") })
		require.NotErrorIs(t, source.Ready(), kafka.ErrAccessDenied)
		makeRoom()
		source.await(t, 1)
	}
}
