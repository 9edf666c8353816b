package kafka

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/place"
)

const (
	// maxOutstanding is how many of a partition's records the inbox may have:
	// enough to fill batches of 1,000 while others are being handled.
	maxOutstanding = 4096
	// maxWaiting is how many more are fetched ahead, to cover the time that it
	// takes to resume a paused partition.
	maxWaiting = 4 * maxOutstanding
	// recordOverhead is about what a record's structures and header map cost in memory.
	recordOverhead = 512
)

// reader moves one partition's records to the inbox, from one starting position
// on. To go back, it ends, and the member starts another.
type reader struct {
	member   *member
	start    place.Place
	progress *progress
	// stop ends the context under which the records are delivered.
	stop context.CancelCauseFunc
	// ended is closed once the reader no longer waits for any record.
	ended chan struct{}

	// These are for checkpoints, of which one runs at a time.
	storedUnder       place.Group
	lease             place.Lease
	stored, committed place.Position

	mu sync.Mutex
	// waiting is fetched and not yet delivered.
	waiting      []fetched
	waitingBytes int
	paused       bool
	// noMore is why the reader takes no further records from the fetcher.
	noMore error
}

type fetched struct {
	record inbox.Record
	// after is the position that follows the record.
	after place.Position
	size  int
	// marker is set for the end of a transaction, which only takes up an offset.
	marker bool
}

func (r *reader) hasEnded() bool {
	select {
	case <-r.ended:
		return true
	default:
		return false
	}
}

// run delivers records until ctx ends or it cannot go on, and then waits a while for their outcomes.
func (r *reader) run(ctx context.Context) {
	r.stop(r.read(ctx))
	r.member.fetcher.remove(r)
	r.mu.Lock()
	r.waiting, r.noMore = nil, context.Cause(ctx)
	r.setPaused(false) // The client would keep the partition paused for the next reader.
	r.mu.Unlock()

	timeout := time.After(drainTimeout)
	for r.progress.state().records > 0 {
		select {
		case <-r.progress.changed:
		case <-timeout:
			r.member.log.Warn("giving up a partition whose records are still being handled; they will come again",
				"topic", r.start.Topic, "partition", r.start.Number)
			return
		}
	}
}

// read returns why it has stopped.
func (r *reader) read(ctx context.Context) error {
	var batch []inbox.Record
	for {
		select {
		case <-ctx.Done():
		case <-r.progress.changed:
		}
		state := r.progress.state()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if state.givenUp != nil {
			return fmt.Errorf("a record was given up: %w", state.givenUp)
		}
		var err error
		if batch, err = r.take(batch[:0], state); err != nil {
			return err
		}
		if len(batch) > 0 {
			r.member.deliver(ctx, batch)
			clear(batch)
		}
	}
}

// receive is called by the fetcher.
func (r *reader) receive(records []*kgo.Record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.noMore != nil {
		return
	}
	for _, record := range records {
		f := convert(record)
		r.waiting, r.waitingBytes = append(r.waiting, f), r.waitingBytes+f.size
	}
	r.pauseIfFull()
	wake(r.progress.changed)
}

// expectNoMore has the reader end once what it holds is done. Those records may
// be the only copies left.
func (r *reader) expectNoMore(reason error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.noMore == nil {
		r.noMore = reason
		r.setPaused(true)
		wake(r.progress.changed)
	}
}

// take adds to batch as many waiting records as the bounds allow. One always fits
// when none is outstanding. It fails if there will never be another.
func (r *reader) take(batch []inbox.Record, state progressState) ([]inbox.Record, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.noMore != nil && len(r.waiting) == 0 && state.records == 0 {
		return nil, r.noMore
	}
	n, share := 0, int(r.member.share.Load())
	for ; n < len(r.waiting) && state.records+n < maxOutstanding && state.bytes < share; n++ {
		state.bytes += r.waiting[n].size
		r.waitingBytes -= r.waiting[n].size
	}
	// The closures must not hold the reader, which a stuck handler would keep alive.
	progress, awaitingDone := r.progress, &r.member.awaitingDone
	deliveries := progress.open(r.waiting[:n])
	for i := range deliveries {
		record, delivery := r.waiting[i].record, &deliveries[i]
		if r.waiting[i].marker {
			progress.finish(delivery, nil)
			continue
		}
		record.Done = func(err error) {
			if progress.finish(delivery, err) {
				awaitingDone.Add(-1)
			}
		}
		batch = append(batch, record)
	}
	awaitingDone.Add(int64(len(batch)))
	clear(r.waiting[:n])
	if n == len(r.waiting) {
		r.waiting = r.waiting[:0]
	} else {
		r.waiting = r.waiting[n:]
	}
	r.pauseIfFull()
	return batch, nil
}

func (r *reader) pauseIfFull() {
	bytes := r.waitingBytes + r.progress.state().bytes
	r.setPaused(r.noMore != nil || len(r.waiting) >= maxWaiting || int64(bytes) >= r.member.share.Load())
}

func (r *reader) setPaused(paused bool) {
	if paused == r.paused {
		return
	}
	r.paused = paused
	partition := map[string][]int32{r.start.Topic: {r.start.Number}}
	if paused {
		r.member.fetcher.client.PauseFetchPartitions(partition)
	} else {
		r.member.fetcher.client.ResumeFetchPartitions(partition)
	}
}

// convert copies a message out of its fetch response, which one slow record
// would otherwise keep in memory whole. Its strings share one allocation. Of
// headers with one name the last wins, as in Kafka's own client.
func convert(message *kgo.Record) fetched {
	after := place.Position{Offset: message.Offset + 1, LeaderEpoch: message.LeaderEpoch}
	if message.Attrs.IsControl() {
		return fetched{after: after, marker: true}
	}
	timestamp := message.Timestamp
	if timestamp.UnixMilli() < 0 { // how Kafka says that there is none
		timestamp = time.Time{}
	}
	length := len(message.Key) + len(message.Topic) + 32
	for _, header := range message.Headers {
		length += len(header.Key) + len(header.Value)
	}
	var text strings.Builder
	text.Grow(length)
	keep := func(b []byte) string {
		text.Write(b)
		return text.String()[text.Len()-len(b):]
	}
	headers := make(map[string]string, len(message.Headers))
	for _, header := range message.Headers {
		headers[keep([]byte(header.Key))] = keep(header.Value)
	}
	origin := append(make([]byte, 0, 288), message.Topic...)
	origin = strconv.AppendInt(append(origin, '/'), int64(message.Partition), 10)
	origin = strconv.AppendInt(append(origin, '@'), message.Offset, 10)
	return fetched{
		record: inbox.Record{
			Topic: message.Topic, Key: keep(message.Key), Headers: headers,
			Payload: bytes.Clone(message.Value), Time: timestamp, Origin: keep(origin),
		},
		after: after,
		size:  recordOverhead + length + len(message.Value),
	}
}
