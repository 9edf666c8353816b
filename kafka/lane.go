package kafka

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/relay"
)

const (
	// batchBytes keeps a record batch under a stock broker's limit of 1 MiB.
	batchBytes = 960 << 10
	// batchOverhead covers a batch's header, its partition's number and a codec's frame.
	batchOverhead = 128
)

var errBehindRejected = errors.New("not sent: an earlier event of its key was rejected")

// lane is what one call has still to send to one partition, in order.
type lane struct {
	partition int32
	queue     []*entry
	// limit is the most records that the next batch may hold, and sent the number in the last.
	limit, sent int
	// err is the failure that stopped the lane.
	err error
}

// split deals entries to their partitions.
func split(entries []entry, partitioner sarama.Partitioner, partitions int, results []error) []*lane {
	var key sarama.ByteEncoder
	keyed := &sarama.ProducerMessage{Key: &key}
	byPartition := make([]*lane, partitions)
	var lanes []*lane
	for i := range entries {
		e := &entries[i]
		e.result, key = &results[i], e.record.Key
		partition, _ := partitioner.Partition(keyed, int32(partitions)) // Hashing bytes cannot fail.
		l := byPartition[partition]
		if l == nil {
			l = &lane{partition: partition, limit: len(entries), queue: make([]*entry, 0, len(entries)/partitions+1)}
			byPartition[partition], lanes = l, append(lanes, l)
		}
		l.queue = append(l.queue, e)
	}
	return lanes
}

// nextBatch returns as much of the head of the queue as fits in room, and its
// size, or nil. The first record is taken even if it does not fit.
func (l *lane) nextBatch(room int) (_ *sarama.RecordBatch, size int) {
	for l.pending() && l.queue[0].invalid != nil {
		l.rejectFirst(l.queue[0].invalid)
	}
	if !l.pending() {
		return nil, 0
	}
	candidates := l.queue[:min(l.limit, len(l.queue))]
	records := make([]*sarama.Record, 0, len(candidates))
	size = batchOverhead
	for i, e := range candidates {
		if i > 0 && (size+e.size > min(room, batchBytes) || e.invalid != nil) {
			break
		}
		e.record.OffsetDelta = int64(i)
		records, size = append(records, &e.record), size+e.size
	}
	l.sent = len(records)
	now := time.Now()
	return &sarama.RecordBatch{
		Version: 2, Records: records, LastOffsetDelta: int32(l.sent - 1),
		FirstTimestamp: now, MaxTimestamp: now,
		PartitionLeaderEpoch: -1, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
	}, size
}

// settle applies the broker's answer to the last batch.
func (l *lane) settle(topic string, block *sarama.ProduceResponseBlock) {
	switch answer := refusalIn(block); {
	case answer == nil:
		l.queue, l.limit = l.queue[l.sent:], max(l.limit, 2*l.sent)
	case !isAny(answer, sarama.ErrMessageSizeTooLarge, sarama.ErrMessageSetSizeTooLarge, sarama.ErrInvalidRecord):
		l.stop(topic, answer)
	case l.sent > 1:
		l.limit = l.sent / 2
	case errors.Is(answer, sarama.ErrInvalidRecord):
		l.rejectFirst(fmt.Errorf("topic %q: %w", topic, answer))
	default:
		l.rejectFirst(fmt.Errorf("about %d bytes are too many for topic %q; raise its max.message.bytes: %w", l.queue[0].size, topic, answer))
	}
}

// refusalIn returns a partition's error with the broker's own words, or nil.
func refusalIn(block *sarama.ProduceResponseBlock) error {
	if block == nil {
		return sarama.ErrIncompleteResponse
	}
	if errors.Is(block.Err, sarama.ErrNoError) {
		return nil
	}
	messages := []*string{block.ErrorMessage}
	if len(block.RecordErrors) > 0 {
		messages = append(messages, block.RecordErrors[0].BatchIndexErrorMessage)
	}
	var err error = block.Err
	for _, message := range messages {
		if message != nil && *message != "" {
			err = fmt.Errorf("%w (the broker says: %s)", err, safe.Text(*message, 500))
		}
	}
	return err
}

// rejectFirst has the first entry parked, and withholds the rest of its key.
func (l *lane) rejectFirst(reason error) {
	l.failFirst(fmt.Errorf("%w: %w", relay.ErrRejected, reason), errBehindRejected)
}

// failFirst takes the first entry and the rest of its key out of the queue, so that other keys go on.
func (l *lane) failFirst(reason, reasonOfRest error) {
	first := l.queue[0]
	*first.result = reason
	l.queue = slices.DeleteFunc(l.queue[1:], func(e *entry) bool {
		behind := string(e.record.Key) == string(first.record.Key)
		if behind {
			*e.result = reasonOfRest
		}
		return behind
	})
}

// pending reports whether the lane has something to send.
func (l *lane) pending() bool { return l.err == nil && len(l.queue) > 0 }

func (l *lane) stop(topic string, err error) {
	if l.pending() {
		l.err = topicError(topic, err)
	}
}

// worthResending reports whether fresh metadata and a fresh connection may mend the lane.
func (l *lane) worthResending() bool {
	return isHangUp(l.err) ||
		isAny(l.err, sarama.ErrNotLeaderForPartition, sarama.ErrLeaderNotAvailable, sarama.ErrUnknownTopicOrPartition, syscall.ECONNREFUSED)
}

// abandon fails whatever is left.
func (l *lane) abandon() {
	for _, e := range l.queue {
		*e.result = l.err
	}
}
