package inbox

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/wire"
)

// unwrapDeclared unwraps a record whose content type says that it is a
// structured CloudEvent. A binary CloudEvent may carry another as its payload,
// which then stays as it is. The error matters only if nothing else identifies
// the record.
func unwrapDeclared(rec Record) (Record, error) {
	headers := rec.plainHeaders()
	if !declaresStructured(headers) {
		return rec, nil
	}
	outerID := headers[wire.ID]
	event, err := unwrap(rec)
	if err == nil && (outerID == "" || outerID == event.Headers[wire.ID]) {
		return event, nil
	}
	if err != nil {
		err = fmt.Errorf("the record has no identity: its content type is that of a structured CloudEvent, but %w: mend the producer, or set Config.Identify", err)
	}
	return rec, err
}

func declaresStructured(headers map[string]string) bool {
	contentType := headers[wire.ContentType]
	if headers[wire.ID] == "" {
		contentType = headerValue(headers, wire.ContentType)
	}
	return strings.EqualFold(mediaType(contentType), "application/cloudevents+json")
}

// unwrap turns a structured CloudEvent into the same event in binary mode.
func unwrap(rec Record) (Record, error) {
	var members map[string]json.RawMessage
	document := rec.Payload
	if !rec.literal {
		document = jsonContent(bareJSON(document))
	}
	if json.Unmarshal(document, &members) != nil {
		return rec, errors.New("its value is not a JSON object")
	}
	for _, name := range []string{"specversion", "id", "source", "type"} {
		if jsonText(members[name]) == "" {
			return rec, fmt.Errorf("it has no %q", name)
		}
	}
	contentType := jsonText(members["datacontenttype"])
	data, err := eventData(members, contentType)
	if err != nil {
		return rec, err
	}

	headers := make(map[string]string, len(rec.Headers)+len(members))
	maps.Copy(headers, rec.Headers)
	maps.DeleteFunc(headers, func(name, _ string) bool { return strings.EqualFold(name, wire.ContentType) })
	if contentType != "" {
		headers[wire.ContentType] = contentType
	}
	for name, raw := range members {
		if name == "data" || name == "data_base64" || name == "datacontenttype" {
			continue
		}
		if text := jsonText(raw); text != "" {
			headers["ce_"+name] = text
		} else if string(raw) == "true" || string(raw) == "false" {
			headers["ce_"+name] = string(raw)
		}
	}
	if data == nil {
		data = []byte{} // an event without data is no tombstone
	}
	rec.Headers, rec.Payload = headers, data
	return rec, nil
}

func eventData(members map[string]json.RawMessage, contentType string) ([]byte, error) {
	if raw := members["data_base64"]; raw != nil && string(raw) != "null" {
		var text string
		if json.Unmarshal(raw, &text) == nil {
			if data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(text, "=")); err == nil {
				return data, nil
			}
		}
		return nil, errors.New(`its "data_base64" is not base64`)
	}
	// Data of any type but JSON travels as a JSON string.
	data, media := members["data"], strings.ToLower(mediaType(contentType))
	var text string
	if media != "" && !strings.HasSuffix(media, "/json") && !strings.HasSuffix(media, "+json") && json.Unmarshal(data, &text) == nil {
		return []byte(text), nil
	}
	return data, nil
}

func mediaType(contentType string) string {
	media, _, _ := strings.Cut(contentType, ";")
	return strings.TrimSpace(media)
}

// jsonMember follows a dotted path. A member whose own name has the dots wins.
func jsonMember(document []byte, path string) json.RawMessage {
	var members map[string]json.RawMessage
	if json.Unmarshal(document, &members) != nil {
		return nil
	}
	if first, rest, nested := strings.Cut(path, "."); nested && members[path] == nil {
		return jsonMember(members[first], rest)
	}
	return members[path]
}

// jsonText returns a valid JSON string or number as text, and all else as
// empty. Decoding would turn all broken characters into one, and so merge
// distinct IDs: they are kept as they are or, among escapes, refused.
func jsonText(raw json.RawMessage) string {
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
