package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/test/chaos/check"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func namesIn(r round) (names []string) {
	for _, s := range slices.Concat(r.tracks...) {
		names = append(names, s.name)
	}
	return names
}

func TestEveryFaultIsScheduledAndTheMessagesAddUp(t *testing.T) {
	t.Parallel()
	for _, messages := range []int64{minMessages, 50_000, 100_000, 200_001, 1_000_000, 99_999_999} {
		opts := options{seed: 1, messages: messages}
		rounds := opts.plan()
		require.Equal(t, messages < secondRoundAt, len(rounds) == 2)
		require.ElementsMatch(t, opts.faultNames(), append(namesIn(rounds[0]), namesIn(rounds[1])...))
		var scripted, allowance int64
		for i, round := range rounds {
			if i%3 == 1 {
				require.Equal(t, []string{"unclean election truncated the log"}, namesIn(round))
			} else {
				require.ElementsMatch(t, namesIn(rounds[0]), namesIn(round))
			}
			for _, s := range slices.Concat(round.tracks...) {
				scripted += int64(s.entries)
				require.Less(t, sizeLimit(s.round+1), 1_000_000, "the outbox would refuse the oversized event")
			}
			require.Greater(t, round.allowance, allowance)
			allowance = round.allowance
		}
		require.Equal(t, messages, allowance+scripted)
	}
}

func TestOnlyChosenFaultsAreScheduledAndRequired(t *testing.T) {
	t.Parallel()
	opts := options{messages: minMessages, faults: "Standby away|long.*committed", rounds: 1}
	want := []string{"producer's standby away in mid-commit", "consumer's standby away in mid-commit", "long transaction committed"}
	rounds := opts.plan()
	require.Len(t, rounds, 1)
	require.ElementsMatch(t, want, namesIn(rounds[0]))
	require.EqualValues(t, minMessages-2*scriptedEntries, rounds[0].allowance)
	require.ElementsMatch(t, append(want, workload.Rollback, workload.SavepointRollback), report{options: opts}.requiredFaults())
}

func TestADirectRunHasNoFaultOfARelayOrABroker(t *testing.T) {
	t.Parallel()
	opts := options{messages: minMessages, mode: directMode}
	require.ElementsMatch(t, opts.faultNames(), namesIn(opts.plan()[0]))
	require.NotRegexp(t, "relay|broker|Kafka|election|oversized", opts.faultNames())
	require.Subset(t, opts.faultNames(), []string{"reader killed", "consumer's database restored from backup", "long transaction committed"})
}

func TestSeedDecidesTheSchedule(t *testing.T) {
	t.Parallel()
	schedule := func(seed uint64) string { return fmt.Sprint((&options{seed: seed, messages: 1_000_000}).plan()) }
	first, again := schedule(7), schedule(7)
	require.Equal(t, first, again)
	require.NotEqual(t, first, schedule(8))
}

func TestRunFailsOnADefectAndOnWhatItLeftUntested(t *testing.T) {
	t.Parallel()
	good := func() report {
		r := report{
			options: options{messages: 100, mode: "mixed"},
			Result:  check.Result{Committed: 100, Applied: 100},
			counts:  map[string]int64{workload.Duplicate: 1},
			work:    map[workload.Mode]workload.Work{workload.Single: {Effects: 1}, workload.Shared: {Effects: 9}, workload.Batch: {Effects: 88}, workload.Called: {Effects: 1}, workload.Limited: {Effects: 1}},
		}
		for _, name := range r.requiredFaults() {
			r.counts[name] = 1
		}
		return r
	}
	require.NoError(t, good().verdict())
	for want, spoil := range map[string]func(*report){
		"found 1 defects":               func(r *report) { r.Lost.Count = 1 },
		"found 2 defects":               func(r *report) { r.AppliedTwice.Count = 2 },
		"found 3 defects":               func(r *report) { r.OutOfOrder.Count = 3 },
		"found 4 defects":               func(r *report) { r.NeverCommitted.Count = 4 },
		"99 messages were committed":    func(r *report) { r.Committed = 99 },
		"absorbed no duplicate":         func(r *report) { delete(r.counts, workload.Duplicate) },
		"never happened: broker killed": func(r *report) { delete(r.counts, "broker killed") },
		"never happened: unclean":       func(r *report) { delete(r.counts, "unclean election truncated the log") },
		"5 messages were acknowledged":  func(r *report) { r.counts[acknowledgedEarly] = 5 },
		"applied in mode shared":        func(r *report) { delete(r.work, workload.Shared) },
	} {
		r := good()
		spoil(&r)
		require.ErrorContains(t, r.verdict(), want)
	}
}

func TestWaitEndsOnlyWhenProgressDoes(t *testing.T) {
	t.Parallel()
	r := &run{options: options{messages: minMessages, patience: time.Millisecond}}
	r.committed.Store(3007)
	tries := 0
	err := r.until(t.Context(), "it drains", func(context.Context) error {
		// The backlog shrinks three times. After that, only new messages are applied.
		if tries++; tries > 3 {
			r.committed.Add(1000)
		}
		r.applied.Add(1000)
		return errors.New("7 are left")
	})
	require.ErrorContains(t, err, "waiting until it drains: 7 are left")
	require.Equal(t, 4, tries)
}

func TestMemberThatEndsByItselfFailsTheRun(t *testing.T) {
	t.Parallel()
	failures := make(chan error, 1)
	m := &member{name: "relay-0", fail: func(err error) { failures <- err }, command: stack.Command{Path: "sh", Args: []string{"-c", "echo last words"}}}
	require.NoError(t, m.start())
	testenv.Eventually(t, "the run fails", func() bool { return len(failures) > 0 })
	require.ErrorContains(t, <-failures, "relay-0 ended by itself:\nlast words")
}

func TestBadFlagsAreRefusedBeforeAnythingStarts(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"--messages 5":                 "give at least 10000",
		"--mode bulk":                  "give single, shared, batch, mixed, direct or checkout",
		"--patience 1s":                "give at least 30s",
		"--rounds 26":                  "give 1 to 25",
		"--rounds 25 --messages 10000": "give fewer --rounds",
		"--faults (":                   "not a regular expression",
		"--faults flood":               "matches none of these:\n  active relay killed",
	} {
		command := newCommand()
		command.SetArgs(strings.Fields(args))
		require.ErrorContains(t, command.ExecuteContext(t.Context()), want)
	}
}
