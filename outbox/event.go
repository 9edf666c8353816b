package outbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// The SQL function outbox_add has the same limits.
const (
	maxTopicBytes = 249
	maxNameBytes  = 255
	maxKeyBytes   = 1024
)

// Event is what a producer announces. Topic and Type are required.
type Event struct {
	// Topic is up to 249 letters, digits, dots, underscores and hyphens.
	Topic string
	// Type names the kind of event, such as "order.placed".
	Type string
	// Key orders and partitions events. The default is the biz ID.
	Key string
	// BizID names the business operation, such as the order's ID. Consumers
	// apply one source, type and biz ID once, however often it is enqueued. The
	// default is the event's own ULID.
	BizID string
	// Tenant is whose event it is. Two tenants' events are never duplicates of
	// each other, and never wait for each other's keys. The default is the
	// context's: see [WithTenant].
	Tenant string

	// Payload is any bytes, and arrives unchanged. Nil arrives as an empty value.
	Payload []byte
	// Tombstone sends no value at all, which deletes the key from a compacted
	// Kafka topic. It needs a Key or a BizID, and no Payload.
	Tombstone bool
	// ContentType describes the payload, such as "application/json".
	ContentType string
	// Headers travel with the event. The names that pgonce writes are reserved.
	Headers map[string]string

	// DeliverAt or Delay schedules the event, by the database's clock. It takes
	// its place in its key's order when it falls due.
	DeliverAt time.Time
	Delay     time.Duration
	// Occurrence tells apart the scheduled events of one biz ID. The default
	// is the schedule as it was asked for: the time, or the delay.
	Occurrence string
}

// JSON returns event with value as its JSON payload.
func JSON(event Event, value any) (Event, error) {
	payload, err := json.Marshal(value)
	if err != nil {
		return Event{}, fmt.Errorf("outbox: encode Event.Payload: %w", err)
	}
	event.Payload, event.ContentType = payload, "application/json"
	return event, nil
}

func (e *Event) scheduled() bool { return !e.DeliverAt.IsZero() || e.Delay != 0 }

// check refuses whatever the database or a stock broker would.
func (e *Event) check(maxBytes int) error {
	if !validTopic(e.Topic) {
		return fmt.Errorf("Event.Topic %.80q is invalid: use 1 to %d letters, digits, dots, underscores and hyphens", e.Topic, maxTopicBytes)
	}
	if err := e.checkIdentity(); err != nil {
		return err
	}
	if e.Occurrence != "" && !e.scheduled() {
		return errors.New("Event.Occurrence is set on an event that is not scheduled: set DeliverAt or Delay, or use another BizID")
	}
	if e.Tombstone && len(e.Payload) > 0 {
		return errors.New("Event.Tombstone and Event.Payload are both set: a tombstone has no payload")
	}
	if e.Tombstone && e.Key == "" && e.BizID == "" {
		return errors.New("Event.Key is empty: give the key that the tombstone deletes")
	}
	if err := checkText("Event.Key", e.Key, maxKeyBytes); err != nil {
		return err
	}
	if err := checkText("Event.ContentType", e.ContentType, maxNameBytes); err != nil {
		return err
	}
	size := len(e.Payload)
	for name, value := range e.Headers {
		if err := checkHeader(name, value); err != nil {
			return err
		}
		size += len(name) + len(value)
	}
	if size > maxBytes {
		return fmt.Errorf("Event.Payload and Event.Headers are %d bytes, over the limit of %d: send a reference, or raise Config.MaxEventBytes and the broker's limit", size, maxBytes)
	}
	return nil
}

// checkIdentity checks the fields that name an event to its consumers.
func (e *Event) checkIdentity() error {
	switch {
	case strings.TrimSpace(e.Type) == "":
		return errors.New(`Event.Type is empty: name the kind of event, such as "order.placed"`)
	case e.Delay < 0:
		return errors.New("Event.Delay is negative: give zero or more, or set DeliverAt")
	case e.Delay != 0 && !e.DeliverAt.IsZero():
		return errors.New("Event.DeliverAt and Event.Delay are both set: give one")
	case e.DeliverAt.UTC().Year() < 1 || e.DeliverAt.UTC().Year() > 9999:
		return errors.New("Event.DeliverAt is out of range: stay within the years 1 to 9999")
	}
	if err := checkText("Event.Type", e.Type, maxNameBytes); err != nil {
		return err
	}
	if err := checkText("Event.BizID", e.BizID, maxNameBytes); err != nil {
		return err
	}
	return checkText("Event.Occurrence", e.Occurrence, maxNameBytes)
}

// checkTenant checks that the source and the key still fit with the tenant folded in.
func (e *Event) checkTenant(source string) error {
	if e.Tenant == "" {
		return nil
	}
	if err := checkText("Event.Tenant", e.Tenant, maxNameBytes); err != nil {
		return err
	}
	if over := len(identity.Fold(e.Tenant, source)) - maxNameBytes; over > 0 {
		return fmt.Errorf("Event.Tenant and Config.Source are stored together, and are %d bytes over the limit of %d: shorten or hash the tenant", over, maxNameBytes)
	}
	if over := len(identity.Fold(e.Tenant, e.Key)) - maxKeyBytes; over > 0 {
		return fmt.Errorf("Event.Tenant and Event.Key are stored together, and are %d bytes over the limit of %d: shorten or hash the key", over, maxKeyBytes)
	}
	return nil
}

func checkHeader(name, value string) error {
	switch {
	case name == "":
		return errors.New("Event.Headers has an empty name: name each header")
	case wire.Reserved(name):
		return fmt.Errorf("Event.Headers: %q is reserved: choose another name, or pass a message's headers on with its OwnHeaders", name)
	case !storable(name) || !storable(value):
		return fmt.Errorf("Event.Headers: %.80q holds a NUL or invalid UTF-8: encode binary data, for instance as base64", name)
	case len(value) > maxNameBytes && strings.EqualFold(name, wire.ContentType):
		return fmt.Errorf("Event.Headers: %s is %d bytes, over the limit of %d: shorten it", wire.ContentType, len(value), maxNameBytes)
	}
	return nil
}

func checkText(field, value string, limit int) error {
	if len(value) > limit {
		return fmt.Errorf("%s is %d bytes, over the limit of %d: shorten or hash it", field, len(value), limit)
	}
	if !storable(value) {
		return fmt.Errorf("%s holds a NUL or invalid UTF-8: encode binary data, for instance as hex", field)
	}
	return nil
}

func storable(s string) bool { return utf8.ValidString(s) && strings.IndexByte(s, 0) < 0 }

func validTopic(topic string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	return topic != "" && topic != "." && topic != ".." && len(topic) <= maxTopicBytes && strings.Trim(topic, allowed) == ""
}
