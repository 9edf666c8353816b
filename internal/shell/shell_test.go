package shell

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/safe"
)

func TestAShellReadsEachArgumentAsItWas(t *testing.T) {
	args := []string{"stock", "", "two words", "it's", `"$HOME" $(echo no) ; *`, "`echo no`", `back\n`, "#sha256:ab", "~", "é", "line\nbreak'", "\x1b[2J"}
	line := Join(args...)
	require.Equal(t, safe.Text(line, len(line)+1), line, "a terminal would obey it")
	out, err := exec.CommandContext(t.Context(), "bash", "-c", `printf '%s\0' `+line).Output()
	require.NoError(t, err)
	require.Equal(t, args, strings.Split(strings.TrimSuffix(string(out), "\x00"), "\x00"))
}
