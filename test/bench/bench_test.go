package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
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

func TestOnlyTakesAFamilyOfMeasures(t *testing.T) {
	t.Parallel()
	opts, err := parseOptions([]string{"--only", "contained"}, io.Discard)
	require.NoError(t, err)
	require.Len(t, opts.chosen, len(containedMeasures()))
}

func TestBadOptionIsNamed(t *testing.T) {
	t.Parallel()
	for arg, want := range map[string]string{
		"--only=drian": "choose from drain,", "--scale=0": "--scale", "--scale=NaN": "--scale", "--rounds=-1": "--rounds", "drain": "--only",
		"--out=../../docs/": "--publish",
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

func TestPartOfARunIsNeitherPublishedNorSavedOverAWholeOne(t *testing.T) {
	t.Parallel()
	for _, arg := range []string{"--only=drain", "--skip=debezium", "--scale=0.5", "--rounds=5"} {
		opts, err := parseOptions([]string{arg}, io.Discard)
		require.NoError(t, err)
		require.Equal(t, "results/partial", opts.outDir)
		_, err = parseOptions([]string{arg, "--publish"}, io.Discard)
		require.ErrorContains(t, err, "takes a whole run")
	}
}

func TestBudgetsFitInAWholeRun(t *testing.T) {
	t.Parallel()
	var total time.Duration
	for _, m := range measures() {
		require.Positive(t, m.budget, m.name)
		for _, target := range m.targets {
			require.True(t, target.InTen > 0 || m.rounds >= report.MinRounds, "%s has too few rounds for %q", m.name, target.Name)
		}
		total += m.budget
	}
	require.Less(t, total, 31*time.Minute)
}

// race is a measure whose contestants write their names to order, and read how long it is.
func race(order *string, rounds int, contestants ...contestant) measure {
	for i, c := range contestants {
		contestants[i].run = func(ctx context.Context, s *scope) ([]reading, error) {
			*order += c.name
			if c.run != nil {
				return c.run(ctx, s)
			}
			return []reading{{eventRate, float64(len(*order))}}, nil
		}
	}
	return measure{
		name: "race", rounds: rounds, budget: time.Hour,
		targets: []report.Target{{Of: eventRate.Of("a"), Over: eventRate.Of("b"), AtLeast: 0.1}},
		prepare: func(context.Context, *scope) ([]contestant, error) { return contestants, nil },
	}
}

func TestOrderAlternatesAndWarmUpsDoNotCount(t *testing.T) {
	t.Parallel()
	var order string
	m := race(&order, 3, contestant{name: "a", warmUps: 1}, contestant{name: "b"}, contestant{name: "c", rounds: 2})
	result := m.run(t.Context(), &lab{options: options{scale: 1}}, time.Now().Add(time.Hour))
	require.Empty(t, result.Failures)
	require.Equal(t, "a"+"abc"+"cba"+"ab", order)
	require.Equal(t, []float64{2.0 / 3, 7.0 / 6, 8.0 / 9}, result.Verdicts[0].Values)
}

func TestLateMeasureKeepsEnoughRoundsForAnInterval(t *testing.T) {
	t.Parallel()
	m := race(new(string), 20, contestant{name: "a"}, contestant{name: "b"})
	result := m.run(t.Context(), &lab{options: options{scale: 1}}, time.Time{})
	require.Len(t, result.Verdicts[0].Values, report.MinRounds)
	require.Equal(t, report.Met, result.Verdicts[0].Outcome)
}

func TestFailureCostsOnlyItsOwnTargets(t *testing.T) {
	t.Parallel()
	var order string
	panics := race(&order, 5, contestant{name: "a"}, contestant{name: "c", run: func(context.Context, *scope) ([]reading, error) { panic("broken") }}, contestant{name: "b"})
	panics.targets = append(panics.targets, report.Target{Name: "of c", Of: eventRate.Of("c"), AtLeast: 1})
	// A negative budget shortens the time limit to a moment.
	hangs := measure{name: "hangs", rounds: 1, budget: (time.Millisecond - time.Minute) / 2, prepare: func(ctx context.Context, _ *scope) ([]contestant, error) {
		<-ctx.Done()
		return nil, nil
	}}
	l := &lab{options: options{scale: 1, outDir: t.TempDir(), chosen: []measure{hangs, panics}}}
	require.EqualError(t, l.measureAll(t.Context()), "these measures failed: hangs, race")
	require.Equal(t, "acb"+"ba"+"ab"+"ba"+"ab", order)

	page, err := os.ReadFile(filepath.Join(l.outDir, "performance.md"))
	require.NoError(t, err)
	for _, want := range []string{"the measure was stopped after 1ms", "| at least 0.1x | met |", "| of c |  |  | at least 1 events/s | failed |", "c, round 1: panic: broken"} {
		require.Contains(t, string(page), want)
	}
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
