// Package payload reads JSON through what other producers put around it: a schema
// registry's frame, a byte order mark, and Kafka Connect's envelope and quotes.
package payload

import (
	"bytes"
	"encoding/json"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Bare takes off a schema registry's frame, which is a zero byte and a
// schema's four-byte ID, and then a byte order mark. No JSON begins with either.
func Bare(payload []byte) []byte {
	const frameBytes = 5
	if len(payload) > frameBytes && payload[0] == 0 {
		payload = payload[frameBytes:]
	}
	document, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), payload) // it has no way to fail
	return document
}

// OpenEnvelope opens the envelope that Kafka Connect's JSON converter writes
// with schemas.enable: an object of just "schema" and "payload", where the
// schema is null or has a "type".
func OpenEnvelope(document []byte) (content []byte, enveloped bool) {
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

// Content takes off Kafka Connect's envelope and quotes, where a document has them.
func Content(document []byte) []byte {
	if content, enveloped := OpenEnvelope(document); enveloped {
		document = content
	}
	if content, quoted := quotedJSON(document); quoted {
		return content
	}
	return document
}

// Member follows a dotted path. A member whose own name has the dots wins.
func Member(document []byte, path string) json.RawMessage {
	var members map[string]json.RawMessage
	if json.Unmarshal(document, &members) != nil {
		return nil
	}
	if first, rest, nested := strings.Cut(path, "."); nested && members[path] == nil {
		return Member(members[first], rest)
	}
	return members[path]
}

// Text returns a valid JSON string or number as text, and all else as
// empty. Decoding would turn all broken characters into one, and so merge
// distinct IDs: they are kept as they are or, among escapes, refused.
func Text(raw json.RawMessage) string {
	switch {
	case len(raw) == 0:
		return ""
	case raw[0] == '-' || '0' <= raw[0] && raw[0] <= '9':
		return string(raw)
	case raw[0] != '"':
		return ""
	case bytes.IndexByte(raw, '\\') < 0:
		return string(raw[1 : len(raw)-1])
	}
	var text string
	if json.Unmarshal(raw, &text) != nil || strings.ContainsRune(text, utf8.RuneError) {
		return ""
	}
	return text
}
