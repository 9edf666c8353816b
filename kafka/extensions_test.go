package kafka_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// Apache Kafka takes any extension without a word, so TestSecurity cannot show that one arrived.
func TestSASLExtensionsReachTheBrokerFromEveryClient(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1, kfake.EnableSASL(), kfake.Superuser("PLAIN", "alice", password))
	s.ControlKey(kmsg.SASLHandshake.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		return &kmsg.SASLHandshakeResponse{Version: request.GetVersion(), SupportedMechanisms: []string{"OAUTHBEARER"}}, nil, true
	})
	var login atomic.Value
	s.ControlKey(kmsg.SASLAuthenticate.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		login.Store(string(request.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes))
		return &kmsg.SASLAuthenticateResponse{
			Version: request.GetVersion(), ErrorCode: kerr.SaslAuthenticationFailed.Code, ErrorMessage: new("no such pool"),
		}, nil, true
	})
	s.config.SASL = kafka.SASL{Mechanism: "OAUTHBEARER", Token: "token", Extensions: map[string]string{"cluster": "c-1", "pool": "a,b"}}
	source, err := kafka.NewSource(s.config, reading("events"))
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	for name, connect := range map[string]func() error{
		"Publisher":    func() error { return newPublisher(t, s.config).Ping(ctx) },
		"EnsureTopics": func() error { return kafka.EnsureTopics(ctx, s.config, 1, "events") },
		"Source":       func() error { return source.Consume(ctx, "", nil) },
	} {
		login.Store("")
		err := connect()
		require.ErrorIs(t, err, kafka.ErrAccessDenied, name)
		require.ErrorContains(t, err, "no such pool", name)
		require.Contains(t, login.Load(), "\x01cluster=c-1\x01", name)
		require.Contains(t, login.Load(), "\x01pool=a,b\x01", name)
	}
}
