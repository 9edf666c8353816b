package kafka

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/place"
)

// fetcher brings each reader its partition's records. It always takes what the
// client has, and a reader that has enough pauses its partition. Leaving records
// there would hold up the broker's other partitions, which share a fetch.
type fetcher struct {
	member *member
	client *kgo.Client
	// current are the readers whose partitions the client reads. Only run touches it.
	current map[place.Partition]*reader

	mu sync.Mutex
	// changes holds a partition's next reader, or nil if it is to have none.
	changes map[place.Partition]*reader
	endPoll context.CancelFunc
}

func newFetcher(life context.Context, m *member) (f *fetcher, err error) {
	f = &fetcher{member: m, current: map[place.Partition]*reader{}, changes: map[place.Partition]*reader{}, endPoll: func() {}}
	sizer := &fetchSizer{size: largestFetch, noteRetry: m.noteRetry}
	f.client, err = m.config.franz(life, sizer.extraSilence,
		kgo.WithHooks(m, sizer), kgo.FetchMaxBytes(largestFetch), kgo.FetchMaxPartitionBytes(largestPartitionFetch),
		// A fetch returns as soon as there is a record. This is how long a resumed
		// partition can be kept waiting behind idle ones.
		kgo.FetchMaxWait(100*time.Millisecond),
		// Transaction markers move the position too. Otherwise retention would
		// pass a quiet partition's last marker, and that would look like a loss.
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(),
		kgo.ConsumeResetOffset(kgo.NoResetOffset()))
	return f, err
}

func (f *fetcher) add(r *reader)    { f.change(r.start.Partition, r) }
func (f *fetcher) remove(r *reader) { f.change(r.start.Partition, nil) }

func (f *fetcher) change(p place.Partition, r *reader) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.changes[p] = r
	f.endPoll()
}

// run changes readers only between polls. So records that were fetched for a
// reader never reach the next one, which may have started at an earlier offset.
func (f *fetcher) run(ctx context.Context) {
	for ctx.Err() == nil {
		poll, endPoll := context.WithCancel(ctx)
		f.mu.Lock()
		changes := f.changes
		f.changes, f.endPoll = map[place.Partition]*reader{}, endPoll
		f.mu.Unlock()
		f.apply(changes)
		for poll.Err() == nil {
			f.dispatchPoll(f.client.PollFetches(poll))
		}
		endPoll()
	}
}

func (f *fetcher) apply(changes map[place.Partition]*reader) {
	removed, added := map[string][]int32{}, map[string]map[int32]kgo.Offset{}
	for p, r := range changes {
		if f.current[p] != nil {
			removed[p.Topic] = append(removed[p.Topic], p.Number)
			delete(f.current, p)
		}
		if r != nil {
			setIn(added, p, kgo.NewOffset().At(r.start.Offset).WithEpoch(r.start.LeaderEpoch))
			f.current[p] = r
		}
	}
	f.client.RemoveConsumePartitions(removed)
	f.client.AddConsumePartitions(added)
}

// dispatchPoll handles truncations before any records. On finding one, the client
// reads on in the new log, and a poll lists those records ahead of the error. A
// reader that took them would end at a position that is valid in the new log, so
// the next reader's start would find nothing to report.
func (f *fetcher) dispatchPoll(fetches kgo.Fetches) {
	fetches.EachError(func(topic string, number int32, err error) {
		_, truncated := errors.AsType[*kgo.ErrDataLoss](err)
		if r := f.current[place.Partition{Topic: topic, Number: number}]; truncated && r != nil {
			r.expectNoMore(err)
		}
	})
	for _, fetch := range fetches {
		for _, topic := range fetch.Topics {
			for _, fetched := range topic.Partitions {
				f.dispatch(topic, fetched)
			}
		}
	}
}

func (f *fetcher) dispatch(topic kgo.FetchTopic, fetched kgo.FetchPartition) {
	r := f.current[place.Partition{Topic: topic.Topic, Number: fetched.Partition}]
	if r != nil {
		if id := formatTopicID(topic.TopicID); id != "" && id != r.start.TopicID {
			f.member.interrupt(errTopicsChanged)
			return
		}
		r.receive(fetched.Records)
	}
	err := fetched.Err
	_, truncated := errors.AsType[*kgo.ErrDataLoss](err)
	switch {
	case err == nil || truncated || isAny(err, context.Canceled, kgo.ErrClientClosed):
	case errors.Is(err, kerr.UnknownTopicID):
		f.member.interrupt(fmt.Errorf("topic %s: %w", topic.Topic, err))
	case errors.Is(err, kerr.OffsetOutOfRange):
		// The next reader's start works out what is lost, and says so.
		if r != nil {
			r.expectNoMore(err)
		}
	default:
		f.member.noteRetry(fmt.Errorf("fetch %s/%d: %w", topic.Topic, fetched.Partition, err))
		// The client reports this error once and then stops fetching the partition. A new reader tries again.
		if _, fatal := errors.AsType[*kgo.ErrDecompressTooLarge](err); fatal && r != nil {
			r.expectNoMore(err)
		}
	}
}
