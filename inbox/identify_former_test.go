package inbox

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/internal/wire"
)

func tombstoneOf(headers ...string) Record {
	rec := recordOf("", headers...)
	rec.Key, rec.Payload = "k", nil
	return rec
}

func viaMarshaler(topic string) Record {
	msg := message.NewMessage("u", []byte("1"))
	msg.Metadata[wire.DeliveryKey] = wire.Delivery{Topic: topic, Key: "k\xff&", Origin: "orders/0@7", Time: time.Unix(1_900_000_000, 0)}.Encode()
	return recordFrom("orders", msg)
}

func TestIdentityTodayAndAsReleased(t *testing.T) {
	t.Parallel()
	const listed = `{"ce_source":"java.net.URI","ce_type":"java.lang.String","ce_id":"java.util.UUID"}`
	inEnvelope := func(text string) string {
		return `{"schema":{"type":"string","optional":false},"payload":"` + text + `"}`
	}
	event, debezium := identityOf("shop", "placed", "e1", ""), identityOf("orders", "placed", "d", "")
	for name, c := range map[string]struct {
		rec            Record
		identify       func(Record) (Identity, error)
		want, formerly Identity
	}{
		"Spring": {
			rec:  recordOf("1", wire.Source, `"shop"`, wire.Type, "placed", wire.ID, `"e\u0031"`, "spring_json_header_types", listed),
			want: event, formerly: identityOf(`"shop"`, "placed", `"e\u0031"`, ""),
		},
		"Spring, by a header": {
			rec: recordOf("1", "Event-ID", `"h"`, "spring_json_header_types", `{"Event-ID":"java.util.UUID"}`), identify: IdentifyBy("", nil, Header("event-id")),
			want: identityOf("orders", "orders", "h", ""), formerly: identityOf("orders", "orders", `"h"`, ""),
		},
		"Spring, without quotes": {rec: recordOf("1", wire.Source, "shop", wire.Type, "placed", wire.ID, "e1", "spring_json_header_types", listed), want: event},
		"quotes that are not listed": {
			rec: recordOf("1", wire.Source, "shop", wire.Type, "placed", wire.ID, "e1", wire.BizID, `"b"`, "id", `"d"`, "spring_json_header_types", listed), want: identityOf("shop", "placed", `"b"`, ""),
		},
		"a broken list": {rec: recordOf("1", wire.Source, `"s"`, wire.Type, "t", wire.ID, "e", "spring_json_header_types", "{"), want: identityOf(`"s"`, "t", "e", "")},
		"Connect's headers": {
			rec: recordOf("1", "id", `"d"`, "type", `"placed"`), want: debezium, formerly: identityOf("orders", `"placed"`, `"d"`, ""),
		},
		"Connect's headers with schemas": {
			rec: recordOf("1", "id", inEnvelope("d"), "type", inEnvelope("placed")), want: debezium, formerly: identityOf("orders", inEnvelope("placed"), inEnvelope("d"), ""),
		},
		"Connect's value": {rec: recordOf(defaultOrder, "id", "d", "type", "placed"), want: debezium},
		"a field that was out of reach": {
			rec: recordOf(frame+plainOrder, "id", "d", "type", "placed"), identify: IdentifyBy("", nil, JSONField("sku")),
			want: identityOf("orders", "orders", "A", ""), formerly: debezium,
		},
		"a structured event that was taken whole": {
			rec:  recordOf(byteOrderMark+envelope(`,"data":1`), wire.ContentType, structuredType, wire.WatermillID, "u"),
			want: event, formerly: identityOf("orders", "orders", "u", ""),
		},
		"a key that was out of reach": {
			rec: viaMarshaler("orders"), identify: IdentifyBy("", nil, RecordKey),
			want: identityOf("orders", "orders", "k\xff&", ""), formerly: identityOf("orders", "orders", "u", ""),
		},
		"a key from another topic": {rec: viaMarshaler("other"), identify: IdentifyBy("", nil, RecordKey), want: identityOf("orders", "orders", "u", "")},
		"our tombstone":            {rec: tombstoneOf(wire.Source, "shop", wire.Type, "placed", wire.ID, "e1"), want: event},
		"Debezium's tombstone":     {rec: tombstoneOf("id", "d", "type", "placed"), want: identityOf("orders", "placed", "d", "tombstone"), formerly: debezium},
	} {
		m, err := read(c.rec, c.identify)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, m.Identity, name)
		assert.Equal(t, c.formerly.parts(), m.formerly, name)
		assert.Equal(t, c.rec.Payload, m.Payload, name)
		assert.Equal(t, c.rec.Headers, m.Headers, name)
	}
}

func TestStructuredEventIsReadInEachWrapping(t *testing.T) {
	t.Parallel()
	for name, payload := range wrappings(envelope(`,"data":` + plainOrder)) {
		for _, headers := range [][]string{nil, {wire.ContentType, structuredType}, {wire.ContentType, structuredType, wire.WatermillID, "u"}} {
			m, err := read(recordOf(payload, headers...), nil)
			require.NoError(t, err, name)
			assert.Equal(t, identityOf("shop", "placed", "e1", ""), m.Identity, name)
			got, err := decodeMessage(JSON[order], &m)
			require.NoError(t, err, name)
			assert.Equal(t, order{"A", 2}, got, name)
		}
	}
	m, err := read(structured(""), nil)
	require.NoError(t, err)
	require.NotNil(t, m.Payload, "an event without data is no tombstone")
}

func TestTombstoneWithoutHeadersIsKnownByItsPlace(t *testing.T) {
	t.Parallel()
	rec := tombstoneOf()
	for _, identify := range []func(Record) (Identity, error){nil, IdentifyBy("shop", JSONField("type"), JSONField("id"))} {
		first, err := read(rec, identify)
		require.NoError(t, err)
		require.Equal(t, Identity{BizID: first.BizID}.parts(), first.formerly)
		again, _ := read(rec, identify)
		require.Equal(t, first.Identity, again.Identity)
		later := rec
		later.Origin = "orders/0@9"
		next, _ := read(later, identify)
		require.NotEqual(t, first.Identity, next.Identity)
	}
	rec.Origin = ""
	_, err := read(rec, nil)
	require.ErrorIs(t, err, identify.ErrNoIdentity, "a redelivery could not be told from a second deletion")
}
