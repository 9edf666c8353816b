package schedule

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/state"
)

func TestContainedOnlyALongSlowQueueLeavesMemory(t *testing.T) {
	t.Parallel()
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		jobs, bytes, most int
		perCall, perJob   time.Duration
		stall             time.Duration // of every tenth transaction
		leaves            bool
	}{
		"slow":                       {jobs: 4000, most: 1, perJob: 50 * ms, leaves: true},
		"slow in a shared one":       {jobs: 4000, most: 100, perJob: 50 * ms, leaves: true},
		"slow, with large payloads":  {jobs: 100, bytes: 100 << 10, most: 1, perJob: 50 * ms, leaves: true},
		"slow but short":             {jobs: 200, most: 1, perJob: 50 * ms},
		"fast":                       {jobs: 4000, most: 1, perJob: ms},
		"fast, with a stall":         {jobs: 270, most: 1, perJob: ms, stall: time.Minute},
		"a batch with a costly call": {jobs: 4000, most: 1000, perCall: time.Second},
	} {
		s, now := New[int](state.Policy{MaxHeldPerKey: 10_000}, 4), time.Now()
		class := s.NewClass(c.most)
		for range c.jobs {
			s.Add("", "hot", &Job[int]{Class: class, Bytes: c.bytes})
		}
		var b Batch[int]
		var applied, transactions int
		for s.Take(&b, now); len(b.Jobs) > 0 && b.Jobs[0].State == state.Queued; s.Take(&b, now) {
			if b.Claimed(func(int) state.Claimed { return state.Claimed{} }, now) {
				b.Committed()
				applied, transactions, now = applied+len(b.Jobs), transactions+1, now.Add(c.perCall+time.Duration(len(b.Jobs))*c.perJob)
				if transactions%10 == 0 {
					now = now.Add(c.stall)
				}
			}
			s.Return(&b, nil, now)
		}
		if c.leaves {
			require.Less(t, applied, 20, name)
			require.Len(t, b.Jobs, min(c.jobs-applied, mostDeferred), name)
		} else {
			require.Equal(t, c.jobs, applied, name)
		}
	}
}

func TestContainedAFullKeyDrainsFirstUnlessItIsSlow(t *testing.T) {
	t.Parallel()
	const limit = 100_000
	for perSecond, stillFull := range map[int]bool{1000: true, 20: false} {
		q, now := &Queue[int]{}, time.Now()
		full := q.full(limit+1, limit, now)
		for second := 1; second <= 60; second++ {
			full = q.full(limit-second*perSecond, limit, now.Add(time.Duration(second)*time.Second))
		}
		require.Equal(t, stillFull, full, "%d rows a second", perSecond)
	}
}
