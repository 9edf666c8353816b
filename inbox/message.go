package inbox

import (
	"cmp"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// Identity names a business operation. A consumer applies each identity once.
// The parts may hold any bytes, and are compared exactly.
type Identity struct {
	// Source is the producer's stable name. With a tenant it is as [Identity.ForTenant] makes it.
	Source string
	// Type is the kind of event, and selects the handler.
	Type string
	// BizID is the producer's name for the operation, else the event's ID.
	BizID string
	// Occurrence tells apart the scheduled events of one operation.
	Occurrence string
}

// DueAt returns the time that the occurrence names: a recurring event's tick, or the
// DeliverAt of an event without an Occurrence of its own. It is zero for any other.
func (id Identity) DueAt() time.Time { return identity.TimeOf(id.Occurrence) }

// ForTenant returns the same operation of one tenant, whose name becomes part of
// Source. An empty tenant changes nothing.
func (id Identity) ForTenant(tenant string) Identity {
	if _, source := identity.Unfold(id.Source); tenant != "" {
		id.Source = identity.Fold(tenant, source)
	}
	return id
}

func (id Identity) parts() identity.Parts { return identity.Parts(id) }

func (id Identity) stored() identity.Parts { return id.parts().Stored() }

// Message is what a handler gets. Headers and Payload are shared with later
// attempts, and must not be changed.
type Message struct {
	Identity
	// Tenant is whose message it is, if the producer named one.
	Tenant string
	// ID is the event's own ID, if it has one.
	ID    string
	Topic string
	// Key orders the message within its topic and tenant. A record without one is keyed by its biz ID.
	Key string
	// Time is when the event happened, else the broker's timestamp, else zero.
	Time    time.Time
	Headers map[string]string
	// Payload is nil for a [Tombstone].
	Payload []byte
	// Attempt is one more than the failures counted so far.
	Attempt int
	// Try is like Attempt, but also counts the failures that cost no attempt, as under [RetryAfter].
	Try int

	// Correlation is shared by an event and all that follow from it, in any
	// service. It is the ID of the first, unless that one's producer chose another.
	Correlation string
	// Cause is the ID of the event whose handler enqueued this one, if any.
	Cause string

	// orderKey is Key as it is sent and stored, with the tenant folded in.
	orderKey string
	called   commitResult   // of an effect whose call has succeeded
	formerly identity.Parts // see identify.Event
}

// messageOf is an event as its handler sees it.
func messageOf(e identify.Event) Message {
	tenant, _ := identity.Unfold(e.Identity.Source)
	m := Message{
		Identity: Identity(e.Identity), Tenant: tenant,
		ID: e.ID, Topic: e.Topic, Key: identity.Plain(tenant, e.Key), Time: e.Time, Headers: e.Headers, Payload: e.Payload,
		Cause: e.Headers[wire.Cause], orderKey: e.Key, formerly: e.Formerly,
	}
	m.Correlation = cmp.Or(identity.Typed(e.Headers[wire.Correlation]), m.storedID())
	return m
}

// read turns a record into a message. With an error, the message has a made-up
// identity under which it can be parked.
func read(rec Record, custom func(Record) (Identity, error)) (Message, error) {
	var adapted identify.Custom
	if custom != nil {
		adapted = func(r identify.Record) (identity.Parts, error) {
			id, err := custom(Record{Topic: r.Topic, Key: r.Key, Headers: r.Headers, Payload: r.Payload, Time: r.Time, Origin: r.Origin, notes: r.Notes})
			return id.parts(), err
		}
	}
	e, err := identify.Read(rec.toIdentify(), adapted)
	return messageOf(e), err
}

func payloadHash(payload []byte) int64 {
	return int64(xxhash.Sum64(payload))
}
