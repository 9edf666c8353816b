package cursor

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// These tests cover what the simulation cannot see: what reads cost, and a reset sequence.

func TestReadsSkipGapsUntilTheirTransactionEnds(t *testing.T) {
	t.Parallel()
	const longXID, gaps = 10, 50_000
	c := New(0, "", nil)
	requireNext := func(from, to int) {
		t.Helper()
		q := c.Next()
		require.Equal(t, [2]int{from, to}, [2]int{q.skipped, q.skipped + len(q.Gaps)})
		require.Equal(t, to == gaps, q.Tail)
	}
	var positions []int64
	for i := range int64(gaps) {
		positions = append(positions, 2*i+2)
	}
	long := Snapshot{Xmin: longXID, Xmax: 100, Running: []uint64{longXID}}
	c.Advance(c.Next(), Found{Snapshot: long, Positions: positions})
	c.Prove(99)
	for range gaps/c.gapsPerRead + 1 {
		p, _ := c.Advance(c.Next(), Found{Snapshot: long})
		require.Empty(t, p.Gaps, "a gap that has not changed is not stored again")
	}
	requireNext(gaps-32, gaps)

	_, ok := c.Advance(c.Next(), Found{Snapshot: Snapshot{Xmin: 101, Xmax: 101}, Positions: []int64{2*gaps + 1}})
	require.False(t, ok)
	requireNext(0, 10_000)
}

func TestGapKeepsItsFirstProof(t *testing.T) {
	t.Parallel()
	c := New(5, "e5", []Gap{{First: 1, Last: 3}})
	c.Prove(20)
	c.Advance(c.Next(), Found{Snapshot: Snapshot{Xmin: 10, Xmax: 21, Running: []uint64{10}}, Positions: []int64{2, 7}})
	c.Prove(30)
	require.Equal(t, []Gap{{1, 1, 20}, {3, 3, 20}, {6, 6, 30}}, c.gaps)
}

func TestProofsStayInOrderWhenACrashHandsOutIDsAgain(t *testing.T) {
	t.Parallel()
	c := New(2, "e2", []Gap{{First: 1, Last: 1}})
	c.Prove(50)
	c.Advance(c.Next(), Found{Snapshot: Snapshot{Xmin: 13, Xmax: 13}, Positions: []int64{4}})
	c.Prove(14)
	require.Equal(t, []Gap{{1, 1, 50}, {3, 3, 50}}, c.gaps)
}

func TestCheck(t *testing.T) {
	t.Parallel()
	at := func(xmax uint64, storedMark, lastPosition int64, id string) Head {
		return Head{Snapshot: Snapshot{Xmax: xmax}, StoredMark: storedMark, LastPosition: lastPosition, IDAtMark: id}
	}
	for name, test := range map[string]struct {
		head         Head
		first, later error
	}{
		"nothing has changed":         {at(100, 9, 9, "e9"), nil, nil},
		"the sequence is below":       {at(100, 9, 8, "e9"), ErrReset, ErrRewound},
		"another event is at it":      {at(100, 9, 9, "other"), ErrReset, ErrRewound},
		"transaction ids went back":   {at(99, 9, 9, "e9"), nil, ErrRewound},
		"missing before it is stored": {at(100, 8, 9, ""), ErrRewound, ErrRewound},
		"deleted after it was stored": {at(100, 9, 9, ""), nil, nil},
	} {
		require.Equal(t, test.first, New(9, "e9", nil).Check(test.head), name)
		c := New(9, "e9", nil)
		require.NoError(t, c.Check(at(100, 9, 9, "e9")))
		require.Equal(t, test.later, c.Check(test.head), name)
		if test.later == nil {
			require.Equal(t, test.head.IDAtMark, c.MarkID(), name)
		}
	}
}
