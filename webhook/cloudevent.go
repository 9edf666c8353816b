package webhook

import (
	"cmp"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// extension matches a message's header that is a CloudEvents attribute.
var extension = regexp.MustCompile(`^ce_[a-z0-9]+$`)

// cloudEventHeaders describes a message by CloudEvents' HTTP binding, in binary mode.
// id stands in for the ID of a message that has none.
//
// A producer never chooses the name of an HTTP header, other than after "ce-". So
// whatever it calls its headers, none can pass for Host, Authorization or a signature.
func cloudEventHeaders(m inbox.Message, id string) http.Header {
	// An empty attribute is not sent, but its name is still not the producer's to use.
	// The tenant stays folded into the source and the key, as it is on a broker, so
	// that a receiver that knows nothing of tenants keeps them apart.
	own := map[string]string{
		"specversion": "1.0", "id": cmp.Or(m.ID, id), "source": m.Source, "type": m.Type,
		"bizid": m.BizID, "occurrence": m.Occurrence, "partitionkey": identity.Fold(m.Tenant, m.Key), "topic": m.Topic, "tenant": m.Tenant,
		"time": "", "tombstone": "", "headers": "", "data": "", "datacontenttype": "",
	}
	if !m.Time.IsZero() {
		own["time"] = m.Time.UTC().Format(time.RFC3339Nano)
	}
	if m.Payload == nil {
		own["tombstone"] = "true"
	}

	header, others := http.Header{}, url.Values{}
	set := func(attribute, value string) {
		if value != "" {
			header.Set("ce-"+attribute, percentEncode(value))
		}
	}
	// Another framework's event may bring its own of these two.
	set("correlationid", m.Correlation)
	set("causationid", m.Cause)
	for name, value := range m.Headers {
		attribute := strings.TrimPrefix(name, "ce_")
		_, taken := own[attribute]
		switch {
		case wire.Reserved(name) || name == wire.Correlation || name == wire.Cause || name == wire.TraceParent:
			// These are sent from the message's fields and from the context.
		case name == wire.ContentType && fitsContentType(value):
			header.Set("Content-Type", value)
		case extension.MatchString(name) && !taken && value != "":
			set(attribute, value)
		default:
			others.Set(name, value)
		}
	}
	own["headers"] = others.Encode()
	for attribute, value := range own {
		set(attribute, value)
	}
	return header
}

// fitsContentType is false for CloudEvents' own types, which would make the
// receiver look for the attributes in the body.
func fitsContentType(value string) bool {
	media, _, err := mime.ParseMediaType(value)
	return err == nil && printable(value) && !strings.HasPrefix(media, "application/cloudevents")
}

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
}

// percentEncode escapes exactly the bytes that the binding says to. Package url escapes others too.
func percentEncode(value string) string {
	var encoded strings.Builder
	for _, b := range []byte(value) {
		if b <= ' ' || b > '~' || b == '"' || b == '%' {
			fmt.Fprintf(&encoded, "%%%02X", b)
		} else {
			encoded.WriteByte(b)
		}
	}
	return encoded.String()
}
