package outbox_test

import (
	"cmp"
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

// describeSQL shows what is stored of the event with the ID $1, but for what differs each time.
const describeSQL = `
	SELECT replace(jsonb_build_array(source, topic, type, key, biz_id, occurrence, content_type, headers::text, md5(payload), waits)::text, id, 'ID')
	FROM (SELECT id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload, false AS waits FROM {s}.outbox
		UNION ALL SELECT id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload, true FROM {s}.outbox_scheduled
	) AS e WHERE id = $1`

func (r *rig) enqueueFromGo(source string, e outbox.Event) (id string, err error) {
	box, err := outbox.New(outbox.Config{Source: source, Schema: r.schema})
	if err == nil {
		r.inTx(func(tx pgx.Tx) { id, err = box.Enqueue(r.Context(), tx, e) })
	}
	return id, err
}

func (r *rig) enqueueFromSQL(source string, e outbox.Event) (id string, err error) {
	headers, err := json.Marshal(e.Headers)
	require.NoError(r, err)
	args := pgx.NamedArgs{
		"source": source, "topic": e.Topic, "type": e.Type, "key": e.Key, "biz_id": e.BizID, "headers": string(headers),
		"occurrence": e.Occurrence, "payload": append([]byte{}, e.Payload...),
	}
	if !e.DeliverAt.IsZero() {
		args["deliver_at"] = e.DeliverAt
	}
	if e.Delay != 0 {
		args["delay"] = e.Delay
	}
	call := ".schedule(payload => @payload, "
	if e.Tombstone {
		call = ".enqueue_tombstone("
	}
	err = r.pool.QueryRow(r.Context(), "SELECT "+r.schema+call+`source => @source, topic => @topic, type => @type, key => @key,
		biz_id => @biz_id, headers => @headers, deliver_at => @deliver_at, delay => @delay, occurrence => @occurrence)`, args).Scan(&id)
	return id, err
}

func TestSQLAndGoTreatEveryFieldAlike(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	var spaces string
	for c := range rune(0x10000) {
		if unicode.IsSpace(c) {
			spaces += string(c)
		}
	}
	// Two bytes to a letter, so that a limit on letters would show.
	bytes := func(n int) string { return strings.Repeat("é", n/2) + strings.Repeat("x", n%2) }
	type headers = map[string]string
	for name, c := range map[string]struct {
		source  string
		event   outbox.Event
		refused bool
	}{
		"defaults":                {},
		"source padded":           {source: spaces + "my shop à" + spaces},
		"source nearly padded":    {source: "\u200bshop\u0200\u2020"},
		"source blank":            {source: spaces, refused: true},
		"source at its limit":     {source: " " + bytes(255) + " "},
		"source too long":         {source: bytes(256), refused: true},
		"topic at its limit":      {event: outbox.Event{Topic: strings.Repeat("t", 249)}},
		"topic too long":          {event: outbox.Event{Topic: strings.Repeat("t", 250)}, refused: true},
		"topic padded":            {event: outbox.Event{Topic: "t\n"}, refused: true},
		"topic not ASCII":         {event: outbox.Event{Topic: "é"}, refused: true},
		"type padded":             {event: outbox.Event{Type: " x "}},
		"type blank":              {event: outbox.Event{Type: spaces}, refused: true},
		"type at its limit":       {event: outbox.Event{Type: bytes(255)}},
		"type too long":           {event: outbox.Event{Type: bytes(256)}, refused: true},
		"key and biz ID padded":   {event: outbox.Event{Key: " ", BizID: " b "}},
		"key at its limit":        {event: outbox.Event{Key: bytes(1024)}},
		"key too long":            {event: outbox.Event{Key: bytes(1025)}, refused: true},
		"biz ID at its limit":     {event: outbox.Event{BizID: bytes(255)}},
		"biz ID too long":         {event: outbox.Event{BizID: bytes(256)}, refused: true},
		"occurrence at its limit": {event: outbox.Event{Delay: time.Hour, Occurrence: bytes(255)}},
		"occurrence too long":     {event: outbox.Event{Delay: time.Hour, Occurrence: bytes(256)}, refused: true},
		"occurrence unscheduled":  {event: outbox.Event{Occurrence: "1"}, refused: true},
		"no headers":              {event: outbox.Event{Headers: headers{}}},
		"header unnamed":          {event: outbox.Event{Headers: headers{"": "v"}}, refused: true},
		"header reserved":         {event: outbox.Event{Headers: headers{"CE_ID": "v"}}, refused: true},
		"header for tombstones":   {event: outbox.Event{Headers: headers{"pgonce_tombstone": "true"}}, refused: true},
		"content type at limit":   {event: outbox.Event{Headers: headers{"Content-Type": bytes(255)}}},
		"content type too long":   {event: outbox.Event{Headers: headers{"Content-Type": bytes(256)}}, refused: true},
		"content type thrice":     {event: outbox.Event{Headers: headers{"CONTENT-TYPE": "a", "Content-Type": "b", "content-type": ""}}},
		"size at its limit":       {event: outbox.Event{Payload: make([]byte, 999_995), Headers: headers{"é": `"\"`}}},
		"size too large":          {event: outbox.Event{Payload: make([]byte, 999_996), Headers: headers{"é": `"\"`}}, refused: true},
		"delay of a century":      {event: outbox.Event{Delay: 100*365*24*time.Hour + 61*time.Second + time.Microsecond}},
		"delay negative":          {event: outbox.Event{Delay: -time.Second}, refused: true},
		"delay and time":          {event: outbox.Event{Delay: time.Second, DeliverAt: time.Now()}, refused: true},
		"time at its limit":       {event: outbox.Event{DeliverAt: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)}},
		"time too late":           {event: outbox.Event{DeliverAt: time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)}, refused: true},
		"tombstone":               {event: outbox.Event{Tombstone: true, Key: "k", Headers: headers{"a": "b"}}},
		"tombstone by biz ID":     {event: outbox.Event{Tombstone: true, BizID: "b", Delay: time.Hour}},
		"tombstone without a key": {event: outbox.Event{Tombstone: true}, refused: true},
	} {
		c.source, c.event.Topic, c.event.Type = cmp.Or(c.source, "shop"), cmp.Or(c.event.Topic, "t"), cmp.Or(c.event.Type, "x")
		goID, goErr := r.enqueueFromGo(c.source, c.event)
		sqlID, sqlErr := r.enqueueFromSQL(c.source, c.event)
		if c.refused {
			require.Error(t, goErr, name)
			require.Equal(t, pgerrcode.InvalidParameterValue, session.Code(sqlErr), name)
			continue
		}
		require.NoError(t, cmp.Or(goErr, sqlErr), name)
		require.Len(t, r.texts(describeSQL, goID), 1, name)
		require.Equal(t, r.texts(describeSQL, goID), r.texts(describeSQL, sqlID), name)
	}
}

