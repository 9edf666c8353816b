package main

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

func TestOnlyTakesSpacesAndAnyCase(t *testing.T) {
	t.Parallel()
	opts, err := parseOptions([]string{"--only", " Idle, drain,"}, io.Discard)
	require.NoError(t, err)
	require.Len(t, opts.chosen, 2)
	require.Equal(t, []string{"drain", "idle"}, []string{opts.chosen[0].name, opts.chosen[1].name})
}

func TestBadOptionIsNamed(t *testing.T) {
	t.Parallel()
	for arg, want := range map[string]string{
		"--only=drian": "choose from drain,", "--scale=0": "--scale", "--scale=NaN": "--scale", "--rounds=0": "--rounds", "drain": "--only",
	} {
		_, err := parseOptions([]string{arg}, io.Discard)
		require.ErrorContains(t, err, want)
	}
}

func TestDrainIsTimedFromTheFirstAppendToTheLast(t *testing.T) {
	t.Parallel()
	var clock appendClock
	clock.add(time.UnixMilli(1200))
	_, err := clock.rate()
	require.Error(t, err)

	for _, ms := range []int64{1000, 1500, 1000, 1500, 1100} {
		clock.add(time.UnixMilli(ms))
	}
	rate, err := clock.rate()
	require.NoError(t, err)
	require.Equal(t, 8.0, rate)
}

func TestContestantsInterleaveAndWarmUpsDoNotCount(t *testing.T) {
	t.Parallel()
	var order string
	entrant := func(name string, warmUps int) contestant {
		return contestant{name: name, warmUps: warmUps, run: func(context.Context, *scope) ([]reading, error) {
			order += name
			return []reading{{eventRate, float64(len(order))}}, nil
		}}
	}
	m := measure{
		targets: []report.Target{{Of: eventRate.Of("a"), Over: eventRate.Of("b"), AtLeast: 1}},
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return []contestant{entrant("a", 1), entrant("b", 0)}, nil
		},
	}
	result, err := m.run(t.Context(), &lab{options: options{rounds: 3}})
	require.NoError(t, err)
	require.Equal(t, "aabbaab", order)
	require.Equal(t, []float64{2, 5, 6}, result.Series[0].Rounds)
	require.Equal(t, 1.25, result.Verdicts[0].Value)
}

func TestFailureInTheBackgroundFailsTheRun(t *testing.T) {
	t.Parallel()
	crash := errors.New("crash")
	err := new(lab).within(t.Context(), func(ctx context.Context, s *scope) error {
		s.background(ctx, func(context.Context) error { return crash })
		return await(ctx, "an event", 1, func() (int, error) { return 0, nil })
	})
	require.ErrorIs(t, err, crash)
}
