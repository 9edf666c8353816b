package rocketmq

import (
	"cmp"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// escapedHeaders is the property that carries, as a URL's query does, the
	// headers that cannot be properties of their own.
	escapedHeaders = "PGONCE_HEADERS"
	// emptyPayload marks a body as filler, since a broker takes no empty one.
	// Its value is tombstone for a nil payload, and "true" for an empty one.
	emptyPayload = "PGONCE_EMPTY"
	tombstone    = "tombstone"
	// stillCompressed is the metadata that says why a payload could not be decompressed.
	stillCompressed = "pgonce_still_compressed"
)

func encode(topic string, m *message.Message) *primitive.Message {
	out := primitive.NewMessage(topic, m.Payload)
	if len(m.Payload) == 0 {
		out.Body = []byte{0}
		out.WithProperty(emptyPayload, "true")
	}
	if m.Payload == nil {
		out.WithProperty(emptyPayload, tombstone)
	}
	escaped := url.Values{}
	set := func(name, value string) {
		if fits(name) && fits(value) && !reserved(name) {
			out.WithProperty(name, value)
		} else {
			escaped.Set(name, value)
		}
	}
	for name, value := range m.Metadata {
		set(name, value)
	}
	set(wire.WatermillID, m.UUID)
	out.WithProperty(escapedHeaders, escaped.Encode())
	out.WithKeys([]string{asKey(cmp.Or(m.Metadata[wire.BizID], m.UUID))})
	return out.WithShardingKey(asKey(wire.KeyOf(m)))
}

func decode(in *primitive.MessageExt) *message.Message {
	body, err := bodyOf(in)
	m := message.NewMessage("", body)
	switch empty := in.GetProperty(emptyPayload); {
	case err != nil:
		// Holding it back would stop its whole queue. As it is, a decoder fails on it and the inbox parks it.
		m.Payload, m.Metadata[stillCompressed] = in.Body, err.Error()
	case empty == tombstone:
		m.Payload = nil
	case empty != "":
		m.Payload = []byte{}
	}
	for name, value := range in.GetProperties() {
		// Keys and tags may be all that identifies another producer's message.
		if !reserved(name) || name == primitive.PropertyKeys || name == primitive.PropertyTags {
			m.Metadata[name] = value
		}
	}
	// What does not parse is left out. The inbox parks a message with no identity.
	escaped, _ := url.ParseQuery(in.GetProperty(escapedHeaders))
	for name := range escaped {
		m.Metadata[name] = escaped.Get(name)
	}
	m.UUID = m.Metadata[wire.WatermillID]
	delete(m.Metadata, wire.WatermillID)
	return m
}

// fits reports whether text survives as a property's name or value.
func fits(text string) bool {
	return text != "" && utf8.ValidString(text) && !strings.ContainsAny(text, "\x01\x02")
}

// reserved reports whether a property may be one of those above, or an instruction
// to the broker such as DELAY. They have no lower-case letter.
func reserved(name string) bool { return name == strings.ToUpper(name) }

// asKey escapes text that does not fit, or that a space would split into two keys.
func asKey(text string) string {
	if fits(text) && !strings.Contains(text, primitive.PropertyKeySeparator) {
		return text
	}
	return url.PathEscape(text)
}
