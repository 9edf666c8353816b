package kafka

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/place"
)

func TestLedgerPositionIsExactlyTheFinishedPrefix(t *testing.T) {
	t.Parallel()
	forSeeds(t, 500, func(random *rand.Rand) {
		var (
			next     int64
			ends     []place.Position
			lines    []*line
			outcomes = map[*line]error{}
		)
		l := newLedger(place.Position{})
		deliver := func() {
			var records []fetched
			for range 1 + random.IntN(4) {
				hole := random.Int64N(4)
				next += hole + 1
				after := place.Position{Offset: next, LeaderEpoch: int32(next / 4)}
				records, ends = append(records, fetched{after: after, size: 10}), append(ends, after)
			}
			opened := l.open(records)
			for i := range opened {
				lines = append(lines, &opened[i])
			}
		}
		finish := func() {
			if len(lines) == 0 {
				return
			}
			done := oneOf(random, lines...)
			err := oneOf(random, nil, nil, nil, nil, errors.New("given up"))
			_, repeated := outcomes[done]
			require.Equal(t, !repeated, l.finish(done, err))
			if !repeated {
				outcomes[done] = err
			}
		}
		for range 60 {
			oneOf(random, deliver, finish, finish, finish)()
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
		}
	})
}
