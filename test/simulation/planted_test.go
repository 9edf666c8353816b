package simulation

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The packages that have a TestSimulation.
const (
	cursor   = "internal/cursor"
	schedule = "inbox/internal/schedule"
)

// Each bug replaces the text old, which must occur once in file, by new.
var bugs = []struct{ name, pkg, file, old, new string }{
	{"a gap is dropped while its writer may still run", cursor, "internal/cursor/cursor.go",
		"emptyAfterProof && g.proof < snap.Xmin", "emptyAfterProof && g.proof < snap.Xmax"},
	{"a gap is dropped without a proof", cursor, "internal/cursor/cursor.go",
		"g.proof != 0 && g.Last <= readUpTo", "g.Last <= readUpTo"},
	{"a full read counts for the gaps above it", cursor, "internal/cursor/cursor.go",
		"if found.Full {", "if false {"},
	{"a read that skipped a filled gap is kept", cursor, "internal/cursor/cursor.go",
		"if c.skippable < q.skipped {", "if false {"},
	{"the tail is read before the last gaps", cursor, "internal/cursor/cursor.go",
		"Tail: to == len(c.gaps)", "Tail: true"},
	{"a gap is skipped although no snapshot lists its writer", cursor, "internal/cursor/cursor.go",
		"writerIsListed := g.proof < snap.Xmax", "writerIsListed := true"},
	{"the end of the transaction just before a proof goes unnoticed", cursor, "internal/cursor/cursor.go",
		"c.gaps[i].proof >= xid }", "c.gaps[i].proof > xid+1 }"},
	{"a gap stays skipped after the end of its proof's transaction", cursor, "internal/cursor/cursor.go",
		"c.gaps[i].proof >= xid }", "c.gaps[i].proof > xid }"},
	{"the lower piece of a split gap loses its proof", cursor, "internal/cursor/cursor.go",
		"positions[0] - 1, g.proof}", "positions[0] - 1, 0}"},
	{"another event at the mark goes unnoticed", cursor, "internal/cursor/check.go",
		"!missing && h.IDAtMark != c.markID", "false"},
	{"an event that a failover lost is taken for deleted", cursor, "internal/cursor/check.go",
		"missing && h.StoredMark < c.mark", "false"},
	{"a checkpoint forgets the gaps of earlier reads", cursor, "internal/cursor/progress.go",
		"if p.Gaps == nil {", "if true {"},

	{"Return pushes to the back", schedule, "inbox/internal/schedule/schedule.go",
		"q.pushFront(j)", "q.pushBack(j)"},
	{"a queue is with two workers at once", schedule, "inbox/internal/schedule/schedule.go",
		"q, known := s.queues[k]", "q, known := (*Queue[T])(nil), false"},
	{"a batch goes on although one job needs its own turn", schedule, "inbox/internal/schedule/batch.go",
		"goOn = goOn && j.IfCommitted.Final()", ""},
	{"a key's rows go on behind one that is parked", schedule, "inbox/internal/schedule/redrive.go",
		"case state.Applied, state.Duplicate,", "case state.Parked, state.Applied, state.Duplicate,"},
	{"a job that returns to its queue misses a pause", schedule, "inbox/internal/schedule/redrive.go",
		"s.checkGate(b.Jobs[i])", ""},
	{"RowsAhead is ignored", schedule, "inbox/internal/state/next.go",
		"case e.RowsAhead > 0:", "case false:"},
	{"WrongEpoch is ignored", schedule, "inbox/internal/state/next.go",
		"case e.WrongEpoch:", "case false:"},
	{"a duplicate is applied", schedule, "inbox/internal/state/next.go",
		"p.IfCommitted = Duplicate", "p.IfCommitted = Applied"},
	{"a Failed event keeps the plan, as if it had committed", schedule, "inbox/internal/state/next.go",
		"p.failed(e, policy)", "p.failed(e, policy); p.committed(planned)"},
}

func TestSimulationsFindPlantedBugs(t *testing.T) {
	t.Parallel()
	root, err := filepath.Abs("../..")
	require.NoError(t, err)
	for _, bug := range bugs {
		t.Run(bug.name, func(t *testing.T) {
			t.Parallel()
			file := filepath.Join(root, bug.file)
			source, err := os.ReadFile(file)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(source), bug.old), "%s must have %q once: plant this bug anew in today's code", bug.file, bug.old)

			dir := t.TempDir()
			planted, overlay := filepath.Join(dir, "planted.go"), filepath.Join(dir, "overlay.json")
			replace, err := json.Marshal(map[string]any{"Replace": map[string]string{file: planted}})
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(overlay, replace, 0o600))
			require.NoError(t, os.WriteFile(planted, []byte(strings.Replace(string(source), bug.old, bug.new, 1)), 0o600))

			simulation := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", "-count=1", "-run", "^TestSimulation$", "./"+bug.pkg)
			simulation.Dir = root
			output, err := simulation.CombinedOutput()
			require.Error(t, err, "the simulation has missed the bug")
			// A panic, or code that does not compile, fails too, but proves nothing.
			require.Regexp(t, `simulation_test.go:\d+: (Atomic|Complete|Ordered|Once|Pause): `, string(output))
			t.Logf("%s", output)
		})
	}
}
