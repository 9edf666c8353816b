package inbox

import (
	"bytes"
	"cmp"
	"time"

	"github.com/pgonce/pgonce/internal/wire"
)

// readAsReleased reads a record as pgonce's first release did, which took
// headers and JSON literally and knew no tombstones. Its claims are still in
// the inbox, so a redelivery must be able to find them. differs is false where
// the record has nothing that is read otherwise today; Config.Identify is then
// not called a second time.
func readAsReleased(sent Record, identify func(Record) (Identity, error)) (m Message, accepted, differs bool) {
	_, quoted := plainHeaders(sent.Headers)
	if !quoted && sent.Payload != nil && !sent.fromMarshaler && sent.mirror == "" && !wrappingMatters(sent, identify != nil) {
		return m, false, false
	}
	sent.literal, sent.Topic = true, cmp.Or(sent.mirror, sent.Topic)
	if sent.fromMarshaler {
		sent.Key, sent.Time, sent.Origin = sent.Headers[wire.Key], time.Time{}, ""
	}
	m, err := readOnce(sent, identify)
	// Without an origin its made-up identity was random, and cannot be found again.
	return m, err == nil, err == nil || sent.Origin != ""
}

// wrappingMatters reports whether a record's JSON is wrapped, and its identity
// may be read from that JSON.
func wrappingMatters(rec Record, identifies bool) bool {
	if !identifies && rec.Headers[wire.ID] != "" && !declaresStructured(rec.Headers) {
		return false
	}
	return !bytes.Equal(jsonContent(bareJSON(rec.Payload)), rec.Payload)
}
