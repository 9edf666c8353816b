package inbox

import (
	"encoding/json"
	"maps"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/internal/wire"
)

const structuredType = "application/cloudevents+json"

func recordOf(payload string, headers ...string) Record {
	rec := Record{Topic: "orders", Origin: "orders/0@7", Payload: []byte(payload), Headers: map[string]string{}}
	for i := 0; i < len(headers); i += 2 {
		rec.Headers[headers[i]] = headers[i+1]
	}
	return rec
}

func envelope(more string) string {
	return `{"specversion":"1.0","id":"e1","source":"shop","type":"placed"` + more + `}`
}

func structured(more string) Record {
	return recordOf(envelope(more), wire.ContentType, structuredType)
}

func TestIdentityIsFoundInTheRecordsOfOtherProducers(t *testing.T) {
	t.Parallel()
	event := identityOf("shop", "placed", "e1", "")
	binary := []string{wire.Source, "shop", wire.Type, "placed", wire.ID, "e1"}
	for name, c := range map[string]struct {
		rec     Record
		want    Identity
		payload string
	}{
		"watermill":          {recordOf("1", wire.WatermillID, "u", "id", "entity"), identityOf("orders", "orders", "u", ""), "1"},
		"watermill cqrs":     {recordOf("1", wire.WatermillID, "u", "name", "Placed"), identityOf("orders", "Placed", "u", ""), "1"},
		"watermill, biz ID":  {recordOf("1", wire.WatermillID, "u", wire.BizID, "b"), identityOf("orders", "orders", "b", ""), "1"},
		"debezium":           {recordOf("1", "id", "d"), identityOf("orders", "orders", "d", ""), "1"},
		"debezium, type":     {recordOf("1", "id", "d", "type", "Placed"), identityOf("orders", "Placed", "d", ""), "1"},
		"debezium, alias":    {recordOf("1", "id", "d", "eventType", "Placed"), identityOf("orders", "Placed", "d", ""), "1"},
		"binary comes first": {recordOf("1", append(binary, wire.WatermillID, "u", "id", "d")...), event, "1"},
		"structured":         {structured(`,"data": {"a": 1}`), event, `{"a": 1}`},
		"no data":            {structured(``), event, ""},
		"JSON string":        {structured(`,"datacontenttype":"application/x+JSON; v=1","data":"a"`), event, `"a"`},
		"text":               {structured(`,"datacontenttype":"text/plain","data":"a\nb"`), event, "a\nb"},
		"bytes":              {structured(`,"data_base64":"AP8="`), event, "\x00\xff"},
		"extensions":         {structured(`,"bizid":17,"occurrence":"o"`), identityOf("shop", "placed", "17", "o"), ""},
		"other spelling":     {recordOf(envelope(`,"data":1`), "Content-Type", " Application/CloudEvents+JSON ; charset=UTF-8", wire.WatermillID, "u"), event, "1"},
		"undeclared":         {recordOf(envelope(`,"data":1`)), event, "1"},
		"in both modes":      {recordOf(envelope(`,"data":1`), append(binary, wire.ContentType, structuredType)...), event, "1"},
		"carried by another": {
			recordOf(envelope(""), wire.Source, "s", wire.Type, "t", wire.ID, "outer", wire.ContentType, structuredType), identityOf("s", "t", "outer", ""), envelope(""),
		},
	} {
		m, err := read(c.rec, nil)
		require.NoError(t, err, name)
		require.Equal(t, c.want, m.Identity, name)
		require.Equal(t, c.payload, string(m.Payload), name)
		require.NotEmpty(t, m.ID, name)
	}
}

func TestStructuredEventGivesItsKeyTimeAndAttributes(t *testing.T) {
	t.Parallel()
	m, err := read(structured(`,"time":"2030-01-02T03:04:05Z","partitionkey":"k","urgent":true,"datacontenttype":"text/xml"`), nil)
	require.NoError(t, err)
	require.Equal(t, "k", m.Key)
	require.Equal(t, time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC), m.Time)
	require.Equal(t, "true", m.Headers["ce_urgent"])
	require.Equal(t, "text/xml", m.Headers[wire.ContentType])
}

func TestRecordsWithoutAnIDGetNoIdentity(t *testing.T) {
	t.Parallel()
	for reason, records := range map[string][]Record{
		"set Config.Identify": {
			recordOf(""), recordOf(`{"id":"e1","source":"shop","type":"placed"}`),
			recordOf("1", wire.WatermillID, "", "name", "Placed"), recordOf("1", "id", "", "type", "Placed"),
			recordOf("["+envelope("")+"]", wire.ContentType, "application/cloudevents-batch+json"),
		},
		"not a JSON object": {recordOf("{", wire.ContentType, structuredType)},
		`no "id"`:           {structured(`,"id":""`), structured(`,"id":null`), structured(`,"id":"\ud800"`)},
		"not base64":        {structured(`,"data_base64":"?"`), structured(`,"data_base64":1`)},
	} {
		for _, rec := range records {
			m, err := read(rec, nil)
			require.ErrorContains(t, err, reason, "%s", rec.Payload)
			require.Empty(t, m.Source)
		}
	}
}

