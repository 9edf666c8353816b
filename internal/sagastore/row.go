// Package sagastore holds the SQL for the table saga, and the forms in which its
// JSON columns are stored. [Store] is for package saga, and [Operator] for admin.
package sagastore

import (
	"encoding/json"
	"time"
)

// Status is where a saga is in its life. The migration that makes the table explains each.
type Status string

// The statuses, in the order in which a saga has them.
const (
	Unstarted Status = "unstarted"
	Running   Status = "running"
	Completed Status = "completed"
	Failed    Status = "failed"
	Expired   Status = "expired"
	Erased    Status = "erased"
)

// Ended reports whether the saga takes no more steps.
func (s Status) Ended() bool { return s != Unstarted && s != Running }

// MaxHistory is how many entries a history keeps: the first, and the newest.
const MaxHistory = 50

// Row is a saga as a step reads and writes it.
type Row struct {
	Tenant, ID string
	Status     Status
	Version    int
	State      []byte
	Pending    Pending
	// Entries counts all that the history has had.
	Entries int
	// Now is the database's time when the row was locked.
	Now time.Time
}

// Pending is what a saga has yet to deal with, and what it needs for its next events.
type Pending struct {
	Deadlines []Deadline `json:"deadlines,omitempty"`
	// Compensations are in the order in which they were registered.
	Compensations []Kept `json:"compensations,omitempty"`
	// Early has the events that came before the start, oldest first.
	Early []Kept `json:"early,omitempty"`
	Sent  Sent   `json:"sent,omitzero"`
}

// Sent is what the identities of a saga's events are derived from. It outlasts the end, for late events.
type Sent struct {
	// Start is a digest of the identity of the event that started the saga.
	Start string `json:"start"`
	// Counts says how many events of each sort the saga has made, by a checksum of what they have alike.
	Counts map[uint32]int `json:"counts,omitempty"`
	// Full says that Counts takes no more sorts. Any other is derived from its step's message.
	Full bool `json:"full,omitempty"`
}

// Deadline is one that is set.
type Deadline struct {
	Name string `json:"name"`
	// Occurrence is that of its scheduled event. An event with any other was cleared or replaced.
	Occurrence string `json:"occurrence"`
	// DueAt is only for people to read.
	DueAt time.Time `json:"due_at"`
}

// Kept is an event that is kept for later. Only package saga reads its body.
type Kept struct {
	Type string `json:"type"`
	// Tenant, Key and BizID are in stored form, for an erasure to find.
	Tenant string          `json:"tenant"`
	Key    string          `json:"key"`
	BizID  string          `json:"biz_id"`
	Body   json.RawMessage `json:"body"`
}

// Entry is a line of a history. Package admin documents it as SagaEntry, and
// converts it, so both have the same fields in the same order.
type Entry struct {
	At     time.Time `json:"at"`
	What   string    `json:"what"`
	Type   string    `json:"type,omitempty"`
	BizID  string    `json:"biz_id,omitempty"`
	Key    string    `json:"key,omitempty"`
	Sent   []string  `json:"sent,omitempty"`
	Detail string    `json:"detail,omitempty"`
}
