package kafkaflags

import (
	"fmt"
	"os"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/kafka"
)

type env = map[string]string

func parse(t *testing.T, variables env, args ...string) (kafka.Config, error) {
	t.Helper()
	set := pflag.NewFlagSet("test", pflag.ContinueOnError)
	flags := Bind(set)
	require.NoError(t, set.Parse(args))
	getenv := func(name string) string { return variables[name] }
	require.NoError(t, flagenv.Read(set, getenv))
	return flags.Config(getenv)
}

func TestFlagsOverruleVariables(t *testing.T) {
	t.Parallel()
	config, err := parse(t, env{
		"KAFKA_BROKERS": "ignored.test", "KAFKA_TLS": "off", "KAFKA_PARTITIONER": " Sarama ", "KAFKA_CLIENT_ID": "shop",
		"KAFKA_TLS_SERVER_NAME": "kafka.test", "KAFKA_SASL_MECHANISM": "scram-sha-512", "KAFKA_SASL_USERNAME": "alice", "KAFKA_SASL_PASSWORD": " s3cret ",
	}, "--kafka-brokers", "a.test, b.test:1", "--kafka-tls")
	require.NoError(t, err)
	require.Equal(t, kafka.Config{
		Brokers: []string{"a.test:9092", "b.test:1"}, Partitioner: "Sarama", ClientID: "shop",
		TLS:  kafka.TLS{Enabled: true, ServerName: "kafka.test"},
		SASL: kafka.SASL{Mechanism: "scram-sha-512", Username: "alice", Password: " s3cret "},
	}, config)
}

func TestCompressionAndExtensions(t *testing.T) {
	t.Parallel()
	config, err := parse(t, env{
		"KAFKA_BROKERS": "a.test", "KAFKA_COMPRESSION": " ZSTD ", "KAFKA_SASL_MECHANISM": "oauthbearer", "KAFKA_SASL_TOKEN": "t",
		"KAFKA_SASL_EXTENSIONS": ` logicalCluster = lkc-1,, identityPoolId=pool-1\,pool-2,padded=YQ==,`,
	})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"logicalCluster": "lkc-1", "identityPoolId": "pool-1,pool-2", "padded": "YQ=="}, config.SASL.Extensions)
	settings, err := config.Sarama()
	require.NoError(t, err)
	require.Equal(t, "zstd", settings.Producer.Compression.String())
}

func TestErrorsNameTheVariableAndItsFlag(t *testing.T) {
	t.Parallel()
	for want, variables := range map[string]env{
		"KAFKA_BROKERS (--kafka-brokers) is empty":              {"KAFKA_BROKERS": " "},
		"KAFKA_TLS (--kafka-tls) must be true or false":         {"KAFKA_TLS": "maybe"},
		"other TLS settings are given":                          {"KAFKA_TLS": "FALSE", "KAFKA_TLS_CA_FILE": "ca.pem"},
		"KAFKA_TLS_CA_FILE (--kafka-tls-ca-file) must":          {"KAFKA_TLS": "Yes", "KAFKA_TLS_CA_FILE": "absent.pem"},
		"KAFKA_TLS_CERT_FILE (--kafka-tls-cert-file) must":      {"KAFKA_TLS_CERT_FILE": "absent.pem", "KAFKA_TLS_KEY_FILE": "absent.pem"},
		"KAFKA_COMPRESSION (--kafka-compression) is unknown":    {"KAFKA_COMPRESSION": "brotli"},
		"item 2 of KAFKA_SASL_EXTENSIONS (--kafka-sasl-ext":     {"KAFKA_SASL_EXTENSIONS": "a=1,2"},
		"has a name that is taken":                              {"KAFKA_SASL_EXTENSIONS": "a=1,a=2"},
		"(--kafka-sasl-mechanism) to OAUTHBEARER":               {"KAFKA_SASL_EXTENSIONS": "a=1"},
		"(--kafka-max-request-bytes) must be a number":          {"KAFKA_MAX_REQUEST_BYTES": "1MB"},
		"(--kafka-max-request-bytes) is too low":                {"KAFKA_MAX_REQUEST_BYTES": "1"},
		"KAFKA_PARTITIONER (--kafka-partitioner)":               {"KAFKA_PARTITIONER": "random"},
		"one of KAFKA_SASL_PASSWORD and KAFKA_SASL_PASSWORD_FI": {"KAFKA_SASL_MECHANISM": "plain"},
		"(--kafka-sasl-password-file) must":                     {"KAFKA_SASL_MECHANISM": "plain", "KAFKA_SASL_USERNAME": "a", "KAFKA_SASL_PASSWORD_FILE": "absent"},
		"one of KAFKA_SASL_TOKEN and KAFKA_SASL_TOKEN_FILE":     {"KAFKA_SASL_MECHANISM": "oauthbearer"},
		"(--kafka-sasl-token-file) must":                        {"KAFKA_SASL_MECHANISM": "oauthbearer", "KAFKA_SASL_TOKEN_FILE": "absent"},
	} {
		if variables["KAFKA_BROKERS"] == "" {
			variables["KAFKA_BROKERS"] = "a.test"
		}
		_, err := parse(t, variables)
		require.ErrorContains(t, err, want)
	}
}

func TestHelpShowsNothingFromTheEnvironment(t *testing.T) {
	for _, s := range settings() {
		t.Setenv(s.variable, "s3cret")
	}
	set := pflag.NewFlagSet("test", pflag.ContinueOnError)
	flags := Bind(set)
	require.NoError(t, flagenv.Read(set, os.Getenv))
	require.True(t, flags.Given())
	require.Contains(t, set.FlagUsages(), "$KAFKA_BROKERS")
	require.NotContains(t, set.FlagUsages(), "s3cret")
}

func FuzzVariables(f *testing.F) {
	f.Add("a.test", "TRUE", "Scram-Sha-256", "alice", "MURMUR2")
	f.Add(" a.test:1,, ", "0", "plain", "\x00", "")
	f.Add("u:p@a.test", "\xff", "OAUTHBEARER", "", "\x1b[2J")
	f.Fuzz(func(t *testing.T, brokers, tls, mechanism, user, partitioner string) {
		const secret = "\u00a7kept-to-itself"
		config, err := parse(t, env{
			"KAFKA_BROKERS": brokers, "KAFKA_TLS": tls, "KAFKA_SASL_MECHANISM": mechanism,
			"KAFKA_SASL_USERNAME": user, "KAFKA_SASL_PASSWORD": secret + user, "KAFKA_PARTITIONER": partitioner,
		})
		if err != nil {
			require.Regexp(t, `^[ -~]*KAFKA_[ -~]*$`, err.Error())
			return
		}
		require.NotContains(t, fmt.Sprintf("%+v", config), secret+user)
		publisher, err := kafka.NewPublisher(config)
		require.NoError(t, err)
		require.NoError(t, publisher.Close())
	})
}
