package compatibility

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	helpCommands = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
	helpFlag     = regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)(.*)$`)
	helpVariable = regexp.MustCompile(`\$[A-Z_]+`)
)

// usage lists a command and those under it: a line for each flag, and one more
// for each variable that its help names.
func usage(t *testing.T, relay string, command ...string) (lines []string) {
	t.Helper()
	help := run(t, "", nil, relay, append(slices.Clone(command), "--help")...)
	name := strings.Join(append([]string{"relay"}, command...), " ")
	for _, flag := range helpFlag.FindAllStringSubmatch(help, -1) {
		lines = append(lines, name+" "+flag[1])
		for _, variable := range helpVariable.FindAllString(flag[2], -1) {
			lines = append(lines, name+" "+variable)
		}
	}
	if under := helpCommands.FindStringSubmatch(help); under != nil {
		for line := range strings.Lines(under[1]) {
			if sub := strings.Fields(line)[0]; sub != "help" && sub != "completion" {
				lines = append(lines, usage(t, relay, append(slices.Clone(command), sub)...)...)
			}
		}
	}
	slices.Sort(lines)
	return slices.Compact(lines)
}

func TestTheRelaysFlagsAndVariablesOnlyGrow(t *testing.T) {
	t.Parallel()
	const path = "testdata/flags.txt"
	relay := filepath.Join(t.TempDir(), "relay")
	run(t, "../..", nil, "go", "build", "-buildvcs=false", "-o", relay, "./cmd/relay")
	today := usage(t, relay)
	for line := range strings.Lines(recorded(t, path)) {
		require.True(t, slices.Contains(today, strings.TrimSpace(line)), "this was released, and is gone: %s", line)
	}
	keepCurrent(t, path, strings.Join(today, "\n")+"\n")
}
