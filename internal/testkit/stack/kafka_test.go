package stack_test

import (
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestKafkaFallsBackToKfakeExceptInCI(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	t.Setenv("JAVA_HOME", "")
	t.Setenv("CI", "")
	var notices strings.Builder
	kafka, err := stack.StartKafka(t.Context(), stack.KafkaOptions{Notices: &notices})
	require.NoError(t, err)
	defer kafka.Close()
	require.Regexp(t, `^Using the in-process kfake .*Java 17.*\n$`, notices.String())
	require.NoError(t, stack.CreateTopic(t.Context(), kafka.Brokers(), "orders", 2, nil))

	t.Setenv("CI", "true")
	_, err = stack.StartKafka(t.Context(), stack.KafkaOptions{})
	require.ErrorContains(t, err, "Java 17")
}

func TestKafkaClusterBehindProxiesOutlivesABroker(t *testing.T) {
	t.Parallel()
	var proxies []string
	kafka := testenv.OwnKafka(t, stack.KafkaOptions{
		Brokers: 3,
		Advertise: func(_ int, addr string) (string, error) {
			proxies = append(proxies, testenv.Proxy(t, addr).Addr())
			return proxies[len(proxies)-1], nil
		},
		Listeners: map[string]string{"LOGIN": "SASL_PLAINTEXT"},
		Properties: map[string]string{
			"listener.name.login.sasl.enabled.mechanisms": "PLAIN",
			"listener.name.login.plain.sasl.jaas.config":  `org.apache.kafka.common.security.plain.PlainLoginModule required user_app="secret";`,
		},
	})
	// The extra listener is checked here because a cluster of its own would take another ten seconds.
	login := sarama.NewConfig()
	login.Net.SASL.Enable, login.Net.SASL.User, login.Net.SASL.Password = true, "app", "secret"
	loggedIn, err := sarama.NewClient(kafka.Listener("LOGIN"), login)
	require.NoError(t, err)
	require.NoError(t, loggedIn.Close())

	require.NoError(t, stack.CreateTopic(t.Context(), kafka.Brokers(), "orders", 1, nil))
	config := sarama.NewConfig()
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Return.Successes = true
	client, err := sarama.NewClient(kafka.Brokers(), config)
	require.NoError(t, err)
	defer client.Close()
	producer, err := sarama.NewSyncProducerFromClient(client)
	require.NoError(t, err)
	defer producer.Close()
	inSync := func(want int) func() bool {
		return func() bool {
			_ = client.RefreshMetadata("orders")
			replicas, _ := client.InSyncReplicas("orders", 0)
			return len(replicas) == want
		}
	}

	leader, err := client.Leader("orders", 0)
	require.NoError(t, err)
	require.Equal(t, proxies[leader.ID()], leader.Addr())
	require.NoError(t, kafka.Kill(int(leader.ID())))
	testenv.Eventually(t, "two replicas are in sync", inSync(2))
	testenv.Eventually(t, "a new leader takes a record", func() bool {
		_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: "orders", Value: sarama.StringEncoder("placed")})
		return err == nil
	})
	require.NoError(t, kafka.Start(t.Context(), int(leader.ID())))
	testenv.Eventually(t, "three replicas are in sync", inSync(3))
}
