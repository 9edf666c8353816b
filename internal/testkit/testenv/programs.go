package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

var findApacheKafka = sync.OnceValue(func() error { return stack.FindApacheKafka(context.Background()) })

// Program returns the path of the first of the named programs that is on PATH.
func Program(t testing.TB, names ...string) string {
	t.Helper()
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	lacks(t, names[0], &exec.Error{Name: names[0], Err: exec.ErrNotFound})
	return ""
}

// Python returns the path of a Python that has a module. The one on PATH may be a
// private installation, which does not see the system's packages.
func Python(t testing.TB, module string) string {
	t.Helper()
	var err error
	for _, python := range []string{"python3", "/usr/bin/python3"} {
		if err = exec.CommandContext(t.Context(), python, "-c", "import "+module).Run(); err == nil { //nolint:gosec // The test names the module.
			return Program(t, python)
		}
	}
	lacks(t, "Python with "+module, fmt.Errorf("import %s in Python: %w", module, err))
	return ""
}

// PostgresProgram returns the path of a client of the server, such as psql or pg_dump.
func PostgresProgram(t testing.TB, server *stack.Postgres, name string) string {
	t.Helper()
	path, err := server.Binary(name)
	requireStarted(t, err)
	// A client from elsewhere on PATH may be older than the server, which pg_dump refuses.
	if own, _ := server.Binary("postgres"); filepath.Dir(path) != filepath.Dir(own) {
		lacks(t, name, fmt.Errorf("%s is not beside the server in %s", name, filepath.Dir(own)))
	}
	return path
}

// Redis starts an empty Redis.
func Redis(t testing.TB) *stack.Service {
	t.Helper()
	redis, err := stack.StartRedis(t.Context())
	requireStarted(t, err)
	closeAtEnd(t, redis)
	return redis
}

// NeedApacheKafka is for a test that kfake cannot serve. kfake stands in for the
// shared Kafka on a machine without Java.
func NeedApacheKafka(t testing.TB) {
	t.Helper()
	if err := findApacheKafka(); err != nil {
		reason, _, _ := strings.Cut(err.Error(), "\n")
		lacks(t, "Apache Kafka: "+reason, err)
	}
}

// requireStarted is require.NoError for an error that may mean a missing program.
func requireStarted(t testing.TB, err error) {
	t.Helper()
	if missing, ok := errors.AsType[*exec.Error](err); ok {
		lacks(t, missing.Name, err)
	}
	require.NoError(t, err)
}

// lacks ends a test that this machine cannot run. It is a failure, except under
// `make test`, which names every such test when it ends.
func lacks(t testing.TB, what string, err error) {
	t.Helper()
	if os.Getenv(stack.LeaveOutVariable) == "true" {
		t.Skip("needs " + what)
	}
	t.Fatalf("%v\nRun tools/test-programs to see what to install, or `make test` to leave this test out.", err)
}
