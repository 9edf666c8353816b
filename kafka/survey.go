package kafka

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"math"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/place"
)

// What ListOffsets takes in place of a time.
const latestOffset, earliestOffset = -1, -2

var errLeftOut = errors.New("the broker's answer leaves it out")

// survey asks Kafka what is needed to start reading some partitions. A partition
// for which a question fails drops out, and the others go on.
type survey struct {
	client       *kgo.Client
	clusterID    string
	topicIDs     map[string]string
	leaderEpochs map[place.Partition]int32
	refusals     map[string]error

	// partitions are those that have not dropped out, and failure is why the first did.
	partitions map[place.Partition]*resumption
	failure    error
}

func newSurvey(ctx context.Context, client *kgo.Client, topics []string) (*survey, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	request := kmsg.NewPtrMetadataRequest()
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	s := &survey{
		client: client, clusterID: textOf(response.ClusterID), topicIDs: map[string]string{}, refusals: map[string]error{},
		leaderEpochs: map[place.Partition]int32{}, partitions: map[place.Partition]*resumption{},
	}
	for _, topic := range response.Topics {
		name := textOf(topic.Topic)
		s.topicIDs[name], s.refusals[name] = formatTopicID(topic.TopicID), kerr.ErrorForCode(topic.ErrorCode)
		for _, p := range topic.Partitions {
			if p.Leader >= 0 {
				s.leaderEpochs[place.Partition{Topic: name, Number: p.Partition}] = p.LeaderEpoch
			}
		}
	}
	return s, nil
}

// formatTopicID spells an ID as Kafka's tools do.
func formatTopicID(id [16]byte) string {
	if id == [16]byte{} {
		return ""
	}
	return base64.RawURLEncoding.EncodeToString(id[:])
}

func textOf(nullable *string) string { return *cmp.Or(nullable, new("")) }

func (s *survey) add(p place.Partition) {
	s.partitions[p] = nil
	if _, led := s.leaderEpochs[p]; !led {
		s.drop(p, cmp.Or[error](s.refusals[p.Topic], kerr.LeaderNotAvailable))
	}
}

func (s *survey) drop(p place.Partition, err error) {
	delete(s.partitions, p)
	s.failure = cmp.Or(s.failure, fmt.Errorf("partition %s/%d: %w", p.Topic, p.Number, err))
}

// ask sends a request to the brokers that it concerns, and has read report each
// partition in their responses. Those of asked that get no good answer drop out.
func (s *survey) ask(ctx context.Context, asked map[string][]int32, request kmsg.Request, read func(kmsg.Response, func(place.Partition, int16))) {
	if len(asked) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	var failure error
	results := map[place.Partition]error{}
	for _, shard := range s.client.RequestSharded(ctx, request) {
		if failure = cmp.Or(failure, shard.Err); shard.Err == nil {
			read(shard.Resp, func(p place.Partition, code int16) { results[p] = kerr.ErrorForCode(code) })
		}
	}
	for topic, numbers := range asked {
		for _, number := range numbers {
			p := place.Partition{Topic: topic, Number: number}
			if err, answered := results[p]; err != nil || !answered {
				s.drop(p, cmp.Or(err, failure, errLeftOut))
			}
		}
	}
}

// where lists the partitions that match, by topic. A nil match takes all.
func (s *survey) where(match func(*resumption) bool) map[string][]int32 {
	byTopic := map[string][]int32{}
	for p, r := range s.partitions {
		if match == nil || match(r) {
			byTopic[p.Topic] = append(byTopic[p.Topic], p.Number)
		}
	}
	return byTopic
}

// commits returns the group's offset in each partition that has one.
func (s *survey) commits(ctx context.Context, group, consumer string) map[place.Partition]*commit {
	asked := s.where(nil)
	request := kmsg.NewPtrOffsetFetchRequest()
	request.Group = group
	for topic, numbers := range asked {
		request.Topics = append(request.Topics, kmsg.OffsetFetchRequestTopic{Topic: topic, Partitions: numbers})
	}
	commits := map[place.Partition]*commit{}
	s.ask(ctx, asked, request, func(answer kmsg.Response, report func(place.Partition, int16)) {
		response := answer.(*kmsg.OffsetFetchResponse)
		for _, topic := range response.Topics {
			for _, got := range topic.Partitions {
				p := place.Partition{Topic: topic.Topic, Number: got.Partition}
				if report(p, cmp.Or(response.ErrorCode, got.ErrorCode)); got.Offset >= 0 {
					commits[p] = parseCommit(place.Position{Offset: got.Offset, LeaderEpoch: got.LeaderEpoch}, textOf(got.Metadata), consumer)
				}
			}
		}
		if err := kerr.ErrorForCode(response.ErrorCode); err != nil {
			s.failure = cmp.Or(s.failure, err)
		}
	})
	return commits
}

