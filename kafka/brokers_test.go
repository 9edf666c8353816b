package kafka_test

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/kafka"
)

func TestBrokersAreTakenInOrdinaryVariations(t *testing.T) {
	t.Parallel()
	brokers, err := kafka.ParseBrokers(" a.test , b.test:19092,,PLAINTEXT://c.test:1, ::1,[::1]:9093,[::1],a.test:9092\n")
	require.NoError(t, err)
	require.Equal(t, []string{"a.test:9092", "b.test:19092", "c.test:1", "[::1]:9092", "[::1]:9093"}, brokers)
}

func FuzzParseBrokers(f *testing.F) {
	for _, seed := range []string{"", "a", " a:1 , b ", "[::1]:9092", "fe80::1%eth0", "a:0", "a:65536", "u:p@a", "ssl://a", "[", "a:+1", "\x00", "::1%\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		brokers, err := kafka.ParseBrokers(list)
		if err != nil {
			require.ErrorContains(t, err, "Config.Brokers")
			return
		}
		for _, broker := range brokers {
			_, _, err := net.SplitHostPort(broker)
			require.NoError(t, err)
			require.NotRegexp(t, `[^!-~]`, broker)
		}
		again, err := kafka.ParseBrokers(strings.Join(brokers, ","))
		require.NoError(t, err)
		require.Equal(t, brokers, again)
	})
}
