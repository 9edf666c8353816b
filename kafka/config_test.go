package kafka_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/kafka"
)

func TestBadConfigNamesTheFieldAndNoSecret(t *testing.T) {
	t.Parallel()
	local := []string{"127.0.0.1"}
	withSASL := func(sasl kafka.SASL) kafka.Config { return kafka.Config{Brokers: local, SASL: sasl} }
	withTLS := func(tls kafka.TLS) kafka.Config { return kafka.Config{Brokers: local, TLS: tls} }
	for want, config := range map[string]kafka.Config{
		"Config.Brokers is empty":                {Brokers: []string{" ", ""}},
		"item 2 of Config.Brokers has cred":      {Brokers: []string{"a.test", "alice:s3cret@b.test:9092"}},
		"has a scheme":                           {Brokers: []string{"SASL_SSL://a.test:9092"}},
		"port from 1 to 65535":                   {Brokers: []string{"a.test:s3cret"}},
		"separate addresses with commas":         {Brokers: []string{"a.test:1 b.test:2"}},
		"Config.Partitioner":                     {Brokers: local, Partitioner: "random"},
		"Config.ClientID":                        {Brokers: local, ClientID: "a b"},
		"Config.TLS.CAFile holds no":             withTLS(kafka.TLS{CAFile: file(t, "s3cret")}),
		"set both or neither":                    withTLS(kafka.TLS{CertFile: "x"}),
		"Config.TLS.KeyFile must be the path":    withTLS(kafka.TLS{CertFile: file(t, ""), KeyFile: "-----BEGIN s3cret"}),
		"its unencrypted key":                    withTLS(kafka.TLS{CertFile: file(t, "x"), KeyFile: file(t, "s3cret")}),
		"no Config.SASL.Mechanism":               withSASL(kafka.SASL{Password: "s3cret"}),
		"Config.SASL.Mechanism is unknown":       withSASL(kafka.SASL{Mechanism: "s3cret"}),
		"PLAIN takes Config.SASL.Username":       withSASL(kafka.SASL{Mechanism: "plain", Password: "s3cret"}),
		"Config.SASL.PasswordFile must be":       withSASL(kafka.SASL{Mechanism: "plain", Username: "a", PasswordFile: "s3cret"}),
		"Config.SASL.TokenFile names an empty":   withSASL(kafka.SASL{Mechanism: "oauthbearer", TokenFile: file(t, "\n")}),
		"OAUTHBEARER takes one of Config.SASL.T": withSASL(kafka.SASL{Mechanism: "oauthbearer", Token: "s3cret", TokenFile: "x"}),
	} {
		_, err := kafka.NewPublisher(config)
		require.ErrorContains(t, err, want)
		require.NotContains(t, strings.ToLower(err.Error()), "s3cret")
	}
	for want, options := range map[string]kafka.SourceConfig{
		"Topics is empty":  {},
		"not a topic name": {Topics: []string{"a,b"}},
		"SessionTimeout":   {Topics: []string{"a"}, SessionTimeout: 10},
		"BufferBytes":      {Topics: []string{"a"}, BufferBytes: -1},
		"StartAt":          {Topics: []string{"a"}, StartAt: time.UnixMilli(-1)},
	} {
		_, err := kafka.NewSource(kafka.Config{Brokers: local}, options)
		require.ErrorContains(t, err, want)
	}
}

func TestPrintingShowsNoSecret(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	for _, sasl := range []kafka.SASL{
		{Mechanism: "PLAIN", Username: "alice", Password: "s3cret"},
		{Mechanism: "OAUTHBEARER", Token: "s3cret", Extensions: map[string]string{"a": "s3cret"}},
		{Mechanism: "OAUTHBEARER", TokenProvider: func(context.Context) (string, error) { return "s3cret", nil }},
	} {
		config := kafka.Config{Brokers: []string{"127.0.0.1"}, SASL: sasl}
		source, err := kafka.NewSource(config, reading("a"))
		require.NoError(t, err)
		for _, value := range []any{config, &config, sasl, source, newPublisher(t, config)} {
			for _, verb := range []string{"%v", "%+v", "%#v", "%s"} {
				fmt.Fprintf(&out, verb, value)
			}
			slog.New(slog.NewTextHandler(&out, nil)).Info("", "value", value)
			slog.New(slog.NewJSONHandler(&out, nil)).Info("", "value", value)
		}
	}
	require.Contains(t, out.String(), "alice")
	require.NotContains(t, out.String(), "s3cret")
}
