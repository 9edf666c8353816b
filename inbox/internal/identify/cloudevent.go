package identify

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/internal/wire"
)

// unwrapDeclared unwraps a record whose content type says that it is a
// structured CloudEvent. A binary CloudEvent may carry another as its payload,
// which then stays as it is. The error matters only if nothing else identifies
// the record.
func unwrapDeclared(rec Record) (Record, error) {
	headers := rec.PlainHeaders()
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
		contentType = HeaderValue(headers, wire.ContentType)
	}
	return strings.EqualFold(mediaType(contentType), "application/cloudevents+json")
}

// unwrap turns a structured CloudEvent into the same event in binary mode.
func unwrap(rec Record) (Record, error) {
	var members map[string]json.RawMessage
	document := rec.Payload
	if !rec.Literal {
		document = payload.Content(payload.Bare(document))
	}
	if json.Unmarshal(document, &members) != nil {
		return rec, errors.New("its value is not a JSON object")
	}
	for _, name := range []string{"specversion", "id", "source", "type"} {
		if payload.Text(members[name]) == "" {
			return rec, fmt.Errorf("it has no %q", name)
		}
	}
	contentType := payload.Text(members["datacontenttype"])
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
		if text := payload.Text(raw); text != "" {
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

// Data returns a payload, or the data inside it if it is a structured CloudEvent.
func Data(headers map[string]string, value []byte) []byte {
	event, _ := unwrapDeclared(Record{Headers: headers, Payload: value})
	return event.Payload
}
