package stack_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func listening(addr string) bool {
	conn, err := net.Dial("tcp", addr)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

func TestServersAndTheirFilesGoWhenTheOwnerIsKilled(t *testing.T) {
	t.Parallel()
	// Unlike t.TempDir, this can be reached by the user that PostgreSQL runs as under root.
	scratch, err := os.MkdirTemp("", "pgonce-test-")
	require.NoError(t, err)
	defer os.RemoveAll(scratch)
	require.NoError(t, os.Chmod(scratch, 0o755))
	files := func() []string {
		names, err := filepath.Glob(filepath.Join(scratch, "*"))
		require.NoError(t, err)
		return names
	}
	owner := testenv.Start(t, stack.Command{
		Path: testenv.Build(t, "github.com/pgonce/pgonce/internal/testkit/stack/cmd/withservers"),
		Args: []string{"sh", "-c", `addr=${TEST_DATABASE_URL#*@}; echo "ready ${addr%%/*} $TEST_KAFKA_BROKERS"; exec sleep 600`},
		Env:  []string{"TEST_DATABASE_URL=", "TEST_KAFKA_BROKERS=", "TMPDIR=" + scratch},
	})
	var postgres, kafka string
	require.NoError(t, owner.WaitReady(t.Context(), func(context.Context) error {
		_, err := fmt.Sscanf(owner.Output().Tail(1), "ready %s %s", &postgres, &kafka)
		return err
	}))
	require.True(t, listening(postgres) && listening(kafka))
	require.NotEmpty(t, files())

	owner.Kill()
	testenv.Eventually(t, "the servers have ended", func() bool { return !listening(postgres) && !listening(kafka) })
	testenv.Eventually(t, "their files are gone", func() bool { return len(files()) == 0 })
}

func TestProcessDoesNotInheritProductionServers(t *testing.T) {
	t.Setenv("DATABASE_URL", "production")
	t.Setenv("KAFKA_BROKERS", "production")
	process := testenv.Start(t, stack.Command{
		Path: "sh",
		Args: []string{"-c", `echo "[$DATABASE_URL] [$KAFKA_BROKERS] [$GIVEN]" >&2; exit 3`},
		Env:  []string{"GIVEN=yes"},
	})
	var exit *exec.ExitError
	require.ErrorAs(t, process.Wait(t.Context()), &exit)
	require.Equal(t, 3, exit.ExitCode())
	require.Equal(t, "[] [] [yes]\n", process.Output().String())
}

func TestOutputKeepsOnlyItsEnd(t *testing.T) {
	t.Parallel()
	var output stack.Output
	for i := range 10 {
		fmt.Fprintf(&output, "%s\nline %d\n", strings.Repeat("x", 1<<20), i)
	}
	require.Equal(t, 4<<20, len(output.String()))
	require.Equal(t, 4, output.Count("line"))
	require.Equal(t, "line 9", output.Tail(1))
}

func TestRedisListensUntilClosed(t *testing.T) {
	t.Parallel()
	redis := testenv.Redis(t)
	require.True(t, listening(redis.Addr()))
	require.NoError(t, redis.Close())
	require.False(t, listening(redis.Addr()))
}
