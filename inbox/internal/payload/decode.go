package payload

import (
	"encoding/json"
	"errors"
	"reflect"
)

// ErrNull refuses a null that a handler would take for an empty event.
var ErrNull = errors.New("it is null: decode into a pointer, which is then nil")

// Decode is inbox.JSON.
func Decode[T any](payload []byte) (T, error) {
	if payload == nil && IsPointer[T]() {
		return *new(T), nil
	}
	document := Bare(payload)
	content, enveloped := OpenEnvelope(document)
	if !enveloped {
		return decodeContent[T](document)
	}
	value, err := decodeContent[T](content)
	if err == nil && EmptyFromNull(content, value) {
		err = ErrNull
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

// EmptyFromNull reports whether null was decoded into a struct whose fields are
// all zero, which a handler would take for a real event.
func EmptyFromNull[T any](document []byte, value T) bool {
	if string(document) != "null" || reflect.TypeFor[T]().Kind() != reflect.Struct {
		return false
	}
	v := reflect.ValueOf(value)
	return v.NumField() > 0 && v.IsZero()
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

// IsPointer reports whether T is a pointer, and so can stand for a tombstone.
func IsPointer[T any]() bool { return reflect.TypeFor[T]().Kind() == reflect.Pointer }
