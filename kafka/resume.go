package kafka

import (
	"fmt"

	"github.com/cespare/xxhash/v2"

	"github.com/pgonce/pgonce/internal/place"
)

// This file decides where reading a partition resumes. It does no I/O.

// commitFormat is the metadata of a Source's commit. It repeats the offset, so
// that it no longer counts if a tool changes the offset and keeps the metadata.
const commitFormat = "pgonce offset=%d first=%d topic=%q consumer=%x"

const unknownLeaderEpoch = -1

// commit is a group's offset in Kafka.
type commit struct {
	place.Position
	// ours is false if anybody but this consumer has set it: an operator, another
	// program, or a version of pgonce that kept no places.
	ours bool
	// topicID and first are as in place.Place, if a Source has made the commit.
	topicID string
	first   int64
}

func signCommit(offset int64, start place.Place, consumer string) string {
	return fmt.Sprintf(commitFormat, offset, start.First, start.TopicID, xxhash.Sum64String(consumer))
}

func parseCommit(position place.Position, metadata, consumer string) *commit {
	c := commit{Position: position}
	var offset int64
	var signer uint64
	if _, err := fmt.Sscanf(metadata, commitFormat, &offset, &c.first, &c.topicID, &signer); err != nil || offset != position.Offset {
		// sarama commits new offsets with whichever leader epoch it found, so that means nothing.
		return &commit{Position: atOffset(position.Offset)}
	}
	c.ours = signer == xxhash.Sum64String(consumer)
	return &c
}

func atOffset(offset int64) place.Position {
	return place.Position{Offset: offset, LeaderEpoch: unknownLeaderEpoch}
}

// precedes reports whether a is earlier than b by its offset, and not later by
// its leader epoch.
//
// The offset alone is not enough. Say a backup has the place (100, epoch 1), an
// election cuts the log to 80, and the consumer commits (90, epoch 2). After a
// restore the new records 80 to 89 must be read again, and only the place leads
// there. Nor is the epoch enough: one from adoptLeaderEpoch can be later than
// those of the records that follow it.
func precedes(a, b place.Position) bool {
	return a.Offset < b.Offset && (b.LeaderEpoch == unknownLeaderEpoch || a.LeaderEpoch <= b.LeaderEpoch)
}

// resumption is where to read a partition, and what is lost before that point.
type resumption struct {
	place.Place
	losses []place.Loss
	// fresh says that nothing is known of the partition, so SourceConfig.StartAt applies.
	fresh bool
	// applied is an offset before which the consumer misses nothing.
	applied int64
}

// resume weighs the stored place against the group's commit. Either may be nil.
// keepsPlaces is false for a source without a database.
func resume(p place.Partition, topicID string, stored *place.Place, committed *commit, keepsPlaces bool) *resumption {
	r := &resumption{Place: place.Place{Partition: p, TopicID: topicID}}
	replaced := func(id string) bool { return id != "" && topicID != "" && id != topicID }
	if stored != nil && replaced(stored.TopicID) {
		r.losses = []place.Loss{{Partition: p, TopicID: stored.TopicID, Cause: place.Recreated, First: stored.Offset}}
		stored = nil
	}
	if committed != nil && replaced(committed.topicID) {
		if stored == nil && r.losses == nil {
			r.losses = []place.Loss{{Partition: p, TopicID: committed.topicID, Cause: place.Recreated, First: committed.Offset}}
		}
		committed = nil
	}

	switch {
	case committed != nil && !committed.ours:
		r.Position, r.First = committed.Position, committed.Offset
		if stored != nil {
			r.First = min(r.First, stored.First)
			if stored.Offset == committed.Offset {
				r.Position = stored.Position
			}
		}
	case r.losses != nil:
		r.Position = atOffset(0)
	case stored != nil:
		r.Position, r.First, r.applied = stored.Position, stored.First, stored.Offset
		if committed != nil && precedes(committed.Position, stored.Position) {
			r.Position = committed.Position
		}
	case committed != nil && keepsPlaces:
		// A place is stored before the first commit, so the database has lost it.
		r.Position, r.First = atOffset(committed.first), committed.first
	case committed != nil:
		r.Position, r.First = committed.Position, committed.first
	default:
		r.fresh = true
	}
	return r
}

// logBounds is what a partition's leader says of its log.
type logBounds struct {
	start, end int64
	// leaderEpoch is the current one.
	leaderEpoch int32
	// epochEnd is where the leader epoch of the position in question ends. Its
	// Offset is negative if the leader has never heard of that epoch.
	epochEnd place.Position
}

// fit moves a position that the log no longer has to the first record that the
// consumer may not have seen.
func (r *resumption) fit(log logBounds) {
	lose := func(cause place.Cause, first, records int64) {
		r.losses = append(r.losses, place.Loss{Partition: r.Partition, TopicID: r.TopicID, Cause: cause, First: first, Records: records})
	}
	if r.Offset > min(log.epochEnd.Offset, log.end) {
		if log.epochEnd.Offset >= 0 && log.epochEnd.Offset <= log.end {
			r.Position = log.epochEnd
		} else {
			// The log has gone back, and nothing says how far.
			r.Position = atOffset(log.start)
		}
		r.applied, r.First = r.Offset, min(r.First, r.Offset)
		lose(place.Truncated, r.Offset, 0)
	}
	if r.Offset < log.start {
		if first := max(r.Offset, r.applied); first < log.start {
			lose(place.Retention, first, log.start-first)
		}
		r.Position = atOffset(log.start)
	}
	r.adoptLeaderEpoch(log.leaderEpoch)
}

// adoptLeaderEpoch gives the current leader epoch to a position that has none,
// as after an operator's reset. Without one, a log that is truncated and grows
// past the offset again would look unchanged. The record before the position may
// be from an earlier epoch. That raises no false alarm, because in an intact log
// a later epoch never ends sooner. Nothing can be truncated before offset 0.
func (r *resumption) adoptLeaderEpoch(current int32) {
	if r.LeaderEpoch == unknownLeaderEpoch && r.Offset > 0 {
		r.LeaderEpoch = current
	}
}
