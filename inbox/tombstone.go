package inbox

import (
	"errors"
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

// tombstoneOccurrence tells a tombstone from the event whose ID it repeats.
const tombstoneOccurrence = "tombstone"

// tombstoneIdentity corrects what identityOf found for a tombstone.
//
// Debezium follows a deleted row's event with a tombstone that has the same
// headers, or none. Under the same identity it would pass for a duplicate. With
// no identity it would be parked, though its place in the log names it well.
func tombstoneIdentity(rec Record, id Identity, err error) (Identity, error) {
	switch {
	case err == nil && !namesItself(rec.Headers):
		id.Occurrence += tombstoneOccurrence
	case errors.Is(err, errNoIdentity) && rec.Key != "" && rec.Origin != "":
		// Only what inbox_aside keeps exactly goes in, so a retry gets the same ID.
		place := Record{Topic: rec.Topic, Key: rec.Key, Origin: rec.Origin, Time: eventTime(rec)}
		return Identity{rec.Topic, usualType(rec), madeUpID(place), tombstoneOccurrence}, nil
	}
	return id, err
}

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
