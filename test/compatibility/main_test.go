package compatibility

import (
	"errors"
	"flag"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const modulePath = "github.com/pgonce/pgonce"

var record = flag.Bool("record", false, "write compatible additions to testdata")

func TestMain(m *testing.M) { testenv.Main(m) }

// recorded returns a file's text, or nothing if there is no such file.
func recorded(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if !errors.Is(err, fs.ErrNotExist) {
		require.NoError(t, err)
	}
	return string(text)
}

// keepCurrent makes sure that additions are recorded, and so protected in turn.
func keepCurrent(t *testing.T, path, text string) {
	t.Helper()
	if *record {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	require.Equal(t, recorded(t, path), text, "%s is out of date: run `make record`", path)
}

// run returns the output of a command that must succeed.
func run(t *testing.T, dir string, env []string, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	output, err := cmd.Output()
	require.NoError(t, err, "%s %v\n%s%s", program, args, output, &stderr)
	return string(output)
}
