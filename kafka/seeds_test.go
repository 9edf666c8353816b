package kafka

import (
	"math/rand/v2"
	"testing"
)

// forSeeds runs check n times, each time with other random numbers. They are
// the same in every run, so a failure can be repeated.
func forSeeds(t *testing.T, n uint64, check func(*rand.Rand)) {
	t.Helper()
	var seed uint64
	defer func() {
		if t.Failed() {
			t.Logf("the seed was %d", seed)
		}
	}()
	for ; seed < n && !t.Failed(); seed++ {
		check(rand.New(rand.NewPCG(seed, 0)))
	}
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
