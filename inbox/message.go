package inbox

import (
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/internal/identity"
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

	formerly identity.Parts // see identify.Event
}

// read turns a record into a message. With an error, the message has a made-up
// identity under which it can be parked.
func read(rec Record, custom func(Record) (Identity, error)) (Message, error) {
	var adapted identify.Custom
	if custom != nil {
		adapted = func(r identify.Record) (identity.Parts, error) {
			id, err := custom(Record{Topic: r.Topic, Key: r.Key, Headers: r.Headers, Payload: r.Payload, Time: r.Time, Origin: r.Origin, notes: r.Notes})
			return identity.Parts(id), err
		}
	}
	e, err := identify.Read(rec.toIdentify(), adapted)
	return Message{
		Identity: Identity(e.Identity), ID: e.ID, Topic: e.Topic, Key: e.Key,
		Time: e.Time, Headers: e.Headers, Payload: e.Payload, formerly: e.Formerly,
	}, err
}

func payloadHash(payload []byte) int64 {
	return int64(xxhash.Sum64(payload))
}
