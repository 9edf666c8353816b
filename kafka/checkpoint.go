package kafka

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
)

const (
	checkpointInterval = time.Second
	checkpointTimeout  = 5 * time.Second
)

var errLeaseEnded = errors.New("another member has taken the stored place, or the database has gone back")

func (m *member) keepCheckpointing(ctx context.Context) {
	for pace.Sleep(ctx, checkpointInterval) {
		m.checkpoint(ctx, m.readers(), true)
	}
}

// checkpoint saves how far the readers have got, in the database and in Kafka.
// Neither waits for the other, and either may fail: reading starts again at the
// earlier of the two.
func (m *member) checkpoint(ctx context.Context, readers []*reader, inGroup bool) {
	if len(readers) == 0 {
		return
	}
	limited, cancel := context.WithTimeout(ctx, checkpointTimeout)
	defer cancel()
	select {
	case m.checkpointing <- struct{}{}:
		defer func() { <-m.checkpointing }()
	case <-limited.Done():
		return
	}
	var both sync.WaitGroup
	defer both.Wait()
	if m.store != nil {
		both.Go(func() {
			if err := m.storePlaces(limited, readers); err == nil {
				m.storing.Clear()
			} else if ctx.Err() == nil && m.storing.Fail(err) {
				m.log.Warn("cannot store how far the consumer has read; retrying", "error", err)
			}
		})
	}
	if inGroup {
		// A commit that a rebalance refuses or holds up is made again, by this member or the next.
		err := m.commitOffsets(limited, readers)
		if err != nil && limited.Err() == nil && !isAny(err, kerr.RebalanceInProgress, kerr.IllegalGeneration, kerr.UnknownMemberID) {
			m.noteRetry(fmt.Errorf("commit offsets: %w", err))
		}
	}
}

// storePlaces also stops each reader whose lease has ended. That is how an idle
// consumer, which makes no claims, learns that its database has gone back.
func (m *member) storePlaces(ctx context.Context, readers []*reader) error {
	epoch, err := m.store.Epoch(ctx)
	if err != nil {
		return err
	}
	var moves []place.Move
	var movers []*reader
	for _, r := range readers {
		if position := r.progress.position(); r.lease.Epoch != epoch {
			r.stop(place.ErrRewound)
		} else if position != r.stored {
			moves, movers = append(moves, place.Move{Partition: r.start.Partition, Position: position, Lease: r.lease}), append(movers, r)
		}
	}
	if len(moves) == 0 {
		return nil
	}
	moved, err := m.store.Move(ctx, movers[0].storedUnder, moves)
	if err != nil {
		return err
	}
	for i, r := range movers {
		if moved[r.start.Partition] {
			r.stored = moves[i].Position
		} else {
			r.stop(errLeaseEnded)
		}
	}
	return nil
}

func (m *member) commitOffsets(ctx context.Context, readers []*reader) (failure error) {
	offsets := map[string]map[int32]kgo.EpochOffset{}
	movers := map[place.Partition]*reader{}
	for _, r := range readers {
		if position := r.progress.position(); position != r.committed {
			setIn(offsets, r.start.Partition, kgo.EpochOffset{Epoch: position.LeaderEpoch, Offset: position.Offset})
			movers[r.start.Partition] = r
		}
	}
	ctx = kgo.PreCommitFnContext(ctx, func(request *kmsg.OffsetCommitRequest) error {
		for _, topic := range request.Topics {
			for i, p := range topic.Partitions {
				start := movers[place.Partition{Topic: topic.Topic, Number: p.Partition}].start
				topic.Partitions[i].Metadata = new(signCommit(p.Offset, start, m.signer()))
			}
		}
		return nil
	})
	m.client.CommitOffsetsSync(ctx, offsets, func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, err error) {
		if failure = err; err != nil {
			return
		}
		for _, topic := range response.Topics {
			for _, p := range topic.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					failure = fmt.Errorf("topic %s: %w", topic.Topic, err)
				} else if r := movers[place.Partition{Topic: topic.Topic, Number: p.Partition}]; r != nil {
					sent := offsets[topic.Topic][p.Partition]
					r.committed = place.Position{Offset: sent.Offset, LeaderEpoch: sent.Epoch}
				}
			}
		}
	})
	return failure
}

// signer is the name under which this source's commits are its own.
func (m *member) signer() string {
	if m.store == nil {
		return ""
	}
	return m.store.Consumer()
}

// setIn sets a partition's entry in a map by topic and number, as franz-go takes them.
func setIn[V any](byTopic map[string]map[int32]V, p place.Partition, value V) {
	if byTopic[p.Topic] == nil {
		byTopic[p.Topic] = map[int32]V{}
	}
	byTopic[p.Topic][p.Number] = value
}
