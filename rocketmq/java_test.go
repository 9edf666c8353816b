package rocketmq_test

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
	"github.com/pgonce/pgonce/rocketmq"
)

const proxyConfig = `{"rocketMQClusterName": "DefaultCluster", "namesrvAddr": %q,
	"localServeAddr": "127.0.0.1", "remotingAccessAddr": "127.0.0.1", "remotingListenPort": %s}`

func TestBesideJavaClientsAndBehindTheProxy(t *testing.T) {
	t.Parallel()
	s, topic, text := startServer(t), testenv.Name(), strings.Repeat("long enough to be compressed ", 500)
	require.NoError(t, s.createTopic(t.Context(), topic))
	java := testenv.Start(t, s.java("JavaClient", s.nameServer, s.brokerAddr, topic, text))
	require.NoError(t, java.Wait(t.Context()))

	t.Run("EachCodecIsRead", func(t *testing.T) {
		next, got := s.subscribe(t, topic), map[string]bool{}
		for range 3 {
			m := next()
			got[m.Metadata["KEYS"]] = string(m.Payload) == text
		}
		require.Equal(t, map[string]bool{"LZ4": true, "ZSTD": true, "ZLIB": true}, got)
	})

	t.Run("ATopicsMessageTypeParksNothing", func(t *testing.T) {
		publisher, err := rocketmq.NewPublisher(rocketmq.Config{NameServers: []string{s.startProxy(t)}})
		require.NoError(t, err)
		defer func() { require.NoError(t, publisher.Close()) }()
		// A proxy that has just started may time out.
		answer := func(topic string, payload []byte) (err error) {
			testenv.Eventually(t, "the proxy's answer", func() bool {
				err = publisher.Publish(topic, message.NewMessage("id", payload))
				// The client gives the broker's code only in the error's text.
				return err == nil || strings.Contains(err.Error(), "CODE: 13")
			})
			return err
		}
		noise := make([]byte, 2*maxMessageSize)
		rand.Read(noise)
		for _, topic := range []string{"NORMAL", "FIFO"} {
			require.NoError(t, answer(topic, []byte(topic)))
			require.Equal(t, topic, string(s.subscribe(t, topic)().Payload))
			err := answer(topic, noise)
			require.ErrorIs(t, err, relay.ErrRejected, topic)
		}
		err = answer("DELAY", []byte("event"))
		require.ErrorIs(t, err, relay.ErrTopicUnavailable)
		require.NotErrorIs(t, err, relay.ErrRejected)
		require.ErrorContains(t, err, "message.type")
	})
}

func (s *server) startProxy(t *testing.T) (addr string) {
	addr = stack.FreeAddr()
	require.NoError(t, os.MkdirAll(filepath.Join(s.dir, "conf"), 0o700))
	config := fmt.Appendf(nil, proxyConfig, s.nameServer, stack.PortOf(addr))
	require.NoError(t, os.WriteFile(filepath.Join(s.dir, "conf", "rmq-proxy.json"), config, 0o600))
	proxy := testenv.Start(t, s.java("LoopbackProxy"))
	require.NoError(t, proxy.WaitReady(t.Context(), booted(proxy)))
	return addr
}
