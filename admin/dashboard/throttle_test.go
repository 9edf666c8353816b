package dashboard

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAnAddressGetsAFewGuessesAndThenOneASecond(t *testing.T) {
	t.Parallel()
	limit, now := newThrottle(), time.Now()
	var answered int
	for i := range 60_000 { // A thousand a second, each from another address of one network.
		from := networkOf(fmt.Sprintf("[2001:db8::%x]:1", i))
		if limit.takeTurn(from, false, now.Add(time.Duration(i)*time.Millisecond)) <= maxTurnWait {
			answered++
		}
	}
	require.InDelta(t, freeGuesses+60, answered, 3)

	now = now.Add(time.Minute)
	for range 1000 {
		require.LessOrEqual(t, limit.takeTurn(networkOf("192.0.2.1:1"), true, now), time.Duration(0), "the right token costs nothing")
	}
	wait := limit.takeTurn(networkOf("[2001:db8::1]:1"), true, now.Add(guessEvery))
	require.Positive(t, wait, "a quick answer would tell the guesser that it was right")
	require.LessOrEqual(t, wait, maxTurnWait)
}

func TestTheThrottleRemembersABoundedNumberOfAddresses(t *testing.T) {
	t.Parallel()
	limit := newThrottle()
	for i := range 3 * maxAddresses {
		limit.takeTurn(networkOf(fmt.Sprintf("[2001:db8:%x::1]:1", i)), false, time.Now())
	}
	require.Equal(t, maxAddresses, limit.paidUntil.Len())
}
