package identify

import (
	"bytes"
	"cmp"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/internal/wire"
)

// readAsReleased reads a record as pgonce's first release did, which took
// headers and JSON literally and knew no tombstones. Its claims are still in
// the inbox, so a redelivery must be able to find them. differs is false where
// the record has nothing that is read otherwise today; Config.Identify is then
// not called a second time.
func readAsReleased(sent Record, custom Custom) (m Event, accepted, differs bool) {
	_, quoted := PlainHeaders(sent.Headers)
	if !quoted && sent.Payload != nil && !sent.FromMarshaler && sent.Mirror == "" && !wrappingMatters(sent, custom != nil) {
		return m, false, false
	}
	sent.Literal, sent.Topic = true, cmp.Or(sent.Mirror, sent.Topic)
	if sent.FromMarshaler {
		sent.Key, sent.Time, sent.Origin = sent.Headers[wire.Key], time.Time{}, ""
	}
	m, err := readOnce(sent, custom)
	// Without an origin its made-up identity was random, and cannot be found again.
	return m, err == nil, err == nil || sent.Origin != ""
}

// wrappingMatters reports whether a record's JSON is wrapped, and its identity
// may be read from that JSON.
func wrappingMatters(rec Record, identifies bool) bool {
	if !identifies && rec.Headers[wire.ID] != "" && !declaresStructured(rec.Headers) {
		return false
	}
	return !bytes.Equal(payload.Content(payload.Bare(rec.Payload)), rec.Payload)
}
