// Package wire defines how an event travels: a binary-mode CloudEvent in a
// Watermill message, whose metadata become the broker's headers.
package wire

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// The headers that pgonce writes.
const (
	SpecVersion = "ce_specversion"
	ID          = "ce_id"
	Source      = "ce_source"
	Type        = "ce_type"
	Time        = "ce_time"
	BizID       = "ce_bizid"
	Occurrence  = "ce_occurrence"
	Key         = "ce_partitionkey"
	ContentType = "content-type"
	TraceParent = "traceparent"
	// WatermillID is added by Watermill's marshalers, from the message's UUID.
	WatermillID = "_watermill_message_uuid"
)

// The headers that carry context from an event to its follow-ups. They are stored
// among the user's headers and are not Reserved, so every relay passes them on.
const (
	// Correlation is the ID of the event that began a chain. That event has none.
	Correlation = "pgonce_correlation"
	// Cause is the ID of the event whose handler enqueued this one.
	Cause = "pgonce_cause"
	// Baggage is OpenTelemetry's, in the W3C's format and within its limits.
	Baggage           = "pgonce_baggage"
	MaxBaggageBytes   = 8192
	MaxBaggageMembers = 64
)

// Tombstone is stored among the headers of an event that has no value, beside an
// empty payload, and is not sent. Unlike a column it survives the programs that
// know nothing of tombstones, when they release, archive or replay the event.
const Tombstone = "pgonce_tombstone"

// Columns selects an Event from the outbox table, named o, in Fields' order.
const Columns = Attributes + `, o.headers::text, o.payload`

// Attributes is Columns without the two that can be large.
const Attributes = `o.position, o.id, o.created_at, o.source, o.topic, o.type, o.key, o.biz_id, o.occurrence, o.content_type`

// NotBlank is true of the outbox row o if it is an event. Retention cannot delete
// the row at the cursor's mark, so it empties that row instead.
const NotBlank = `o.topic <> ''`

// Event is a row of the outbox.
type Event struct {
	Position    int64
	ID          string
	Time        time.Time
	Source      string
	Topic       string
	Type        string
	Key         string
	BizID       string
	Occurrence  string
	ContentType string
	Headers     []byte // a JSON object of strings, or nil
	Payload     []byte
}

// Fields returns the targets for scanning Columns.
func (e *Event) Fields() []any {
	return []any{
		&e.Position, &e.ID, &e.Time, &e.Source, &e.Topic, &e.Type, &e.Key, &e.BizID,
		&e.Occurrence, &e.ContentType, &e.Headers, &e.Payload,
	}
}

// Size is what the event counts against a byte budget.
func (e *Event) Size() int { return len(e.Payload) + len(e.Headers) }

// Metadata returns the headers of the event's Message.
func (e *Event) Metadata() (message.Metadata, error) {
	m, err := e.Message()
	if err != nil {
		return nil, err
	}
	return m.Metadata, nil
}

// Message returns the event as it is published. Its Payload is nil for a
// tombstone, and for nothing else. pgonce's own headers overrule the user's.
func (e *Event) Message() (*message.Message, error) {
	m, payload := make(message.Metadata, 8), e.Payload
	if payload == nil {
		payload = []byte{}
	}
	if len(e.Headers) > 0 {
		if err := json.Unmarshal(e.Headers, &m); err != nil || m == nil {
			return nil, fmt.Errorf("the headers of event %s are not a JSON object of strings", e.ID)
		}
		if m[Tombstone] != "" && len(payload) == 0 {
			payload = nil
		}
		maps.DeleteFunc(m, func(name, _ string) bool { return Reserved(name) })
	}
	m[SpecVersion] = "1.0"
	m[ID] = e.ID
	m[Source] = e.Source
	m[Type] = e.Type
	m[Time] = e.Time.UTC().Format(time.RFC3339Nano)
	m[Key] = e.Key
	if e.BizID != e.ID {
		m[BizID] = e.BizID
	}
	if e.Occurrence != "" {
		m[Occurrence] = e.Occurrence
	}
	if e.ContentType != "" {
		m[ContentType] = e.ContentType
	}
	return &message.Message{UUID: e.ID, Metadata: m, Payload: payload}, nil
}

// KeyOf returns the key that orders and partitions a message: its own, else
// its biz ID, else its ID.
func KeyOf(m *message.Message) string {
	if key := m.Metadata[Key]; key != "" {
		return key
	}
	return cmp.Or(m.Metadata[BizID], m.UUID)
}

// Reserved reports whether only pgonce may write a header, in any letter case.
func Reserved(name string) bool {
	switch strings.ToLower(name) {
	case SpecVersion, ID, Source, Type, Time, BizID, Occurrence, Key, WatermillID, Tombstone:
		return true
	}
	return false
}

// OfOneEvent reports whether a header describes its event, or is set anew for each
// event, and so must not be copied to another.
func OfOneEvent(name string) bool {
	name = strings.ToLower(name)
	switch name {
	case ContentType, TraceParent, "tracestate", DeliveryKey, WatermillID:
		return true
	}
	return strings.HasPrefix(name, "ce_") || strings.HasPrefix(name, "pgonce_")
}
