package inbox

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var errNullPayload = errors.New("it is null: decode into a pointer, which is then nil")

// JSON decodes a payload with encoding/json. It reads through what other
// producers put around their JSON: a schema registry's frame, a byte order
// mark, and the envelope and the quotes of Kafka Connect's JSON converter.
// A T that reads the envelope itself gets the envelope: a map, a
// json.RawMessage, or a struct with a "schema" or "payload" field.
//
// For a pointer, a tombstone is nil. For any other T it is an error.
func JSON[T any](payload []byte) (T, error) {
	if payload == nil && isPointer[T]() {
		return *new(T), nil
	}
	document := bareJSON(payload)
	content, enveloped := connectPayload(document)
	if !enveloped {
		return decodeContent[T](document)
	}
	value, err := decodeContent[T](content)
	if err == nil && emptyFromNull(content, value) {
		err = errNullPayload
	}
	if !readsEnvelope[T]() {
		return value, err
	}
	// T may be a program's own type for the envelope, or an event that happens
	// to have a field named "payload". It is the event if the content fills a
	// field that the envelope leaves empty.
	var whole T
	if json.Unmarshal(document, &whole) != nil || err == nil && fillsMore(fieldsOf(value), fieldsOf(whole)) {
		return value, err
	}
	return whole, nil
}

// Raw passes a payload on as it is. A tombstone is nil.
func Raw(payload []byte) ([]byte, error) { return payload, nil }

// decodeMessage runs a handler's decoder. A tombstone goes to the decoder like
// any payload, because a program's own may have a meaning for it.
func decodeMessage[T any](decode func([]byte) (T, error), m *Message) (T, error) {
	// Most structured CloudEvents are open by now: see read for those that are not.
	event, _ := unwrapDeclared(Record{Headers: m.Headers, Payload: m.Payload})
	value, err := decode(event.Payload)
	// Without schemas, Kafka Connect writes a NULL payload column as a bare null.
	// From any other producer, null means whatever the decoder makes of it.
	if err == nil && emptyFromNull(m.Payload, value) && m.Headers[debeziumID] != "" && !namesItself(m.Headers) {
		err = errNullPayload
	}
	_, later := errors.AsType[*retryAfterError](err)
	switch {
	case err == nil || later:
		return value, err
	case m.Payload != nil:
		return value, Permanent(fmt.Errorf("decode the payload: %w", err))
	case isPointer[T]():
		return *new(T), nil
	}
	return value, Permanent(fmt.Errorf("decode the payload: %w: %w", err, errTombstone))
}

// decodeContent decodes a document that has no envelope.
func decodeContent[T any](document []byte) (T, error) {
	var value T
	err := json.Unmarshal(document, &value)
	if err != nil {
		if content, quoted := quotedJSON(document); quoted {
			return decodeContent[T](content)
		}
	}
	return value, err
}

// emptyFromNull reports whether null was decoded into a struct whose fields are
// all zero, which a handler would take for a real event.
func emptyFromNull[T any](document []byte, value T) bool {
	if string(document) != "null" || reflect.TypeFor[T]().Kind() != reflect.Struct {
		return false
	}
	v := reflect.ValueOf(value)
	return v.NumField() > 0 && v.IsZero()
}

// bareJSON takes off a schema registry's frame, which is a zero byte and a
// schema's four-byte ID, and then a byte order mark. No JSON begins with either.
func bareJSON(payload []byte) []byte {
	const frameBytes = 5
	if len(payload) > frameBytes && payload[0] == 0 {
		payload = payload[frameBytes:]
	}
	document, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), payload) // it has no way to fail
	return document
}

// connectPayload opens the envelope that Kafka Connect's JSON converter writes
// with schemas.enable: an object of just "schema" and "payload", where the
// schema is null or has a "type".
func connectPayload(document []byte) (content []byte, enveloped bool) {
	if !bytes.Contains(document, []byte(`"schema"`)) { // spares most payloads a second parse
		return nil, false
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(document, &members) != nil || len(members) != 2 || members["payload"] == nil {
		return nil, false
	}
	var schema *struct {
		Type string `json:"type"`
	}
	if json.Unmarshal(members["schema"], &schema) != nil || schema != nil && schema.Type == "" {
		return nil, false
	}
	return members["payload"], true
}

// quotedJSON returns the object or array that a JSON string holds. Debezium
// sends a payload column so, unless table.expand.json.payload is set.
func quotedJSON(document []byte) (content []byte, quoted bool) {
	var text string
	if !bytes.HasPrefix(bytes.TrimSpace(document), []byte(`"`)) || json.Unmarshal(document, &text) != nil {
		return nil, false
	}
	content = bytes.TrimSpace([]byte(text))
	return content, bytes.IndexAny(content, "{[") == 0
}

// jsonContent takes off Kafka Connect's envelope and quotes, where a document has them.
func jsonContent(document []byte) []byte {
	if content, enveloped := connectPayload(document); enveloped {
		document = content
	}
	if content, quoted := quotedJSON(document); quoted {
		return content
	}
	return document
}

// readsEnvelope reports whether T takes any notice of an envelope's members.
// A struct without fields wants nothing of a payload, so the envelope will do.
func readsEnvelope[T any]() bool {
	var probe T
	err := json.Unmarshal([]byte(`{"schema":true,"payload":true}`), &probe)
	fields := fieldsOf(probe)
	return err != nil || !fields.IsZero() || fields.Type().Size() == 0
}

// fieldsOf follows pointers for as long as they lead somewhere.
func fieldsOf[T any](value T) reflect.Value {
	v := reflect.ValueOf(&value).Elem()
	for v.Kind() == reflect.Pointer && !v.IsNil() {
		v = v.Elem()
	}
	return v
}

// fillsMore reports whether struct a has a field set that is zero in b.
func fillsMore(a, b reflect.Value) bool {
	if a.Kind() != reflect.Struct || b.Kind() != reflect.Struct {
		return false
	}
	for i := range a.NumField() {
		if !a.Field(i).IsZero() && b.Field(i).IsZero() || fillsMore(a.Field(i), b.Field(i)) {
			return true
		}
	}
	return false
}

func isPointer[T any]() bool { return reflect.TypeFor[T]().Kind() == reflect.Pointer }
