package kafka

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/place"
)

func TestCommitIsOursOnlyWithOurNameAndItsOwnOffset(t *testing.T) {
	t.Parallel()
	at := place.Position{Offset: 9, LeaderEpoch: 2}
	for _, id := range []string{"", "a-B_c"} {
		metadata := signCommit(9, place.Place{TopicID: id, First: 4}, `a "name"`)
		require.Equal(t, &commit{Position: at, ours: true, topicID: id, first: 4}, parseCommit(at, metadata, `a "name"`))
		require.False(t, parseCommit(at, metadata, "another").ours)
	}
	for _, metadata := range []string{"", "member-1", "pgonce offset=9", signCommit(8, place.Place{}, "name")} {
		require.Equal(t, &commit{Position: atOffset(9)}, parseCommit(at, metadata, "name"))
	}
}

// Whatever the database, the group and the log say, the first record that the
// consumer lacks is either read or reported, unless an operator has skipped it.
func TestLoudNoResumptionPassesARecordInSilence(t *testing.T) {
	t.Parallel()
	forSeeds(t, 20_000, func(random *rand.Rand) {
		offset := func() int64 { return random.Int64N(21) }
		id := func() string { return oneOf(random, "now", "now", "before") }
		log := logBounds{start: offset(), epochEnd: atOffset(oneOf(random, math.MaxInt64, random.Int64N(22)-1))}
		log.end = log.start + offset()
		var stored *place.Place
		var committed *commit
		var lacks int64
		if oneOf(random, true, false) {
			committed = &commit{Position: atOffset(offset()), ours: true, topicID: id()}
			if committed.first = min(committed.Offset, offset()); committed.topicID == "now" {
				lacks = committed.first
			}
		}
		if committed == nil || oneOf(random, true, false) {
			stored = &place.Place{Position: atOffset(offset()), TopicID: id()}
			if lacks = 0; stored.TopicID == "now" {
				lacks = stored.Offset
			}
		}
		r := resume(place.Partition{}, "now", stored, committed, true)
		r.fit(log)

		require.False(t, r.fresh)
		require.True(t, log.start <= r.Offset && r.Offset <= log.end, "the position is outside the log")
		require.LessOrEqual(t, r.Offset, max(lacks, log.start))
		if lacks < log.start {
			require.NotEmpty(t, r.losses)
		} else {
			for _, loss := range r.losses {
				require.True(t, loss.Cause != place.Retention || r.losses[0].Cause == place.Truncated, "a false alarm")
			}
		}
	})
}

func inEpoch(offset int64, leaderEpoch int32) place.Position {
	return place.Position{Offset: offset, LeaderEpoch: leaderEpoch}
}

func TestHealingFollowsACommitOnlyIfItIsEarlierInTheSameLog(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ stored, committed, want place.Position }{
		"the commit lags":                           {inEpoch(100, 1), inEpoch(90, 1), inEpoch(90, 1)},
		"the commit lags by an election":            {inEpoch(100, 2), inEpoch(90, 1), inEpoch(90, 1)},
		"the place has no leader epoch":             {atOffset(100), inEpoch(90, 2), inEpoch(90, 2)},
		"the commit has no leader epoch":            {inEpoch(100, 1), atOffset(90), atOffset(90)},
		"the place is from before a truncation":     {inEpoch(100, 1), inEpoch(90, 2), inEpoch(100, 1)},
		"the place has a later epoch than a record": {inEpoch(90, 5), inEpoch(100, 1), inEpoch(90, 5)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := resume(place.Partition{}, "", &place.Place{Position: c.stored}, &commit{Position: c.committed, ours: true}, true)
			require.Equal(t, c.want, r.Position)
		})
	}
}

// The log was cut to 80, the consumer read the new records up to 90, and then
// its database went back to a backup from before the cut.
func TestHealingAfterARestoreToBeforeATruncation(t *testing.T) {
	t.Parallel()
	r := resume(place.Partition{}, "", &place.Place{Position: inEpoch(100, 1)}, &commit{Position: inEpoch(90, 2), ours: true}, true)
	log := logBounds{end: 120, leaderEpoch: 2, epochEnd: atOffset(math.MaxInt64)}
	if r.LeaderEpoch == 1 {
		log.epochEnd = inEpoch(80, 1)
	}
	r.fit(log)
	require.Equal(t, inEpoch(80, 1), r.Position)
	require.Equal(t, []place.Loss{{Cause: place.Truncated, First: 80}}, r.losses)
}

func TestLoudWhenTheLogIsTruncatedBelowAnOffsetThatSomeoneElseSet(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ reset, want int64 }{
		"at the end": {100, 100}, "in the middle": {90, 90}, "before the start": {5, 85},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := resume(place.Partition{}, "", nil, &commit{Position: atOffset(c.reset)}, true)
			r.fit(logBounds{start: 85, end: 100, leaderEpoch: 1, epochEnd: atOffset(math.MaxInt64)})
			require.Equal(t, inEpoch(c.want, 1), r.Position, "without a leader epoch, the next leader cannot be asked")

			r = resume(place.Partition{}, "", &r.Place, &commit{Position: atOffset(c.want)}, true)
			r.fit(logBounds{end: 120, leaderEpoch: 2, epochEnd: inEpoch(80, 1)})
			require.Equal(t, inEpoch(80, 1), r.Position)
			require.Equal(t, []place.Loss{{Cause: place.Truncated, First: 80}}, r.losses)
		})
	}
}
