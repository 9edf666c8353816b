package kafka

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/place"
)

func TestPositionIsExactlyTheFinishedPrefix(t *testing.T) {
	t.Parallel()
	forSeeds(t, 500, func(random *rand.Rand) {
		var (
			next       int64
			ends       []place.Position
			deliveries []*delivery
			outcomes   = map[*delivery]error{}
		)
		p := newProgress(place.Position{})
		deliver := func() {
			var records []fetched
			for range 1 + random.IntN(4) {
				hole := random.Int64N(4)
				next += hole + 1
				after := place.Position{Offset: next, LeaderEpoch: int32(next / 4)}
				records, ends = append(records, fetched{after: after, size: 10}), append(ends, after)
			}
			opened := p.open(records)
			for i := range opened {
				deliveries = append(deliveries, &opened[i])
			}
		}
		finish := func() {
			if len(deliveries) == 0 {
				return
			}
			done := oneOf(random, deliveries...)
			err := oneOf(random, nil, nil, nil, nil, errors.New("given up"))
			_, repeated := outcomes[done]
			require.Equal(t, !repeated, p.finish(done, err))
			if !repeated {
				outcomes[done] = err
			}
		}
		for range 60 {
			oneOf(random, deliver, finish, finish, finish)()
			blocker := slices.IndexFunc(deliveries, func(candidate *delivery) bool {
				err, finished := outcomes[candidate]
				return !finished || err != nil
			})
			if blocker < 0 {
				blocker = len(deliveries)
			}
			var want place.Position
			if blocker > 0 {
				want = ends[blocker-1]
			}
			require.Equal(t, want, p.position())
			require.Equal(t, 10*(len(deliveries)-len(outcomes)), p.state().bytes)
		}
	})
}
