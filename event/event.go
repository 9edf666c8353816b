// Package event declares each kind of event once, as a typed value that its
// producer and its consumers share. A payload of the wrong type then does not
// compile, and the topic, the type and the key are spelled in one place.
//
// It adds nothing to the wire but a header on payloads of version 2 and later,
// so typed and untyped producers and consumers work together.
//
// A payload with a method Validate() error is checked when it is enqueued, and
// again before a handler gets it.
package event

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"github.com/pgonce/pgonce/inbox"
)

// Options says how a payload is ordered, deduplicated and versioned. The zero
// value suits events that are all distinct and need no order.
type Options[T any] struct {
	// Key returns what the event is about, such as the order's ID. Events of one
	// topic and key are applied in order. Without it, each has a key of its own.
	Key func(T) string

	// OncePer returns the biz ID, for an operation that the producer may enqueue
	// twice. Consumers apply the first event of each biz ID and skip the rest, so
	// read it aloud: an order is placed once per order ID, but it is updated once
	// per order ID and revision. It needs Key.
	//
	// If in doubt, leave it out. Each event then has a biz ID of its own, which in
	// a handler is derived from the message that is being handled: see [Kind.Event].
	OncePer func(T) string

	// Version numbers the payload's shape. The default is 1, which is also the
	// version of every event that does not state one. Raise it when a consumer of
	// the old shape would misread the new.
	Version int
	// Upgrade reads the earlier versions. Make it with [From].
	Upgrade Upgrade[T]
}

// Codec turns payloads into bytes and back.
type Codec[T any] struct {
	// ContentType describes the bytes, such as "application/json".
	ContentType string
	// Encode should give equal bytes for equal values, or an inbox reports a
	// duplicate as a mismatch.
	Encode func(T) ([]byte, error)
	// Decode's error parks the message, unless it is an [inbox.RetryAfter].
	Decode func([]byte) (T, error)
}

// Kind is a kind of event whose payload is a T. Declare it with [JSON] or [New],
// in a package that the producer and the consumers import. It never changes, and
// is safe for concurrent use.
//
// A mistake in the declaration is reported by every call that enqueues, and by
// the Run of an inbox that handles the event.
type Kind[T any] struct {
	topic, typ string
	codec      Codec[T]
	options    Options[T]
}

// JSON declares an event with a JSON payload, which is read as [inbox.JSON] does.
func JSON[T any](topic, typ string, options Options[T]) Kind[T] {
	return New(topic, typ, Codec[T]{
		ContentType: "application/json",
		Encode:      func(value T) ([]byte, error) { return json.Marshal(value) },
		Decode:      decodeJSON[T],
	}, options)
}

// New declares an event with any codec. Package eventpb has one for Protobuf.
func New[T any](topic, typ string, codec Codec[T], options Options[T]) Kind[T] {
	options.Version = cmp.Or(options.Version, 1)
	return Kind[T]{topic: topic, typ: typ, codec: codec, options: options}
}

// Topic returns the topic to which the event is sent.
func (k Kind[T]) Topic() string { return k.topic }

// Type returns the event's type, such as "order.placed".
func (k Kind[T]) Type() string { return k.typ }

// WithTopic returns the same event on another topic, for a program that reads
// its topics' names from its configuration.
func (k Kind[T]) WithTopic(topic string) Kind[T] {
	k.topic = topic
	return k
}

// checkDeclaration leaves the topic and the type to the outbox and the inbox,
// which have rules of their own for them.
func (k Kind[T]) checkDeclaration() error {
	o, older := &k.options, &k.options.Upgrade
	switch {
	case k.codec.Encode == nil || k.codec.Decode == nil:
		return errors.New("it has no codec: declare it with JSON, or give New both Encode and Decode")
	case o.OncePer != nil && o.Key == nil:
		return errors.New("Options.OncePer is set without Options.Key: say what orders these events, such as the order's ID")
	case o.Version < 1:
		return errors.New("Options.Version is negative: count from 1")
	case older.mistake != nil:
		return fmt.Errorf("Options.Upgrade: %w", older.mistake)
	case older.read != nil && older.typ != k.typ:
		return fmt.Errorf("Options.Upgrade is from type %q: give all versions one type, so that they share an identity", older.typ)
	case older.version >= o.Version:
		return fmt.Errorf("Options.Upgrade is from version %d: set Options.Version to %d or more", older.version, older.version+1)
	}
	return nil
}

// named says which event an error is about.
func (k Kind[T]) named(err error) error { return fmt.Errorf("event %.255q: %w", k.typ, err) }

var errNilPayload = errors.New("the payload is nil")

// validate runs a payload's own check, whether its receiver is a value or a pointer.
func validate[T any](value T) error {
	if isNil(value) {
		return errNilPayload
	}
	type validator interface{ Validate() error }
	v, ok := any(value).(validator)
	if !ok {
		v, ok = any(&value).(validator)
	}
	if !ok {
		return nil
	}
	if err := v.Validate(); err != nil {
		return fmt.Errorf("the payload is invalid: %w", err)
	}
	return nil
}

func isNil(value any) bool {
	v := reflect.ValueOf(value)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

func decodeJSON[T any](payload []byte) (T, error) {
	// encoding/json reads null as a struct of zeros, which would pass for an event.
	if reflect.TypeFor[T]().Kind() == reflect.Struct && string(bytes.TrimSpace(payload)) == "null" {
		return *new(T), errors.New("it is null")
	}
	return inbox.JSON[T](payload)
}
