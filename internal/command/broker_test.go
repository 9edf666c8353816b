package command

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// unreachable is a broker that fails each Ping. The modules rabbitmq and rocketmq test ones that work.
type unreachable struct {
	message.Publisher
	err error
}

func (u unreachable) Ping(context.Context) error { return u.err }
func (unreachable) Close() error                 { return nil }

func TestAnotherBrokersRelaySpeaksOfThatBroker(t *testing.T) {
	t.Parallel()
	denied := errors.New("wrong password")
	open := func(setting func(string) string, _ *slog.Logger) (Publisher, error) {
		if setting("POST_ADDR") == "nonsense" {
			return nil, errors.New("Config.Addr is no address")
		} else if setting("POST_PASSWORD") != "" {
			return unreachable{err: denied}, nil
		}
		return unreachable{err: errors.New("connection refused")}, nil
	}
	broker := Broker{
		Name: "Post", Example: "POST_ADDR=localhost", Denied: func(err error) bool { return errors.Is(err, denied) },
		Bind: FromSettings(open, Setting{"POST_ADDR", "Config.Addr", "the address"}, Setting{"POST_PASSWORD", "Config.Password", ""}),
	}
	schema := testenv.Migrated(t, testenv.Pool(t))
	for _, c := range []struct {
		args, password string
		code           int
		want           string
	}{
		{"--help", "", 0, "outbox to Post"},
		{"run --help", "", 0, "--post-addr"},
		{"doctor --help", "", 0, "topics are checked only on Kafka"},
		{"reconcile --help", "", 0, "With Post it is unknown"},
		{"run", "", exitMistake, "set POST_ADDR (--post-addr)"},
		{"run --post-addr nonsense", "", exitMistake, "POST_ADDR is no address"},
		{"run --post-addr here --admin-addr 127.0.0.1:0", "x", exitMistake, "wrong password"},
		{"run --post-password x", "", exitMistake, "unknown flag"},
		{"run --kafka-brokers here", "", exitMistake, "--kafka-brokers is only for Kafka, and this relay is for Post"},
		{"doctor --topic orders", "", exitMistake, "--topic is only for Kafka"},
		{"doctor", "", 0, "Post is not checked"},
		{"doctor --post-addr here", "", exitNo, "Post cannot be reached: connection refused"},
		{"status --check --post-addr here", "", exitNo, "Check that Post is up"},
	} {
		env := map[string]string{"DATABASE_URL": testenv.DatabaseURL(t), "PGONCE_SCHEMA": schema, "POST_PASSWORD": c.password}
		var output stack.Output
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		code := broker.Execute(ctx, strings.Fields(c.args), func(name string) string { return env[name] }, &output, &output)
		cancel()
		require.Equal(t, c.code, code, "%s: %s", c.args, output.String())
		require.Contains(t, output.String(), c.want, c.args)
		require.NotContains(t, output.String(), "KAFKA_", c.args)
	}
}