func TestIdentifyByAHeaderTheKeyOrAJSONField(t *testing.T) {
	t.Parallel()
	rec := recordOf(`{"kind":"placed","meta":{"id":9007199254740993},"a.b":"dotted","a":{"b":"nested"},"none":null,"ID":"x"}`, "Event-ID", "h")
	rec.Key = "k"
	for want, identify := range map[Identity]func(Record) (Identity, error){
		identityOf("shop", "placed", "h", ""):                  IdentifyBy("shop", JSONField("kind"), Header("event-id")),
		identityOf("orders", "orders", "k", ""):                IdentifyBy("", nil, RecordKey),
		identityOf("orders", "orders", "9007199254740993", ""): IdentifyBy("", nil, JSONField("meta.id")),
		identityOf("orders", "orders", "dotted", ""):           IdentifyBy("", nil, JSONField("a.b")),
	} {
		m, err := read(rec, identify)
		require.NoError(t, err)
		require.Equal(t, want, m.Identity)
	}
	for _, path := range []string{"", "id", "none", "meta", "kind.id", "meta.id.more"} {
		_, err := read(rec, IdentifyBy("", nil, JSONField(path)))
		require.ErrorIs(t, err, identify.ErrNoIdentity, path)
	}
	_, err := read(rec, IdentifyBy("", Header("absent"), RecordKey))
	require.ErrorContains(t, err, "no type")
	_, err = read(rec, IdentifyBy("", nil, nil))
	require.ErrorContains(t, err, "bizID is nil")

	m, err := read(structured(`,"occurrence":"o","data":{"order":"17"}`), IdentifyBy("", Header(wire.Type), JSONField("order")))
	require.NoError(t, err)
	require.Equal(t, identityOf("orders", "placed", "17", "o"), m.Identity)
}

func TestIdempotencyKeyDependsOnEveryPartAndOnWhereItEnds(t *testing.T) {
	t.Parallel()
	keys := map[string]bool{Identity{}.IdempotencyKey("a"): true}
	for _, id := range []Identity{{}, {Source: "a"}, {Type: "a"}, {BizID: "a"}, {Occurrence: "a"}} {
		keys[id.IdempotencyKey("")] = true
	}
	require.Len(t, keys, 6)
}

func FuzzReadLeavesTheRecordAloneAndParksItAsItCame(f *testing.F) {
	for _, payload := range []string{
		"", "null", "[]", `"`, envelope(""), envelope(`,"data":{"meta":{"id":-1e9}}`), envelope(`,"data_base64":"=A"`),
		envelope(`,"datacontenttype":"` + structuredType + `","data":` + envelope("")), envelope(`,"bizid":"\u0000","":"\"`),
		"{\"meta\":{\"id\":\"\xff\"}}", strings.Repeat(`{"meta":`, 20_000),
	} {
		f.Add([]byte(payload), structuredType, "id", "")
		f.Add([]byte(payload), "", wire.WatermillID, "\x00")
		f.Add([]byte(payload), structuredType+";", wire.ID, "e1")
	}
	f.Fuzz(func(t *testing.T, payload []byte, contentType, name, value string) {
		for _, identify := range []func(Record) (Identity, error){nil, IdentifyBy("", Header("type"), JSONField("meta.id"))} {
			rec := recordOf(string(payload), wire.ContentType, contentType, name, value)
			headers := maps.Clone(rec.Headers)
			m, err := read(rec, identify)
			require.Equal(t, headers, rec.Headers)
			require.Equal(t, string(payload), string(rec.Payload))
			if err != nil {
				require.NotContains(t, err.Error(), "panic")
				require.Equal(t, Message{Identity: Identity{BizID: m.BizID}, ID: m.ID, Topic: "orders", Key: m.Key, Time: m.Time, Headers: headers, Payload: rec.Payload,
					Correlation: m.Correlation, Cause: headers[wire.Cause], orderKey: m.Key}, m)
			} else {
				require.NotContains(t, []string{m.Source, m.Type, m.BizID}, "")
			}
			again, _ := read(rec, identify)
			require.Equal(t, m, again)
		}
	})
}

func FuzzJSONFieldNeverChangesAnID(f *testing.F) {
	for _, id := range []string{"", "e1", "é<\n\x00", `\ud800`, "\xff", "\xfe\\n", "\ufffd", `","id":"`} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		field := JSONField("id")
		if encoded, _ := json.Marshal(id); !strings.ContainsRune(id, utf8.RuneError) {
			require.Equal(t, id, field(recordOf(`{"id":`+string(encoded)+`}`)))
		}
		if got := field(recordOf(`{"id":"` + id + `"}`)); strings.ContainsRune(got, utf8.RuneError) {
			require.Contains(t, id, got, "broken characters were replaced")
		}
	})
}

func identityOf(source, typ, bizID, occurrence string) Identity {
	return Identity{Source: source, Type: typ, BizID: bizID, Occurrence: occurrence}
}
