// Package identity turns the parts of a message's identity, its topic and its
// key into text that PostgreSQL can store and index, keeping distinct values
// distinct. The SQL function stored_form gives the same results.
package identity

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"unicode/utf8"
)

const (
	// MaxBytes is the longest part that is stored as it is.
	MaxBytes = 255

	digestPrefix = "#sha256:"
)

// Parts names a business operation. It is an inbox.Identity with the tenant folded into the source.
type Parts struct{ Source, Type, BizID, Occurrence string }

// Stored returns the stored form of each part.
func (p Parts) Stored() Parts {
	return Parts{Stored(p.Source), Stored(p.Type), Stored(p.BizID), Stored(p.Occurrence)}
}

// Stored returns part itself where a text column can hold it, else its digest.
// A part that looks like a digest is digested too, so none can pose as another.
func Stored(part string) string {
	if len(part) <= MaxBytes && utf8.ValidString(part) && strings.IndexByte(part, 0) < 0 && !strings.HasPrefix(part, digestPrefix) {
		return part
	}
	sum := sha256.Sum256([]byte(part))
	return digestPrefix + hex.EncodeToString(sum[:])
}

// Typed is Stored for what an operator types: a digest copied from a log or a
// listing stands for the part that it was made from.
func Typed(part string) string {
	if digest, ok := strings.CutPrefix(part, digestPrefix); ok {
		if sum, err := hex.DecodeString(digest); err == nil && len(sum) == sha256.Size {
			return digestPrefix + hex.EncodeToString(sum)
		}
	}
	return Stored(part)
}
