// Package eventpb declares events whose payloads are Protocol Buffers. It is
// apart from package event, so that other programs do not link Protobuf.
package eventpb

import (
	"google.golang.org/protobuf/proto"

	"github.com/pgonce/pgonce/event"
)

// New declares an event with a Protobuf payload, in the binary encoding. T is a
// pointer to a generated message.
func New[T proto.Message](topic, typ string, options event.Options[T]) event.Kind[T] {
	return event.New(topic, typ, event.Codec[T]{
		ContentType: "application/protobuf",
		// Maps are written in order. Otherwise an event that is enqueued twice could
		// have two encodings, and an inbox would report the duplicate as a mismatch.
		Encode: func(value T) ([]byte, error) { return proto.MarshalOptions{Deterministic: true}.Marshal(value) },
		Decode: func(payload []byte) (T, error) {
			var none T // a generated message knows its type even if it is nil
			value := none.ProtoReflect().New().Interface().(T)
			return value, proto.Unmarshal(payload, value)
		},
	}, options)
}
