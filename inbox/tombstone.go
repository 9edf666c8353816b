package inbox

import (
	"errors"
	"slices"
)

// Tombstone stands for records without a value, by which Kafka's producers say
// that a key is deleted. Their Payload is nil, unlike that of an empty event.
//
// A handler whose decoder returns a pointer gets nil for the tombstones of its
// type. For all other tombstones, give Tombstone to a Handle function, with Raw
// as the decoder, or to Ignore. Without either, one that its type's decoder
// refuses is parked, since skipping it could lose a deletion.
const Tombstone = "*tombstone"

var errTombstone = errors.New("the record is a tombstone: give its type a handler for a pointer, or give inbox.Tombstone to Handle or Ignore")

// ofTombstone chooses between the route of a tombstone's type and that of Tombstone.
func (rs routes) ofTombstone(m *Message, typ string) *route {
	r := rs.of(typ)
	switch {
	case r.takesNil || rs[typ] == ignored:
		return r
	case rs[Tombstone] != nil:
		return rs[Tombstone]
	case r == unhandled && typ == m.Topic && len(rs) == 1:
		// It has no type, but a consumer that knows only one leaves no doubt.
		for _, only := range rs {
			if only.takesNil {
				return only
			}
		}
	}
	return r
}

// shareTombstone chooses what runs for the tombstone of a type with several functions.
// Those for a pointer get it, and the route of Tombstone stands in for the others. If
// there is none that can share their transaction, their own decoders decide.
func (rs routes) shareTombstone(parts []*route) []*route {
	takers := slices.DeleteFunc(slices.Clone(parts), func(r *route) bool { return !r.takesNil })
	switch other := rs[Tombstone]; {
	case other == ignored || len(takers) == len(parts):
		return takers
	case other != nil && other.joinable:
		return append(takers, other)
	}
	return parts
}
