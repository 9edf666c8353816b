// Package event makes the benchmark's payloads and checks that they all arrive.
//
// Events are numbered from 0. The number is the ID, and travels in the payload,
// which is the one thing that every contestant carries unchanged.
package event

import (
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"
)

const (
	// Size is the length of an ordinary payload in bytes.
	Size = 256

	head   = `{"id":"`
	digits = 10
	middle = `","pad":"`
	foot   = `"}`
)

// Format describes JSON payloads of one length.
type Format struct{ tail string }

// NewFormat returns the format of size bytes. Its padding is random, so that
// PostgreSQL stores large payloads at their full length.
func NewFormat(size int) Format {
	need := size - len(head) - digits - len(middle) - len(foot)
	var pad strings.Builder
	for pad.Len() < need {
		pad.WriteString(rand.Text())
	}
	return Format{tail: middle + pad.String()[:need] + foot}
}

// Payload returns the payload of event id.
func (f Format) Payload(id int) []byte {
	return fmt.Appendf(make([]byte, 0, len(head)+digits+len(f.tail)), "%s%0*d%s", head, digits, id, f.tail)
}

// SQL returns an expression that yields Payload as bytea, for an integer expression id.
func (f Format) SQL(id string) string {
	return fmt.Sprintf(`convert_to('%s' || lpad((%s)::text, %d, '0') || '%s', 'UTF8')`, head, id, digits, f.tail)
}

// ID returns a payload's number, or an error if any byte of it has changed.
func (f Format) ID(payload []byte) (int, error) {
	const end = len(head) + digits
	if len(payload) >= end && string(payload[:len(head)]) == head && string(payload[end:]) == f.tail {
		if id, err := strconv.ParseUint(string(payload[len(head):end]), 10, 63); err == nil {
			return int(id), nil
		}
	}
	return 0, fmt.Errorf("a payload arrived damaged: %d bytes, beginning %.40q", len(payload), payload)
}