// fitToLogs settles each partition's position against the log as it is now.
func (s *survey) fitToLogs(ctx context.Context) {
	starts := s.offsetsAt(ctx, nil, func(*resumption) int64 { return earliestOffset })
	// The end is read before the offset for StartAt, so that a record which arrives in between is not skipped.
	ends := s.offsetsAt(ctx, nil, func(*resumption) int64 { return latestOffset })
	timed := s.offsetsAt(ctx, func(r *resumption) bool { return r.fresh && r.StartAt != nil }, func(r *resumption) int64 { return r.StartAt.UnixMilli() })
	epochEnds := s.epochEnds(ctx)
	for p, r := range s.partitions {
		switch {
		case !r.fresh:
			epochEnd, asked := epochEnds[p]
			if !asked {
				epochEnd = atOffset(math.MaxInt64)
			}
			r.fit(logBounds{start: starts[p].Offset, end: ends[p].Offset, leaderEpoch: s.leaderEpochs[p], epochEnd: epochEnd})
			continue
		case r.StartAt == nil:
			r.Position = atOffset(starts[p].Offset)
		case timed[p].Offset >= 0:
			r.Position = timed[p]
		default:
			r.Position = ends[p]
		}
		r.First = r.Offset
		r.adoptLeaderEpoch(s.leaderEpochs[p])
	}
}

func (s *survey) offsetsAt(ctx context.Context, match func(*resumption) bool, timestamp func(*resumption) int64) map[place.Partition]place.Position {
	asked := s.where(match)
	request := kmsg.NewPtrListOffsetsRequest()
	request.TimeoutMillis = int32(networkTimeout.Milliseconds())
	for topic, numbers := range asked {
		part := kmsg.ListOffsetsRequestTopic{Topic: topic}
		for _, number := range numbers {
			p := place.Partition{Topic: topic, Number: number}
			part.Partitions = append(part.Partitions, kmsg.ListOffsetsRequestTopicPartition{
				Partition: number, CurrentLeaderEpoch: s.leaderEpochs[p], Timestamp: timestamp(s.partitions[p]), MaxNumOffsets: 1,
			})
		}
		request.Topics = append(request.Topics, part)
	}
	positions := map[place.Partition]place.Position{}
	s.ask(ctx, asked, request, func(response kmsg.Response, report func(place.Partition, int16)) {
		for _, topic := range response.(*kmsg.ListOffsetsResponse).Topics {
			for _, got := range topic.Partitions {
				p := place.Partition{Topic: topic.Topic, Number: got.Partition}
				report(p, got.ErrorCode)
				positions[p] = place.Position{Offset: got.Offset, LeaderEpoch: got.LeaderEpoch}
			}
		}
	})
	return positions
}

// epochEnds asks where each position's leader epoch ends, unless it is still the
// current one. A position beyond that end was in records that a new leader never got.
func (s *survey) epochEnds(ctx context.Context) map[place.Partition]place.Position {
	asked := s.where(func(r *resumption) bool {
		current := s.leaderEpochs[r.Partition]
		return !r.fresh && r.LeaderEpoch >= 0 && current >= 0 && r.LeaderEpoch != current
	})
	request := kmsg.NewPtrOffsetForLeaderEpochRequest()
	request.ReplicaID = -1
	for topic, numbers := range asked {
		part := kmsg.OffsetForLeaderEpochRequestTopic{Topic: topic}
		for _, number := range numbers {
			p := place.Partition{Topic: topic, Number: number}
			part.Partitions = append(part.Partitions, kmsg.OffsetForLeaderEpochRequestTopicPartition{
				Partition: number, CurrentLeaderEpoch: s.leaderEpochs[p], LeaderEpoch: s.partitions[p].LeaderEpoch,
			})
		}
		request.Topics = append(request.Topics, part)
	}
	ends := map[place.Partition]place.Position{}
	s.ask(ctx, asked, request, func(response kmsg.Response, report func(place.Partition, int16)) {
		for _, topic := range response.(*kmsg.OffsetForLeaderEpochResponse).Topics {
			for _, got := range topic.Partitions {
				p := place.Partition{Topic: topic.Topic, Number: got.Partition}
				report(p, got.ErrorCode)
				ends[p] = place.Position{Offset: got.EndOffset, LeaderEpoch: got.LeaderEpoch}
			}
		}
	})
	return ends
}
