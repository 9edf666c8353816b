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

func TestABrokerListFromAnotherToolHasItsFaultNamed(t *testing.T) {
	t.Parallel()
	for list, fault := range map[string]string{
		`["a.test:1","b.test:1"]`:                   "has quotes",
		`'a.test:1'`:                                "has quotes",
		"[a.test:1, b.test:1]":                      "brackets of a list",
		"[a.test:1]":                                "brackets of a list",
		"a.test:1;b.test":                           "separate addresses with commas",
		"a.test:1\nb.test:1":                        "separate addresses with commas",
		"PLAINTEXT://a.test:1 PLAINTEXT://b.test:1": "separate addresses with commas",
		"bootstrap.servers=a.test:1":                "a setting's name",
		"Endpoint=sb://a.test/;Key=s3cret":          "a setting's name",
		"SASL_SSL://a.test:1":                       "stands for TLS or SASL",
		"kafka://alice:s3cret@a.test:1":             "has a scheme",
		"a.test:1/":                                 "a slash",
		"a.test:2181/kafka":                         "a path",
		"${KAFKA_HOST}:9092":                        "placeholder",
		"PLAINTEXT://:9092":                         "no host",
		"a.test:1\u200b":                            "invisible",
		"a.test:":                                   "needs a port",
		"a.test:1:2":                                "is not a host",
	} {
		_, err := kafka.ParseBrokers(list)
		require.ErrorContains(t, err, fault, list)
		require.NotContains(t, err.Error(), "s3cret")
	}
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
