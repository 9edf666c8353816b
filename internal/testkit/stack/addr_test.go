package stack_test

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Left to chance, two processes that take 500 ports each would have about 12 in common.
func TestTwoProcessesAreNeverGivenOneAddress(t *testing.T) {
	const isSecond = "TEST_IS_THE_SECOND_PROCESS"
	addrs := make([]string, 500)
	for i := range addrs {
		addrs[i] = stack.FreeAddr()
	}
	if os.Getenv(isSecond) != "" {
		fmt.Println(strings.Join(addrs, " "))
		return
	}
	runtime.GC()

	second := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
	second.Env = append(os.Environ(), isSecond+"=yes")
	output, err := second.Output()
	require.NoError(t, err)
	theirs := strings.Fields(string(output))
	require.GreaterOrEqual(t, len(theirs), len(addrs))
	for _, addr := range addrs {
		require.NotContains(t, theirs, addr)
	}
}
