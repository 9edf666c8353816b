package saga

import (
	"hash/crc32"
	"maps"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/sagastore"
)

// This file gives a saga's events their identity. The package's comment says why it
// is the saga's own. None of it may change: a step may run again in a later release.

// maxCounts bounds how many sorts of alike events a saga counts.
const maxCounts = 1000

// startDigest tells a saga from an earlier one with its ID, which retention has
// removed while some consumer still has the claims of its events.
func startDigest(start identity.Parts) string {
	return strconv.FormatUint(xxhash.Sum64String(strings.Join([]string{start.Source, start.Type, start.BizID, start.Occurrence}, "\x00")), 36)
}

// countKey keeps the row small, and the events' keys out of it. Two sorts with one
// checksum share a count. Each then skips some numbers, but repeats none.
func countKey(alike string) uint32 { return crc32.ChecksumIEEE([]byte(alike)) }

// senderOf is [handling.Call.Sender] for a saga.
func senderOf(row *sagastore.Row) func(string) (identity.Parts, int, bool) {
	return func(alike string) (identity.Parts, int, bool) {
		sent := &row.Pending.Sent
		earlier, counted := sent.Counts[countKey(alike)]
		return identity.Parts{Source: row.Tenant, BizID: row.ID, Occurrence: sent.Start}, earlier, counted || !sent.Full
	}
}

// countSent adds a step's events to the saga's counts. It takes either all of the new
// sorts or none, so the result does not depend on the order in which they were made.
func countSent(sent *sagastore.Sent, step *handling.Call) {
	added := map[uint32]int{}
	for alike, n := range step.Counts() {
		if key := countKey(alike); sent.Counts[key] > 0 {
			sent.Counts[key] += n
		} else {
			added[key] += n
		}
	}
	if sent.Full = sent.Full || len(sent.Counts)+len(added) > maxCounts; !sent.Full {
		maps.Copy(added, sent.Counts)
		sent.Counts = added
	}
}
