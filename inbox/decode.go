package inbox

import (
	"errors"
	"fmt"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/inbox/internal/payload"
)

// JSON decodes a payload with encoding/json. It reads through what other
// producers put around their JSON: a schema registry's frame, a byte order
// mark, and the envelope and the quotes of Kafka Connect's JSON converter.
// A T that reads the envelope itself gets the envelope: a map, a
// json.RawMessage, or a struct with a "schema" or "payload" field.
//
// For a pointer, a tombstone is nil. For any other T it is an error.
func JSON[T any](value []byte) (T, error) { return payload.Decode[T](value) }

// Raw passes a payload on as it is. A tombstone is nil.
func Raw(value []byte) ([]byte, error) { return value, nil }

// decodeMessage runs a handler's decoder. A tombstone goes to the decoder like
// any payload, because a program's own may have a meaning for it.
func decodeMessage[T any](decode func([]byte) (T, error), m *Message) (T, error) {
	// Most structured CloudEvents are open by now: see identify.Read for those that are not.
	value, err := decode(identify.Data(m.Headers, m.Payload))
	// Without schemas, Kafka Connect writes a NULL payload column as a bare null.
	// From any other producer, null means whatever the decoder makes of it.
	if err == nil && payload.EmptyFromNull(m.Payload, value) && identify.FromDebezium(m.Headers) {
		err = payload.ErrNull
	}
	_, later := errors.AsType[*retryAfterError](err)
	switch {
	case err == nil || later:
		return value, err
	case m.Payload != nil:
		return value, Permanent(fmt.Errorf("decode the payload: %w", err))
	case payload.IsPointer[T]():
		return *new(T), nil
	}
	return value, Permanent(fmt.Errorf("decode the payload: %w: %w", err, errTombstone))
}
