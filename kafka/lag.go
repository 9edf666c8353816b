package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"golang.org/x/sync/errgroup"
)

// PartitionLag is how far a group is behind in one partition.
type PartitionLag struct {
	Topic     string
	Partition int
	// Committed is the group's offset, or -1 if it has none. End is the next to be written.
	Committed, End int64
	// Lag counts the offsets from the oldest unread record to End. Transaction
	// markers and aborted or compacted records after that one have offsets too.
	// It is 0 where only markers and aborted records remain.
	Lag int64
	// Oldest is that record's timestamp. It is zero where there is no lag, the
	// record has no timestamp, or this user may not Read the topic.
	Oldest time.Time
}

// GroupLag returns a group's lag in each partition of the topics, in order. With
// no topics, it covers those in which the group has offsets. A topic that does
// not exist has no partitions.
func GroupLag(ctx context.Context, config Config, group string, topics ...string) ([]PartitionLag, error) {
	return administer(ctx, config, topics, func(a *administration) ([]PartitionLag, error) {
		lags, err := a.committed(group, topics)
		if err == nil {
			err = a.measure(lags)
		}
		if err != nil {
			return nil, fmt.Errorf("read the lag of group %q: %w", group, err)
		}
		return lags, nil
	})
}

// committed lists the partitions, each with the group's offset.
func (a *administration) committed(group string, topics []string) (lags []PartitionLag, err error) {
	if len(topics) == 0 {
		all, err := a.admin.ListConsumerGroupOffsets(group, nil)
		if errors.Is(err, sarama.ErrGroupIDNotFound) { // See committedOffsets.
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		topics = slices.Sorted(maps.Keys(all.Blocks))
	}
	partitions := map[string][]int32{}
	for _, topic := range topics {
		if numbers, err := a.client.Partitions(topic); err == nil {
			partitions[topic] = numbers
		} else if !errors.Is(err, sarama.ErrUnknownTopicOrPartition) {
			return nil, err
		}
	}
	offsets, err := committedOffsets(a.client, group, partitions)
	if err != nil {
		return nil, err
	}
	for _, topic := range topics {
		for _, partition := range partitions[topic] {
			lags = append(lags, PartitionLag{Topic: topic, Partition: int(partition), Committed: offsets[topic][partition]})
		}
	}
	return lags, nil
}

// measure fills in the rest of each lag, asking all leaders at once.
func (a *administration) measure(lags []PartitionLag) error {
	byLeader := map[*sarama.Broker][]*PartitionLag{}
	for i := range lags {
		leader, err := a.client.Leader(lags[i].Topic, int32(lags[i].Partition))
		if err != nil {
			return err
		}
		byLeader[leader] = append(byLeader[leader], &lags[i])
	}
	var leaders errgroup.Group
	for leader, led := range byLeader {
		leaders.Go(func() error { return measureAt(leader, led) })
	}
	return leaders.Wait()
}

func measureAt(leader *sarama.Broker, led []*PartitionLag) error {
	starts, startErr := offsetsAt(leader, led, sarama.OffsetOldest)
	ends, endErr := offsetsAt(leader, led, sarama.OffsetNewest)
	if err := cmp.Or(startErr, endErr); err != nil {
		return err
	}
	for i, p := range led {
		p.End, p.Lag = ends[i], ends[i]-starts[i]
		// An offset outside the log makes a consumer start again at its beginning.
		if p.Committed >= starts[i] && p.Committed <= p.End {
			p.Lag = p.End - p.Committed
		}
		if err := findOldest(leader, p); err != nil && !errors.Is(err, sarama.ErrTopicAuthorizationFailed) {
			return fmt.Errorf("topic %q: %w", p.Topic, err)
		}
	}
	return nil
}

// offsetsAt returns one end of each partition's log, in a single request.
func offsetsAt(leader *sarama.Broker, led []*PartitionLag, end int64) ([]int64, error) {
	request := &sarama.OffsetRequest{Version: 3}
	for _, p := range led {
		request.AddBlock(p.Topic, int32(p.Partition), end, 1)
	}
	response, err := leader.GetAvailableOffsets(request)
	if err != nil {
		return nil, err
	}
	offsets := make([]int64, len(led))
	for i, p := range led {
		block := response.GetBlock(p.Topic, int32(p.Partition))
		if block == nil {
			return nil, sarama.ErrIncompleteResponse
		} else if !errors.Is(block.Err, sarama.ErrNoError) {
			return nil, block.Err
		}
		offsets[i] = block.Offset
	}
	return offsets, nil
}
