package kafka

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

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
	rapid.Check(t, func(t *rapid.T) {
		offset, id := rapid.Int64Range(0, 20), rapid.SampledFrom([]string{"now", "now", "before"})
		log := logBounds{start: offset.Draw(t, "start"), epochEnd: atOffset(rapid.OneOf(rapid.Just[int64](math.MaxInt64), rapid.Int64Range(-1, 20)).Draw(t, "epoch end"))}
		log.end = log.start + offset.Draw(t, "length")
		var stored *place.Place
		var committed *commit
		var lacks int64
		if rapid.Bool().Draw(t, "committed") {
			committed = &commit{Position: atOffset(offset.Draw(t, "commit")), ours: true, topicID: id.Draw(t, "commit's topic")}
			if committed.first = min(committed.Offset, offset.Draw(t, "first")); committed.topicID == "now" {
				lacks = committed.first
			}
		}
		if committed == nil || rapid.Bool().Draw(t, "stored") {
			stored = &place.Place{Position: atOffset(offset.Draw(t, "place")), TopicID: id.Draw(t, "place's topic")}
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
