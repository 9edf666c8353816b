package place

import "time"

// Group says whose offsets a place mirrors. A consumer that moves to another
// group or cluster starts afresh there.
type Group struct{ ClusterID, Name string }

// Partition names one partition of a topic.
type Partition struct {
	Topic  string
	Number int32
}

// Position is a point between two records of a partition.
type Position struct {
	// Offset is that of the next record to read.
	Offset int64
	// LeaderEpoch is that of the record before or, failing that, of the leader
	// that confirmed the offset. It is -1 if unknown. With it, the broker can tell
	// whether its log has been truncated since.
	LeaderEpoch int32
}

// Place is how far a consumer has got in a partition.
type Place struct {
	Partition
	Position
	// TopicID tells a topic from an earlier one of its name. It is empty if the broker has none.
	TopicID string
	// First is the offset at which the consumer first started.
	First int64
	// StartAt is the time that the source was told to start at back then, if any.
	StartAt *time.Time
}

// Lease is what lets a source move a place. [Store.Take] grants it.
type Lease struct {
	// Epoch is the database's, from when the place was read.
	Epoch  int64
	holder int64
}

// Move is a request to set a place's position.
type Move struct {
	Partition
	Position
	Lease
}

// Cause says why records were lost.
type Cause string

// The causes, as inbox_skipped spells them.
const (
	Retention Cause = "retention"
	Truncated Cause = "truncated"
	Recreated Cause = "recreated"
	// Overtaken is for an outbox that the consumer reads itself.
	Overtaken Cause = "overtaken"
)

// Loss describes records that left the broker before the consumer had applied them.
type Loss struct {
	Partition
	TopicID string
	Cause   Cause
	// First is the offset at which the loss begins.
	First int64
	// Records counts the lost offsets. It is 0 where nobody can know.
	Records int64
}
