// Package identify finds a record's identity, key and time, whichever producer
// wrote it. It does no I/O. Stored claims depend on its answers: see former.go
// before changing one.
package identify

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

// Record is inbox.Record, without its Done.
type Record struct {
	Topic, Key string
	Headers    map[string]string
	Payload    []byte
	Time       time.Time
	Origin     string
	Notes
}

// Notes is what pgonce itself adds to a record.
type Notes struct {
	// Literal asks for the record to be read as in readAsReleased. It travels with
	// the record, so that it gets through a user's function to inbox.Header.
	Literal bool
	// FromMarshaler says that Key, Time and Origin come from a wire.Delivery.
	FromMarshaler bool
	// Mirror is the topic that the record was read from, if inbox.Mirrored has replaced it.
	Mirror string
}

// Custom is inbox.Config.Identify. It may be nil.
type Custom func(Record) (identity.Parts, error)

// Event is what a record turns out to be. See inbox.Message for its fields.
type Event struct {
	Identity       identity.Parts
	ID, Topic, Key string
	Time           time.Time
	Headers        map[string]string
	Payload        []byte
	// Formerly is the identity that an earlier release gave this record, where
	// that differs from today's, and otherwise zero. A claim under it counts.
	Formerly identity.Parts
}

// Read turns a record into an event. With an error, the event has a made-up
// identity under which it can be parked.
func Read(rec Record, custom Custom) (Event, error) {
	m, err := readOnce(rec, custom)
	if old, accepted, differs := readAsReleased(rec, custom); differs {
		if old.Identity != m.Identity {
			m.Formerly = old.Identity
		}
		if accepted && len(old.Payload) != len(m.Payload) {
			// A structured CloudEvent that was taken whole stays whole, because
			// its claim has a hash of these bytes. Data opens it.
			m.Headers, m.Payload = old.Headers, old.Payload
		}
	}
	return m, err
}

func readOnce(rec Record, custom Custom) (Event, error) {
	rec, id, err := recognize(rec, custom)
	if err != nil {
		id = identity.Parts{BizID: madeUpID(rec)}
	}
	m := Event{
		Identity: id,
		ID:       eventID(rec.PlainHeaders()),
		Topic:    rec.Topic,
		Time:     eventTime(rec),
		Headers:  rec.Headers,
		Payload:  rec.Payload,
	}
	// A key keeps any JSON around it. Another spelling would let a message
	// overtake the rows that an earlier release has set aside under this one.
	if m.Key = rec.Key; m.Key == "" {
		m.Key = cmp.Or(rec.Headers[wire.Key], m.Identity.BizID)
	}
	// A tenant that only Config.Identify names is not folded into the key. A record for which
	// that fails has no known tenant, and must still hold the later records of its key.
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
	if header := rec.PlainHeaders()[wire.Time]; header != "" {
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