func TestSQLCancelsByAPaddedSource(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	r.texts(`SELECT {s}.schedule(' shop ', 't', 'x', '', biz_id => b, delay => '1 hour') FROM unnest('{new,old}'::text[]) AS b`)
	r.texts(`UPDATE {s}.outbox_scheduled SET source = ' shop ' WHERE biz_id = 'old' RETURNING id`)
	require.Equal(t, []string{"true", "true"}, r.texts(`SELECT {s}.cancel(' shop ', 'x', b)::text FROM unnest('{new,old}'::text[]) AS b`))
}

func TestJSONFromSQL(t *testing.T) {
	t.Parallel()
	for _, mode := range testenv.QueryModes() {
		r := newRig(t, "&default_query_exec_mode="+mode)
		const payload = `{"path": "C:\\new \"é\"\n"}`
		r.texts(`SELECT {s}.enqueue_json('shop', 't', 'x', $1)`, payload)
		r.texts(`SELECT {s}.enqueue_json(source => 'shop', topic => 't', type => 'x', payload => 'null', key => 'k', biz_id => 'b',
			headers => '{"Content-Type": "application/problem+json"}')`)
		r.texts(`SELECT {s}.enqueue_json('shop', 't', 'x', to_jsonb(o), deliver_at => now()) FROM (SELECT 1 AS id) AS o`)
		const shown = `SELECT concat_ws(' ', content_type, headers, convert_from(payload, 'UTF8')) FROM {s}.`
		require.Equal(t, []string{"application/json " + payload, "application/problem+json null"}, r.texts(shown+"outbox ORDER BY position"), mode)
		require.Equal(t, []string{`application/json {"id": 1}`}, r.texts(shown+"outbox_scheduled"), mode)

		_, err := r.pool.Exec(t.Context(), "SELECT "+r.schema+".enqueue_json('shop', 't', 'x', NULL)")
		require.ErrorContains(t, err, "payload is NULL")
	}
}

func TestOnlyATombstoneHasANilPayload(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	tombstone, empty := outbox.Event{Topic: "t", Type: "x", Key: "k", Tombstone: true}, outbox.Event{Topic: "t", Type: "x"}
	r.inTx(func(tx pgx.Tx) {
		for _, events := range [][]outbox.Event{{tombstone}, {empty}, {tombstone, empty}} {
			_, err := r.box.EnqueueMany(t.Context(), tx, events)
			require.NoError(t, err)
		}
		tombstone.Payload = []byte("{}")
		_, err := r.box.Enqueue(t.Context(), tx, tombstone)
		require.ErrorContains(t, err, "a tombstone has no payload")
	})
	require.Len(t, r.stored(), 4)
	for i, e := range r.stored() {
		m, err := e.Message()
		require.NoError(t, err)
		require.Equal(t, i%2 == 0, m.Payload == nil)
		require.NotContains(t, m.Metadata, "pgonce_tombstone")
	}
}
