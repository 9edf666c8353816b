package kafka

import (
	"errors"
	"slices"
	"time"

	"github.com/IBM/sarama"
)

// The search for a partition's oldest unread record reads one batch, which is
// mostly enough, and then ever more. It gives up after about 70 MiB.
const (
	maxSearchFetches = 12
	maxSearchBytes   = 8 << 20
)

// findOldest dates a lag, and takes out of it what precedes its first record. A
// consumer is never given an aborted record or the marker that ends a
// transaction, so their age says nothing about the consumer. The records of an
// open transaction do count: nobody can read past one that hangs.
func findOldest(leader *sarama.Broker, p *PartitionLag) error {
	// However low the limit, a broker sends the first batch whole.
	limit, isolation := int32(1), sarama.ReadCommitted
	for range maxSearchFetches {
		if p.Lag == 0 {
			break
		}
		offset := p.End - p.Lag
		block, err := fetchFrom(leader, p, offset, limit, isolation)
		if err != nil {
			return err
		}
		next, timestamp, found := firstRecord(block, offset)
		if p.Lag = max(p.End-next, 0); found || next > offset {
			p.Oldest = timestamp
		}
		if found {
			break
		}
		if next == offset && offset >= block.LastStableOffset {
			isolation = sarama.ReadUncommitted // An open transaction begins here.
		} else {
			limit = min(max(limit*8, 128<<10), maxSearchBytes)
		}
	}
	if p.Lag == 0 {
		p.Oldest = time.Time{}
	}
	return nil
}

// firstRecord finds, from offset on, the first record that is neither aborted nor
// a marker. Without one it returns where to search on, and the last batch's time.
func firstRecord(block *sarama.FetchResponseBlock, offset int64) (_ int64, timestamp time.Time, found bool) {
	aborted := block.AbortedTransactions
	for _, records := range block.RecordsSet {
		batch := records.RecordBatch
		if batch == nil {
			return offset, time.Time{}, true // The format from before Kafka 0.11 has no transactions.
		} else if batch.PartialTrailingRecord {
			break
		}
		// The broker names an aborted transaction by its producer and its first
		// offset. It lasts until that producer's next marker.
		covers := func(t *sarama.AbortedTransaction) bool {
			return t.ProducerID == batch.ProducerID && t.FirstOffset <= batch.FirstOffset
		}
		first := slices.IndexFunc(batch.Records, func(r *sarama.Record) bool { return batch.FirstOffset+r.OffsetDelta >= offset })
		if batch.Control {
			aborted = slices.DeleteFunc(aborted, covers)
		} else if first >= 0 && (!batch.IsTransactional || !slices.ContainsFunc(aborted, covers)) {
			record := batch.Records[first]
			return batch.FirstOffset + record.OffsetDelta, timeOf(batch, record), true
		}
		offset, timestamp = batch.LastOffset()+1, batch.MaxTimestamp
	}
	return offset, timestamp, false
}

func timeOf(batch *sarama.RecordBatch, record *sarama.Record) time.Time {
	switch {
	case batch.LogAppendTime:
		return batch.MaxTimestamp
	case batch.FirstTimestamp.IsZero():
		return time.Time{}
	}
	return batch.FirstTimestamp.Add(record.TimestampDelta)
}

func fetchFrom(leader *sarama.Broker, p *PartitionLag, offset int64, limit int32, isolation sarama.IsolationLevel) (*sarama.FetchResponseBlock, error) {
	request := &sarama.FetchRequest{Version: 10, MaxBytes: limit, Isolation: isolation, SessionEpoch: -1}
	request.AddBlock(p.Topic, int32(p.Partition), offset, limit, -1)
	response, err := leader.Fetch(request)
	if err != nil {
		return nil, err
	}
	block := response.GetBlock(p.Topic, int32(p.Partition))
	switch {
	case block == nil:
		return nil, sarama.ErrIncompleteResponse
	case !errors.Is(block.Err, sarama.ErrNoError):
		return nil, block.Err
	}
	return block, nil
}
