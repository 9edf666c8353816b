package kafka

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/internal/pace"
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

// partitionQueue is what one call has still to send to one partition, in order.
type partitionQueue struct {
	partition int32
	entries   []*entry
	// limit is the most records that the next batch may hold, and sent the number in the last.
	limit, sent int
	// err is the failure that stopped the queue.
	err error
}

// split puts each entry in the queue of its key's partition.
func split(entries []entry, partitioner sarama.Partitioner, partitions int, results []error) []*partitionQueue {
	var key sarama.ByteEncoder
	keyed := &sarama.ProducerMessage{Key: &key}
	byPartition := make([]*partitionQueue, partitions)
	var queues []*partitionQueue
	invalid := false
	for i := range entries {
		e := &entries[i]
		e.result, key = &results[i], e.record.Key
		partition, _ := partitioner.Partition(keyed, int32(partitions)) // Hashing bytes cannot fail.
		q := byPartition[partition]
		if q == nil {
			q = &partitionQueue{partition: partition, limit: len(entries), entries: make([]*entry, 0, len(entries)/partitions+1)}
			byPartition[partition], queues = q, append(queues, q)
		}
		q.entries, invalid = append(q.entries, e), invalid || e.invalid != nil
	}
	if invalid {
		for _, q := range queues {
			q.postponeInvalid()
		}
	}
	return queues
}

// postponeInvalid moves the invalid entries, and those that follow them in their
// keys, to the end of the queue. The others can then share batches.
func (q *partitionQueue) postponeInvalid() {
	var postponed []*entry
	stopped := map[string]bool{}
	q.entries = slices.DeleteFunc(q.entries, func(e *entry) bool {
		if e.invalid == nil && !stopped[string(e.record.Key)] {
			return false
		}
		stopped[string(e.record.Key)], postponed = true, append(postponed, e)
		return true
	})
	q.entries = append(q.entries, postponed...)
}

// rejectPostponed empties a queue that has only postponed entries left. The first
// of each key is to be parked, and the rest is withheld.
func (q *partitionQueue) rejectPostponed() {
	rejected := map[string]bool{}
	for _, e := range q.entries {
		if *e.result = errBehindRejected; !rejected[string(e.record.Key)] {
			*e.result, rejected[string(e.record.Key)] = fmt.Errorf("%w: %w", relay.ErrRejected, e.invalid), true
		}
	}
	q.entries = nil
}

// nextBatch returns as much of the head of the queue as fits in room, and its
// size, or nil. The first record is taken even if it does not fit.
func (q *partitionQueue) nextBatch(room int) (_ *sarama.RecordBatch, size int) {
	if q.pending() && q.entries[0].invalid != nil {
		q.rejectPostponed()
	}
	if !q.pending() {
		return nil, 0
	}
	candidates := q.entries[:min(q.limit, len(q.entries))]
	records := make([]*sarama.Record, 0, len(candidates))
	size = batchOverhead
	for i, e := range candidates {
		if i > 0 && (size+e.size > min(room, batchBytes) || e.invalid != nil) {
			break
		}
		e.record.OffsetDelta = int64(i)
		records, size = append(records, &e.record), size+e.size
	}
	q.sent = len(records)
	now := time.Now()
	return &sarama.RecordBatch{
		Version: 2, Records: records, LastOffsetDelta: int32(q.sent - 1),
		FirstTimestamp: now, MaxTimestamp: now,
		PartitionLeaderEpoch: -1, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
	}, size
}

// settle applies the broker's answer to the last batch.
func (q *partitionQueue) settle(topic string, codec sarama.CompressionCodec, block *sarama.ProduceResponseBlock) {
	switch answer := refusalIn(block); {
	case answer == nil:
		q.entries, q.limit = q.entries[q.sent:], max(q.limit, 2*q.sent)
	case !isAny(answer, sarama.ErrMessageSizeTooLarge, sarama.ErrMessageSetSizeTooLarge, sarama.ErrInvalidRecord):
		q.stop(topic, answer)
	case q.sent > 1:
		q.limit = q.sent / 2
	case errors.Is(answer, sarama.ErrInvalidRecord):
		q.rejectFirst(fmt.Errorf("topic %q: %w", topic, answer))
	default:
		q.markTooLarge(topic, codec, answer)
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
func (q *partitionQueue) rejectFirst(reason error) {
	q.failFirst(fmt.Errorf("%w: %w", relay.ErrRejected, reason), errBehindRejected)
}

// failFirst takes the first entry and the rest of its key out of the queue, so that other keys go on.
func (q *partitionQueue) failFirst(reason, reasonOfRest error) {
	first := q.entries[0]
	*first.result = reason
	q.entries = slices.DeleteFunc(q.entries[1:], func(e *entry) bool {
		behind := string(e.record.Key) == string(first.record.Key)
		if behind {
			*e.result = reasonOfRest
		}
		return behind
	})
}

// pending reports whether the queue has something to send.
func (q *partitionQueue) pending() bool { return q.err == nil && len(q.entries) > 0 }

func (q *partitionQueue) stop(topic string, err error) {
	if q.pending() {
		q.err = topicError(topic, err)
	}
}

// worthResending reports whether fresh metadata and a fresh connection may get past the queue's error.
func (q *partitionQueue) worthResending() bool {
	return isHangUp(q.err) ||
		isAny(q.err, sarama.ErrNotLeaderForPartition, sarama.ErrLeaderNotAvailable, sarama.ErrUnknownTopicOrPartition, syscall.ECONNREFUSED)
}

// failRemaining gives the queue's error to each entry that was not acknowledged.
func (q *partitionQueue) failRemaining() {
	err := unavailable(q.err)
	for _, e := range q.entries {
		*e.result = err
	}
}

// unavailable marks an error that would stop any event of a partition.
func unavailable(err error) error {
	if err == nil || isAny(err, relay.ErrTopicUnavailable, pace.ErrBusy) {
		return err
	}
	return fmt.Errorf("%w: %w", relay.ErrPartitionUnavailable, err)
}
