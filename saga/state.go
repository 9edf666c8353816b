package saga

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
)

// checkState finds the commonest way to lose state unnoticed: a field that JSON leaves out.
func checkState[S any]() error {
	t := reflect.TypeFor[S]()
	if _, custom := any(new(S)).(json.Marshaler); !custom && t.Kind() == reflect.Struct {
		for field := range t.Fields() {
			if !field.IsExported() && !field.Anonymous && field.Tag.Get("json") != "-" {
				return fmt.Errorf("field %s of %s would not be stored: export it, or tag it `json:\"-\"`", field.Name, t)
			}
		}
	}
	if _, err := json.Marshal(new(S)); err != nil {
		return fmt.Errorf("%s cannot be stored as JSON: %w", t, err)
	}
	return nil
}

// readState decodes a stored state. Its errors are ordinary ones, which are retried:
// during a rolling update, an instance with the newer code will take the message.
func (o *Options[S]) readState(version int, stored []byte) (state S, err error) {
	switch {
	case version > o.Version:
		return state, fmt.Errorf("its state is of version %d, and this code knows only up to %d: deploy code that knows it", version, o.Version)
	case version < o.Version:
		if state, err = o.Upgrade(version, stored); err != nil {
			err = fmt.Errorf("upgrade its state from version %d: %w", version, err)
		}
		return state, err
	}
	// A field that this code does not know would be gone once the state is stored again.
	decoder := json.NewDecoder(bytes.NewReader(stored))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&state); err != nil {
		return state, fmt.Errorf("its state does not fit %T: if that type has changed, raise Options.Version and set Options.Upgrade: %w", state, err)
	}
	return state, nil
}
