package inbox

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// Identity names a business operation. A consumer applies each identity once.
// The parts may hold any bytes, and are compared exactly.
type Identity struct {
	// Source is the producer's stable name.
	Source string
	// Type is the kind of event, and selects the handler.
	Type string
	// BizID is the producer's name for the operation, else the event's ID.
	BizID string
	// Occurrence tells apart the scheduled events of one operation.
	Occurrence string
}

func (id Identity) stored() identity.Parts { return identity.Parts(id).Stored() }

// Message is what a handler gets. Headers and Payload are shared with later
// attempts, and must not be changed.
type Message struct {
	Identity
	// ID is the event's own ID, if it has one.
	ID    string
	Topic string
	// Key orders the message within its topic. A record without one is keyed by its biz ID.
	Key string
	// Time is when the event happened, else the broker's timestamp, else zero.
	Time    time.Time
	Headers map[string]string
	// Payload is nil for a [Tombstone].
	Payload []byte
	// Attempt is one more than the failures counted so far.
	Attempt int

	// formerly is the identity that an earlier release gave this record, where
	// that differs from today's, and otherwise zero. A claim under it counts.
	// But a tombstone may repeat the ID of the event before it, so for a nil
	// Payload only a claim with the same payload hash is its own.
	formerly Identity
}

// read turns a record into a message. With an error, the message has a made-up
// identity under which it can be parked.
func read(rec Record, identify func(Record) (Identity, error)) (Message, error) {
	m, err := readOnce(rec, identify)
	if old, accepted, differs := readAsReleased(rec, identify); differs {
		if old.Identity != m.Identity {
			m.formerly = old.Identity
		}
		if accepted && len(old.Payload) != len(m.Payload) {
			// A structured CloudEvent that was taken whole stays whole, because
			// its claim has a hash of these bytes. decodeMessage opens it.
			m.Headers, m.Payload = old.Headers, old.Payload
		}
	}
	return m, err
}

func readOnce(rec Record, identify func(Record) (Identity, error)) (Message, error) {
	rec, id, err := recognize(rec, identify)
	if err != nil {
		id = Identity{BizID: madeUpID(rec)}
	}
	m := Message{
		Identity: id,
		ID:       eventID(rec.plainHeaders()),
		Topic:    rec.Topic,
		Time:     eventTime(rec),
		Headers:  rec.Headers,
		Payload:  rec.Payload,
	}
	// A key keeps any JSON around it. Another spelling would let a message
	// overtake the rows that an earlier release has set aside under this one.
	if m.Key = rec.Key; m.Key == "" {
		m.Key = cmp.Or(rec.Headers[wire.Key], m.BizID)
	}
	return m, err
}

// madeUpID is the same for redeliveries of one record and differs otherwise.
// The origin alone would not do: a recreated topic uses its offsets again.
func madeUpID(rec Record) string {
	if rec.Origin == "" {
		return ulid.Make().String()
	}
	digest := xxhash.New()
	_, _ = fmt.Fprintf(digest, "%q %q %d %q ", rec.Topic, rec.Key, rec.Time.UnixMicro(), rec.Headers)
	_, _ = digest.Write(rec.Payload)
	return rec.Origin + "#" + strconv.FormatUint(digest.Sum64(), 16)
}

func eventTime(rec Record) time.Time {
	if header := rec.plainHeaders()[wire.Time]; header != "" {
		if t, err := time.Parse(time.RFC3339Nano, header); err == nil && plausible(t) {
			return t
		}
	}
	if plausible(rec.Time) {
		return rec.Time
	}
	return time.Time{}
}

// plausible rules out the placeholders that producers send for "no time", and
// what PostgreSQL cannot store.
func plausible(t time.Time) bool {
	const year10000 = 253402300800
	return t.Unix() > 0 && t.Unix() < year10000
}

func payloadHash(payload []byte) int64 {
	return int64(xxhash.Sum64(payload))
}
