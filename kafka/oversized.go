package kafka

import (
	"bytes"
	"fmt"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// markTooLarge marks the first entry, which the broker has refused for its size,
// and all others that are no smaller. Asking the broker about each of those would
// take a round trip apiece, while the good events behind them wait.
//
// An entry must be no smaller both before and after compression. The broker checks
// the size as it was sent, and again as the topic's compression.type stores it, and
// does not say which was too large.
//
// What is learned lasts for this call only, so a raised limit counts at once.
func (q *partitionQueue) markTooLarge(topic string, codec sarama.CompressionCodec, refusal error) {
	scale := newScale(codec)
	refused := q.entries[0]
	for _, e := range q.entries {
		if e.invalid == nil && e.size >= refused.size && scale.weigh(e) >= scale.weigh(refused) {
			e.invalid = fmt.Errorf("about %d bytes are too many for topic %q; raise its max.message.bytes: %w", e.size, topic, refusal)
		}
	}
	q.postponeInvalid()
}

// scale measures a record as the broker does: encoded, and then compressed.
type scale struct {
	compressor kgo.Compressor // nil without compression
	record     kmsg.Record
	encoded    []byte
	compressed bytes.Buffer
}

func newScale(codec sarama.CompressionCodec) *scale {
	codecs := map[sarama.CompressionCodec]kgo.CompressionCodec{
		sarama.CompressionGZIP: kgo.GzipCompression(), sarama.CompressionSnappy: kgo.SnappyCompression(),
		sarama.CompressionLZ4: kgo.Lz4Compression(), sarama.CompressionZSTD: kgo.ZstdCompression(),
	}
	compressor, _ := kgo.DefaultCompressor(codecs[codec]) // It fails only for an unknown codec.
	return &scale{compressor: compressor}
}

func (s *scale) weigh(e *entry) int {
	if e.weight > 0 {
		return e.weight
	}
	s.record.Key, s.record.Value, s.record.Headers = e.record.Key, e.record.Value, s.record.Headers[:0]
	for _, header := range e.record.Headers {
		s.record.Headers = append(s.record.Headers, kmsg.Header{Key: string(header.Key), Value: header.Value})
	}
	s.encoded = s.record.AppendTo(s.encoded[:0])
	e.weight = len(s.encoded)
	if s.compressor != nil {
		s.compressed.Reset()
		compressed, _ := s.compressor.Compress(&s.compressed, s.encoded)
		e.weight = len(compressed)
	}
	return e.weight
}

// markOversized has the entries rejected that no request of limit bytes can hold. Zero is no limit.
func markOversized(entries []entry, limit int) {
	if limit == 0 {
		return
	}
	for i := range entries {
		if size := entries[i].size + batchOverhead + requestOverhead; size > limit {
			entries[i].invalid = fmt.Errorf("it takes a request of about %d bytes, and KAFKA_MAX_REQUEST_BYTES (Config.MaxRequestBytes) is %d", size, limit)
		}
	}
}
