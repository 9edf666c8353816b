package kafka

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pgonce/pgonce/internal/place"
)

func TestLedgerPositionIsExactlyTheFinishedPrefix(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		var (
			next     int64
			ends     []place.Position
			lines    []*line
			outcomes = map[*line]error{}
		)
		l := newLedger(place.Position{})
		t.Repeat(map[string]func(*rapid.T){
			"deliver": func(t *rapid.T) {
				var records []fetched
				for _, hole := range rapid.SliceOfN(rapid.Int64Range(0, 3), 1, 4).Draw(t, "holes") {
					next += hole + 1
					after := place.Position{Offset: next, LeaderEpoch: int32(next / 4)}
					records, ends = append(records, fetched{after: after, size: 10}), append(ends, after)
				}
				opened := l.open(records)
				for i := range opened {
					lines = append(lines, &opened[i])
				}
			},
			"finish": func(t *rapid.T) {
				if len(lines) == 0 {
					return
				}
				done := lines[rapid.IntRange(0, len(lines)-1).Draw(t, "line")]
				err := rapid.SampledFrom([]error{nil, nil, nil, nil, errors.New("given up")}).Draw(t, "outcome")
				_, repeated := outcomes[done]
				require.Equal(t, !repeated, l.finish(done, err))
				if !repeated {
					outcomes[done] = err
				}
			},
			"": func(t *rapid.T) {
				blocker := slices.IndexFunc(lines, func(candidate *line) bool {
					err, finished := outcomes[candidate]
					return !finished || err != nil
				})
				if blocker < 0 {
					blocker = len(lines)
				}
				var want place.Position
				if blocker > 0 {
					want = ends[blocker-1]
				}
				require.Equal(t, want, l.position())
				require.Equal(t, 10*(len(lines)-len(outcomes)), l.state().bytes)
			},
		})
	})
}
