package rabbitmq_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const maxMessageSize = 200_000

// server is a throwaway RabbitMQ on loopback.
type server struct {
	url     string
	command stack.Command
	process *stack.Process
}

func startServer(t testing.TB) *server {
	t.Helper()
	// Debian's program on PATH is a wrapper that changes to the system's user and directories.
	program, err := exec.LookPath("/usr/lib/rabbitmq/bin/rabbitmq-server")
	if err != nil {
		program, err = exec.LookPath("rabbitmq-server")
	}
	require.NoError(t, err, "install the package rabbitmq-server")

	dir, addr, mapperAddr := t.TempDir(), stack.FreeAddr(), stack.FreeAddr()
	write := func(name, content string) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
		return filepath.Join(dir, name)
	}
	// Left to itself, Erlang starts a port mapper that outlives it, on every address.
	mapperEnv := []string{"ERL_EPMD_ADDRESS=127.0.0.1", "ERL_EPMD_PORT=" + stack.PortOf(mapperAddr)}
	mapper := testenv.Start(t, stack.Command{Path: "epmd", Env: mapperEnv})
	require.NoError(t, mapper.WaitReady(t.Context(), func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", mapperAddr)
		if err != nil {
			return err
		}
		return conn.Close()
	}))

	s := &server{url: "amqp://guest:guest@" + addr + "/", command: stack.Command{Path: program, Dir: dir, Env: append(mapperEnv,
		"HOME="+dir,
		// Schedulers that spin make Erlang crawl on a busy machine.
		"ERL_AFLAGS=+S 1:1 +SDcpu 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
		"RABBITMQ_NODENAME=pgonce@localhost",
		"RABBITMQ_DIST_PORT="+stack.PortOf(stack.FreeAddr()),
		"RABBITMQ_MNESIA_BASE="+dir,
		"RABBITMQ_LOG_BASE="+dir,
		"RABBITMQ_LOGS=-",
		"RABBITMQ_CONF_ENV_FILE="+write("env.conf", ""),
		"RABBITMQ_ADVANCED_CONFIG_FILE="+write("advanced.config", "[].\n"),
		"RABBITMQ_ENABLED_PLUGINS_FILE="+write("plugins", "[].\n"),
		"RABBITMQ_CONFIG_FILE="+write("rabbitmq.conf", fmt.Sprintf("listeners.tcp.1 = %s\nmax_message_size = %d\n", addr, maxMessageSize)),
	)}}
	t.Cleanup(func() {
		if s.process != nil {
			s.process.Kill()
		}
	})
	require.NoError(t, s.restart(t.Context()))
	return s
}

func (s *server) restart(ctx context.Context) (err error) {
	if s.process != nil {
		s.process.Kill()
	}
	if s.process, err = stack.StartProcess(s.command); err != nil {
		return err
	}
	return s.process.WaitReady(ctx, func(context.Context) error {
		conn, err := amqp.Dial(s.url)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
