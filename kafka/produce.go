package kafka

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/relay"
)

const (
	// batchBytes keeps a record batch under a stock broker's limit of 1 MiB.
	batchBytes   = 960 << 10
	requestBytes = 8 << 20
	// replicaTimeout lets the broker report slow replicas before networkTimeout strikes.
	replicaTimeout = 8 * time.Second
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

// send returns when each lane is empty or stopped. Brokers are served in parallel.
func (p *Publisher) send(ctx context.Context, topic string, leaders []string, lanes []*lane) {
	byLeader := map[string][]*lane{}
	for _, l := range lanes {
		if int(l.partition) >= len(leaders) || leaders[l.partition] == "" {
			l.stop(topic, sarama.ErrLeaderNotAvailable)
			continue
		}
		byLeader[leaders[l.partition]] = append(byLeader[leaders[l.partition]], l)
	}
	var brokers sync.WaitGroup
	for addr, led := range byLeader {
		brokers.Go(func() {
			for p.produce(ctx, addr, topic, led) {
			}
		})
	}
	brokers.Wait()
}

// produce sends one request, with one batch from each lane that fits. It
// reports whether there was anything to send.
func (p *Publisher) produce(ctx context.Context, addr, topic string, lanes []*lane) bool {
	request := &sarama.ProduceRequest{Version: 8, RequiredAcks: sarama.WaitForAll, Timeout: int32(replicaTimeout / time.Millisecond)}
	var aboard []*lane
	room := requestBytes
	for _, l := range lanes {
		batch, size := l.nextBatch()
		// A batch over requestBytes travels alone, and alone takes the blame.
		if batch == nil || size > room && len(aboard) > 0 {
			continue
		}
		batch.Codec, batch.CompressionLevel = p.cluster.config.codec(), sarama.CompressionLevelDefault
		request.AddBatch(topic, l.partition, batch)
		aboard, room = append(aboard, l), room-size
	}
	if len(aboard) == 0 {
		return false
	}
	var response *sarama.ProduceResponse
	err := p.cluster.call(ctx, addr, func(broker *sarama.Broker) (err error) {
		response, err = broker.Produce(request)
		return err
	})
	if _, unencodable := errors.AsType[sarama.PacketEncodingError](err); unencodable && room < 0 {
		aboard[0].settle(topic, sarama.ErrMessageSizeTooLarge)
		return true
	}
	if err != nil {
		for _, l := range lanes {
			l.stop(topic, err)
		}
		return false
	}
	for _, l := range aboard {
		if block := response.GetBlock(topic, l.partition); block != nil {
			l.settle(topic, block.Err)
		} else {
			l.stop(topic, sarama.ErrIncompleteResponse)
		}
	}
	return true
}

// nextBatch returns the head of the queue and its size, or nil.
func (l *lane) nextBatch() (_ *sarama.RecordBatch, size int) {
	for l.err == nil && len(l.queue) > 0 && l.queue[0].invalid != nil {
		l.rejectFirst(l.queue[0].invalid)
	}
	if l.err != nil || len(l.queue) == 0 {
		return nil, 0
	}
	candidates := l.queue[:min(l.limit, len(l.queue))]
	records := make([]*sarama.Record, 0, len(candidates))
	for i, e := range candidates {
		if i > 0 && (size+e.size > batchBytes || e.invalid != nil) {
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
func (l *lane) settle(topic string, answer sarama.KError) {
	switch {
	case errors.Is(answer, sarama.ErrNoError):
		l.queue, l.limit = l.queue[l.sent:], max(l.limit, 2*l.sent)
	case !isAny(answer, sarama.ErrMessageSizeTooLarge, sarama.ErrMessageSetSizeTooLarge, sarama.ErrInvalidRecord):
		l.stop(topic, answer)
	case l.sent > 1:
		l.limit = l.sent / 2
	case errors.Is(answer, sarama.ErrInvalidRecord):
		l.rejectFirst(fmt.Errorf("topic %q: %w", topic, answer))
	default:
		l.rejectFirst(fmt.Errorf("about %d bytes are too many for topic %q; raise its max.message.bytes", l.queue[0].size, topic))
	}
}

// rejectFirst gives up the first entry, and withholds the rest of its key.
func (l *lane) rejectFirst(reason error) {
	first := l.queue[0]
	*first.result = fmt.Errorf("%w: %w", relay.ErrRejected, reason)
	l.queue = slices.DeleteFunc(l.queue[1:], func(e *entry) bool {
		behind := string(e.record.Key) == string(first.record.Key)
		if behind {
			*e.result = errBehindRejected
		}
		return behind
	})
}

func (l *lane) stop(topic string, err error) {
	if l.err == nil && len(l.queue) > 0 {
		l.err = topicError(topic, err)
	}
}

// worthResending reports whether fresh metadata and a fresh connection may mend the lane.
func (l *lane) worthResending() bool {
	return isAny(l.err, sarama.ErrNotLeaderForPartition, sarama.ErrLeaderNotAvailable, sarama.ErrUnknownTopicOrPartition,
		io.EOF, syscall.ECONNRESET, syscall.EPIPE, syscall.ECONNREFUSED)
}

// abandon fails whatever is left.
func (l *lane) abandon() {
	for _, e := range l.queue {
		*e.result = l.err
	}
}
