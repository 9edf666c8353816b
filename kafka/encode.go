package kafka

import (
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/internal/wire"
)

var errReservedHeader = errors.New("the header " + wire.WatermillID + " is reserved for the message's UUID")

// entry is a message on its way.
type entry struct {
	record sarama.Record
	size   int
	// weight is its size as the broker counts it, or 0 until that is needed.
	weight int
	result *error
	// invalid is why the message may not be sent.
	invalid error
}

// encoder makes the same records as Marshaler, in memory that is used again.
// Marshaler's two dozen allocations per event would be half of a call's work.
type encoder struct {
	entries  []entry
	headers  []sarama.RecordHeader
	pointers []*sarama.RecordHeader
}

var encoders = sync.Pool{New: func() any { return new(encoder) }}

// encode returns an entry for each message, valid until release.
func (c *encoder) encode(messages []*message.Message) []entry {
	headers := 0
	for _, m := range messages {
		headers += len(m.Metadata) + 1
	}
	c.entries = slices.Grow(c.entries[:0], len(messages))[:len(messages)]
	c.headers, c.pointers = slices.Grow(c.headers[:0], headers), slices.Grow(c.pointers[:0], headers)
	for i, m := range messages {
		e, first := &c.entries[i], len(c.pointers)
		e.record.Key, e.record.Value = bytesOf(wire.KeyOf(m)), m.Payload
		// The constant allows for the lengths and deltas around the bytes.
		e.size = 32 + len(e.record.Key) + len(m.Payload) + c.header(wire.WatermillID, m.UUID)
		for name, value := range m.Metadata {
			if name != wire.WatermillID {
				e.size += c.header(name, value)
			} else if value != "" {
				e.invalid = errReservedHeader
			}
		}
		e.record.Headers = c.pointers[first:]
	}
	return c.entries
}

// header adds a header and returns the most that it takes in a batch.
func (c *encoder) header(name, value string) int {
	c.headers = append(c.headers, sarama.RecordHeader{Key: bytesOf(name), Value: bytesOf(value)})
	c.pointers = append(c.pointers, &c.headers[len(c.headers)-1])
	return 6 + len(name) + len(value)
}

// bytesOf returns the bytes of s itself, so they must only be read. Copying every
// header would add a tenth to the relay's work.
func bytesOf(s string) []byte {
	if s == "" {
		return []byte{} // Kafka tells an empty key or value from a null one.
	}
	return unsafe.Slice(unsafe.StringData(s), len(s))
}

// release lets go of the messages and offers the memory to the next call.
func (c *encoder) release() {
	clear(c.entries)
	clear(c.headers)
	encoders.Put(c)
}
