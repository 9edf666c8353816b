package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

const samples = "github.com/pgonce/pgonce/internal/testkit/stack/cmd/runtests/testdata/"

func runJob(t *testing.T, all bool, j job) (*results, string) {
	t.Helper()
	var out strings.Builder
	r := &results{out: &out, all: all}
	require.NoError(t, j.run(t.Context(), &stack.Servers{}, r))
	printLeft(&out, r.left)
	return r, out.String()
}

func TestWhatLacksAProgramIsNamedAndThenFailsUnderAll(t *testing.T) {
	t.Parallel()
	r, out := runJob(t, false, job{".", []string{samples + "lacking"}})
	require.Empty(t, r.failed)
	require.Equal(t, 3, r.passed)
	require.Regexp(t, `2 are left.*\n  needs kcat\n.*lacking TestAsks\n  needs redis-server\n.*lacking TestAsksInASubtest/runs_\(it\)\n$`, out)
	require.NotContains(t, out, "FAIL")

	file := filepath.Join(t.TempDir(), "left")
	require.NoError(t, writeLeft(file, r.left))
	jobs, err := options{all: true, leftFile: file}.jobs()
	require.NoError(t, err)
	require.Len(t, jobs, 1)
	r, out = runJob(t, true, jobs[0])
	require.Equal(t, []string{samples + "lacking"}, r.failed)
	require.Equal(t, 1, r.passed, "only the skipped subtest's parent may run again")
	require.Empty(t, r.left)
	require.Contains(t, out, "TestAsks was skipped")
	require.Contains(t, out, "TestAsksInASubtest/runs_(it) was skipped")
}

func TestAMissingProgramHidesNoFailure(t *testing.T) {
	t.Parallel()
	r, out := runJob(t, false, job{".", []string{samples + "broken", samples + "crashing"}})
	require.ElementsMatch(t, []string{samples + "broken", samples + "crashing"}, r.failed)
	require.Contains(t, out, "a real failure")
	require.Contains(t, out, "last words")

	r, _ = runJob(t, false, job{".", []string{"./testdata/absent"}})
	require.NotEmpty(t, r.failed)
}
