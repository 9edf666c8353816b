package kafka

import (
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/place"
)

func TestLoudWhenATruncationAndTheNewLogArriveInOnePoll(t *testing.T) {
	t.Parallel()
	f := &fetcher{member: &member{}, current: map[place.Partition]*reader{}}
	add := func(number int32) *reader {
		// A reader that is paused already makes no call to the client.
		r := &reader{member: f.member, progress: newProgress(inEpoch(100, 1)), paused: true}
		f.current[place.Partition{Topic: "events", Number: number}] = r
		return r
	}
	truncated, intact := add(0), add(1)
	fetch := func(partitions ...kgo.FetchPartition) kgo.Fetch {
		return kgo.Fetch{Topics: []kgo.FetchTopic{{Topic: "events", Partitions: partitions}}}
	}
	loss := &kgo.ErrDataLoss{Topic: "events", ConsumedTo: 100, ResetTo: 80}
	f.dispatchPoll(kgo.Fetches{
		fetch(kgo.FetchPartition{Partition: 0, Records: []*kgo.Record{{Offset: 80, LeaderEpoch: 2}}},
			kgo.FetchPartition{Partition: 1, Records: []*kgo.Record{{Offset: 100, LeaderEpoch: 2}}}),
		fetch(kgo.FetchPartition{Partition: 0, Err: loss}),
	})
	require.Empty(t, truncated.waiting, "a record of the new log would move the position, and hide the truncation")
	require.ErrorIs(t, truncated.noMore, loss)
	require.Len(t, intact.waiting, 1)
	require.NoError(t, intact.noMore)
}
