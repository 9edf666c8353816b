package follow

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/cursor"
)

func TestAWindowForgetsTheGapsThatCloseBehindAnUnsettledEvent(t *testing.T) {
	t.Parallel()
	w := NewWindow(cursor.New(0, "", nil))
	stuck := &Event{}
	w.Add(Batch{Events: []*Event{stuck}, Progress: cursor.Progress{Mark: 2, Gaps: cursor.GapChanges{1: 1}}})
	w.Add(Batch{Progress: cursor.Progress{Mark: 4, Gaps: cursor.GapChanges{1: 0, 3: 3}, Late: []int64{1}}})
	for gap := int64(5); gap < 40_000; gap += 2 {
		w.Add(Batch{Progress: cursor.Progress{Mark: gap + 1, Gaps: cursor.GapChanges{gap: gap}}})
		w.Add(Batch{Progress: cursor.Progress{Mark: gap + 1, Gaps: cursor.GapChanges{gap: 0}, Late: []int64{gap}}})
	}
	w.merge()
	w.Settle(stuck)
	p, _ := w.TakeProgress()
	require.Equal(t, []int{2, 1}, []int{len(p.Gaps), len(p.Late)})
	// The gap at 1 could have been stored with the first read, and the one at 3 is still open.
	require.Equal(t, cursor.Progress{Mark: 40_000, Gaps: cursor.GapChanges{1: 0, 3: 3}, Late: []int64{1}}, p)
}
