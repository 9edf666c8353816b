package httponce

import (
	"encoding/binary"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

var failedInFrame = regexp.MustCompile(`(?im)^grpc-status:\s*0*[1-9]`)

// failsInGRPC reports a gRPC status other than OK, which travels under HTTP's
// 200: in a header, in a trailer, or for gRPC-Web in the body's last frame.
func (r *response) failsInGRPC() bool {
	statuses := slices.Concat(r.Header.Values("Grpc-Status"), r.Header[http.TrailerPrefix+"Grpc-Status"])
	if slices.ContainsFunc(statuses, func(status string) bool { return strings.TrimSpace(status) != "0" }) {
		return true
	}
	if !strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc-web") {
		return false
	}
	// A frame is a byte of flags, four of length, and its content.
	const prefixBytes, trailersFlag = 5, 0x80
	for rest := r.Body; len(rest) >= prefixBytes; {
		if rest[0]&trailersFlag != 0 {
			return failedInFrame.Match(rest[prefixBytes:])
		}
		rest = rest[min(uint64(len(rest)), prefixBytes+uint64(binary.BigEndian.Uint32(rest[1:]))):]
	}
	return false
}
