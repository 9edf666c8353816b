package schedule

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

func TestOrderedByTheSchedulerWhateverFails(t *testing.T) {
	t.Parallel()
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		// A job's item is its place within its key.
		s, now := New[int](state.Policy{}, 4), time.Now()
		classes := []*Class[int]{s.NewClass(1), s.NewClass(4), s.NewClass(16)}
		sent, finished, taken := map[string]int{}, map[string]int{}, map[string]bool{}
		var inFlight []*Batch[int]

		take := func() bool {
			b := &Batch[int]{}
			if s.Take(b, now); len(b.Jobs) == 0 {
				return false
			}
			next := map[string]int{}
			for _, j := range b.Jobs {
				key := j.Key().Key
				require.False(t, taken[key], "a key is with two workers")
				require.Equal(t, finished[key]+next[key], j.Item, "out of order")
				require.Same(t, b.Jobs[0].Class, j.Class)
				require.Equal(t, b.Jobs[0].Tenant, j.Tenant)
				require.LessOrEqual(t, len(b.Jobs), j.Class.most)
				require.True(t, j.ShareLimit == 0 || len(b.Jobs) <= j.ShareLimit)
				next[key]++
			}
			for key := range next {
				taken[key] = true
			}
			inFlight = append(inFlight, b)
			return true
		}
		end := func(i int, o outcome) {
			b := inFlight[i]
			inFlight = slices.Delete(inFlight, i, i+1)
			for _, j := range b.Jobs {
				taken[j.Key().Key] = false
				if j.ShareLimit = (len(b.Jobs) + 1) / 2; o == handled {
					j.State = state.Applied
					finished[j.Key().Key]++
				}
			}
			b.outcome = o
			s.Return(b, nil, now)
		}

		for range 60 {
			switch step := random.IntN(3); {
			case step == 0:
				for range 1 + random.IntN(12) {
					key := strconv.Itoa(random.IntN(5))
					s.Add("", key, &Job[int]{Item: sent[key], Class: classes[random.IntN(3)], Tenant: strconv.Itoa(random.IntN(1 + int(seed%3)))})
					sent[key]++
				}
			case step == 1:
				take()
			case len(inFlight) > 0:
				end(random.IntN(len(inFlight)), []outcome{handled, nothingLearned, tooEarly, tooSlow, collided}[random.IntN(5)])
			}
		}
		for take() || len(inFlight) > 0 {
			end(0, handled)
		}
		require.Equal(t, sent, finished)
		require.Empty(t, s.queues)
	}
}

func TestDeadlocksShrinkTransactionsAndRunThemOneAtATime(t *testing.T) {
	t.Parallel()
	z, now := &size{most: 100, current: 100}, time.Now()
	z.begin(100)
	z.end(100, collided, now)
	require.Equal(t, 50, z.room(now))
	z.begin(50)
	require.Equal(t, 1, z.room(now))
	z.end(50, handled, now)
	require.Equal(t, 51, z.room(now))
}
