package inbox

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/pgonce/pgonce/inbox/internal/payload"
)

type order struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

// What Debezium 3.7 wrote through Kafka Connect's JSON converter.
const (
	schemaOfText  = `{"schema":{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1},"payload":`
	plainOrder    = `{"sku":"A","quantity":2}`
	quotedOrder   = `"{\"sku\": \"A\", \"quantity\": 2}"`
	defaultOrder  = schemaOfText + quotedOrder + `}`
	expandedOrder = `{"schema":{"type":"struct","fields":[{"type":"string","optional":true,"field":"sku"},{"type":"int32","optional":true,"field":"quantity"}],` +
		`"optional":true,"name":"payload"},"payload":` + plainOrder + `}`
)

const (
	byteOrderMark = "\xef\xbb\xbf"
	frame         = "\x00\x00\x00\x01\x7b"
)

// wrappings returns a JSON object in each form that other producers send it in.
func wrappings(document string) map[string]string {
	quoted, _ := json.Marshal(document)
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(document)
	return map[string]string{
		"plain": document, "mark": byteOrderMark + document, "UTF-16": wide, "frame": frame + document, "frame and mark": frame + byteOrderMark + document,
		"quotes": string(quoted), "envelope and quotes": schemaOfText + string(quoted) + "}", "no schema": `{ "payload": ` + document + `, "schema": null }`,
	}
}

func decoded[T any](t *testing.T, payload string) T {
	t.Helper()
	value, err := JSON[T]([]byte(payload))
	assert.NoError(t, err, "%T from %s", value, payload)
	return value
}

// orderWithDefaults is never all zero, whatever it is decoded from.
type orderWithDefaults order

func (o *orderWithDefaults) UnmarshalJSON(data []byte) error {
	o.Quantity = 1
	return json.Unmarshal(data, (*order)(o))
}

func TestJSONFindsTheOrderInEachWrapping(t *testing.T) {
	t.Parallel()
	type orderWithPayload struct {
		order
		Payload json.RawMessage
	}
	payloads := wrappings(plainOrder)
	payloads["default"], payloads["expanded"], payloads["no schemas"] = defaultOrder, expandedOrder, quotedOrder
	for name, payload := range payloads {
		assert.Equal(t, order{"A", 2}, decoded[order](t, payload), name)
		assert.Equal(t, &order{"A", 2}, decoded[*order](t, payload), name)
		assert.Equal(t, orderWithDefaults{"A", 2}, decoded[orderWithDefaults](t, payload), name)
		assert.Equal(t, orderWithPayload{order: order{"A", 2}}, decoded[orderWithPayload](t, payload), name)
		assert.Equal(t, "A", JSONField("sku")(recordOf(payload)), name)
	}
	assert.Equal(t, []int{1}, decoded[[]int](t, schemaOfText+`"[1]"}`))
	assert.Equal(t, "order-1", decoded[string](t, `{"schema":{"type":"string","optional":false},"payload":"order-1"}`), "a key")
}

func TestJSONNeverMakesUpAnEmptyOrder(t *testing.T) {
	t.Parallel()
	for _, payload := range []string{"null", schemaOfText + "null}"} {
		assert.Nil(t, decoded[*order](t, payload))
		decoded[struct{}](t, payload)
	}
	for _, payload := range []string{"", `""`, `"null"`, `"{"`, frame, frame + "\x02A\x04", byteOrderMark, schemaOfText + "null}", schemaOfText + `"text"}`} {
		_, err := JSON[order]([]byte(payload))
		assert.Error(t, err, "%q", payload)
	}
	_, err := decodeMessage(JSON[order], &Message{Headers: map[string]string{"id": "d"}, Payload: []byte("null")})
	assert.ErrorIs(t, err, payload.ErrNull, "a NULL column from Debezium")
	_, err = decodeMessage(JSON[order], &Message{Headers: map[string]string{"id": "d", "ce_id": "e"}, Payload: []byte("null")})
	assert.NoError(t, err, "an event that was enqueued with null")
	_, err = JSON[*order]([]byte{})
	assert.Error(t, err, "an empty value is no tombstone")
}

// selfUnwrapping opens the envelope in its own UnmarshalJSON.
type selfUnwrapping order

func (o *selfUnwrapping) UnmarshalJSON(data []byte) error {
	var envelope struct{ Payload order }
	err := json.Unmarshal(data, &envelope)
	*o = selfUnwrapping(envelope.Payload)
	return err
}

func sameAsUnmarshal[T any](t *testing.T, payloads ...string) {
	t.Helper()
	for _, payload := range payloads {
		var want T
		require.NoError(t, json.Unmarshal([]byte(payload), &want))
		assert.Equal(t, want, decoded[T](t, payload))
	}
}

func TestJSONLeavesTheEnvelopeToATypeThatReadsIt(t *testing.T) {
	t.Parallel()
	null := schemaOfText + "null}"
	sameAsUnmarshal[struct{ Payload string }](t, defaultOrder, null)
	sameAsUnmarshal[*struct{ Payload *order }](t, expandedOrder, null)
	sameAsUnmarshal[struct{ Schema, Payload json.RawMessage }](t, defaultOrder, expandedOrder, schemaOfText+`{"payload":1}}`)
	sameAsUnmarshal[selfUnwrapping](t, expandedOrder)
	sameAsUnmarshal[map[string]any](t, defaultOrder, expandedOrder, null)
	sameAsUnmarshal[any](t, defaultOrder, quotedOrder)
	sameAsUnmarshal[json.RawMessage](t, defaultOrder, quotedOrder, "null")
	sameAsUnmarshal[string](t, quotedOrder)
	// These only look like an envelope.
	sameAsUnmarshal[order](t, `{"schema":"v2","payload":{"sku":"B"}}`, `{"schema":{"type":"t"},"payload":{"sku":"B"},"sku":"A"}`)
	assert.Equal(t, "A", JSONField("payload.sku")(recordOf(expandedOrder)))
}

func FuzzJSONAgreesWithUnmarshalOnMaps(f *testing.F) {
	for _, payload := range wrappings(plainOrder) {
		f.Add([]byte(payload))
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		var want map[string]any
		got, err := JSON[map[string]any](payload)
		if json.Unmarshal(payload, &want) == nil {
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
	})
}
