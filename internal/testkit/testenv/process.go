package testenv

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Build compiles a main package, once per test binary, and returns the program's path.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	program, err := stack.Build(t.Context(), pkg)
	require.NoError(t, err)
	return program
}

// Start starts a program and kills it when the test ends. Its last lines are
// shown only if the test fails.
func Start(t testing.TB, command stack.Command) *stack.Process {
	t.Helper()
	process, err := stack.StartProcess(command)
	require.NoError(t, err)
	showOnFailure(t, filepath.Base(command.Path), process.Output())
	t.Cleanup(process.Kill)
	return process
}
