package identify

import (
	"cmp"
	"encoding/json"
	"maps"
	"strings"

	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/internal/wire"
)

// springTypes is where Spring for Apache Kafka lists the headers that it may
// have written as JSON, with their Java classes.
const springTypes = "spring_json_header_types"

// PlainHeaders returns a record's headers without the JSON that their producer
// put around them, and whether there was any. The map that it is given stays
// as it is, and is what handlers get: theirs may be code that unquotes by itself.
//
// Quotes alone prove nothing, since an ID may have them. Spring says which
// headers it encoded. Kafka Connect's JSON converter encodes all or none, which
// shows in Debezium's id header.
func PlainHeaders(headers map[string]string) (plain map[string]string, changed bool) {
	var listed map[string]json.RawMessage
	if list := headers[springTypes]; list != "" {
		listed = listedHeaders(list)
	}
	all := !namesItself(headers) && jsonHeader(headers[debeziumID]) != ""
	if !all && listed == nil {
		return headers, false
	}
	plain = maps.Clone(headers)
	for name, value := range headers {
		if all || listed[name] != nil {
			plain[name] = cmp.Or(jsonHeader(value), value)
			changed = changed || plain[name] != value
		}
	}
	return plain, changed
}

func listedHeaders(list string) (listed map[string]json.RawMessage) {
	_ = json.Unmarshal([]byte(list), &listed) // a broken list names no header
	return listed
}

// namesItself reports whether a record has an ID that its producer made for it
// alone, as CloudEvents and Watermill's messages do.
func namesItself(headers map[string]string) bool {
	return headers[wire.ID] != "" || headers[wire.BizID] != "" || headers[wire.WatermillID] != ""
}

// jsonHeader returns the text of a JSON string, or of a string or number in
// Kafka Connect's envelope. For all else it is empty.
func jsonHeader(value string) string {
	if strings.HasPrefix(value, `"`) && json.Valid([]byte(value)) {
		return payload.Text([]byte(strings.TrimSpace(value)))
	}
	if strings.HasPrefix(value, "{") {
		content, _ := payload.OpenEnvelope([]byte(value))
		return payload.Text(content)
	}
	return ""
}

// HeaderValue prefers the exact name, and among other spellings always picks the same.
func HeaderValue(headers map[string]string, name string) string {
	if value, ok := headers[name]; ok {
		return value
	}
	var chosen, value string
	for spelling, v := range headers {
		if strings.EqualFold(spelling, name) && spelling > chosen {
			chosen, value = spelling, v
		}
	}
	return value
}
