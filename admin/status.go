package admin

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Status is the state of the outbox and of its consumers. The first four
// counts come from one snapshot, and no event is in two of them.
type Status struct {
	// Verdict says what of the rest needs a person.
	Verdict Verdict `json:"verdict"`
	// Database and Schema say whose outbox this is.
	Database string `json:"database"`
	Schema   string `json:"schema"`
	// Unreadable has the databases that are left out.
	Unreadable []UnreadableDatabase `json:"unreadable"`
	// OtherBroker names the broker, if it is not Kafka.
	OtherBroker string `json:"other_broker,omitempty"`
	// BrokerError says why the broker cannot be reached from here, if it is given and cannot.
	BrokerError string `json:"broker_error,omitempty"`

	// Pending events are due and not yet published: the backlog.
	Pending int64 `json:"pending"`
	// Scheduled events are not yet due.
	Scheduled int64 `json:"scheduled"`
	// Parked events wait for an operator, the oldest since ParkedSince.
	Parked      int64     `json:"parked"`
	ParkedSince time.Time `json:"parked_since,omitzero"`
	// Held events wait behind a parked event of their key.
	Held int64 `json:"held"`
	// OldestPendingSeconds is how long the oldest pending event has been due.
	// A replayed event counts from when it was first enqueued.
	OldestPendingSeconds float64 `json:"oldest_pending_seconds"`

	// Recurring events are in none of those counts until they tick.
	Recurring RecurringStatus `json:"recurring"`

	// ActiveRelay names the holder of the lease, and is empty if nobody holds it.
	ActiveRelay string `json:"active_relay"`
	// RelayOverdueSeconds is how long ago the active relay should have renewed its
	// lease. More than a second or two means that it is frozen, dead or cut off.
	RelayOverdueSeconds float64 `json:"relay_overdue_seconds"`
	// RelayTrouble is up to 100 things that the active relay cannot publish to,
	// brokers first. RelayTroubleOmitted counts the others.
	RelayTrouble        []RelayTrouble `json:"relay_trouble"`
	RelayTroubleOmitted int            `json:"relay_trouble_omitted"`
	// Mark is the highest position that the relay has dealt with.
	Mark int64 `json:"mark"`

	// Readers are the consumers that read the outbox themselves, the slowest first.
	Readers []Reader `json:"readers"`
	// WithoutRelay says that there are Readers and no relay has run, so none is missed.
	// Only scheduled events are ever Pending then.
	WithoutRelay bool `json:"without_relay"`
	// ExcludedTopics are those that the relay leaves to the Readers. Their events are not Pending.
	ExcludedTopics []string `json:"excluded_topics"`

	// Gaps counts the ranges of positions below Mark that are not yet seen.
	// They delay no other event.
	Gaps             int64   `json:"gaps"`
	OldestGapSeconds float64 `json:"oldest_gap_seconds"`
	// GapHolders are up to ten transactions that keep gaps open.
	GapHolders []Transaction `json:"gap_holders"`

	// Estimated has the JSON names of the counts above that are estimates, such as
	// "pending". The age that goes with such a count may be too low.
	Estimated []string `json:"estimated"`

	Consumers []ConsumerStatus `json:"consumers"`

	// Sagas counts those that have not ended. [Admin.CountSagas] adds the others.
	Sagas []SagaCount `json:"sagas"`

	// Anomalies wait for an operator to deal with them and clear them.
	Anomalies []AnomalyGroup `json:"anomalies"`
}

// UnreadableDatabase is a database that a status leaves out, because it could not be read.
type UnreadableDatabase struct {
	Database string `json:"database"`
	Schema   string `json:"schema"`
	// Outbox says that it is the outbox's, so that Status has none of its numbers.
	Outbox bool   `json:"outbox"`
	Error  string `json:"error"`
}

// Transaction is an open transaction. PostgreSQL shows the State and Seconds of
// another role's only to members of pg_read_all_stats.
type Transaction struct {
	// PID is 0 for a prepared transaction.
	PID         int     `json:"pid"`
	Database    string  `json:"database"`
	User        string  `json:"user"`
	Application string  `json:"application"`
	State       string  `json:"state"`
	Seconds     float64 `json:"seconds"`
	// Enqueued says that it has written to this outbox. Any other transaction
	// only delays the proof that a gap will never fill.
	Enqueued bool `json:"enqueued"`
}

// ConsumerStatus is the state of one inbox. One that only calls Once or claim has no Topics.
type ConsumerStatus struct {
	Name     string   `json:"name"`
	Database string   `json:"database"`
	Schema   string   `json:"schema"`
	Topics   []string `json:"topics"`
	// Parked messages wait for an operator, Retrying ones for their next
	// attempt, and Held ones behind either, for a pause, for their busy key, or
	// for their turn under a policy. An effect whose call is in flight is held too.
	Parked   int64 `json:"parked"`
	Retrying int64 `json:"retrying"`
	Held     int64 `json:"held"`
	// Estimated is as in Status.
	Estimated []string `json:"estimated"`
	// ParkedSince is when the oldest parked message was parked.
	ParkedSince time.Time `json:"parked_since,omitzero"`
	// OldestRetryingSeconds is how long the oldest retrying message has gone unapplied
	// since it was set aside, or since an operator last retried it.
	OldestRetryingSeconds float64 `json:"oldest_retrying_seconds"`
	// OverdueSeconds is how long ago a running consumer should have taken a message that is aside.
	OverdueSeconds float64 `json:"overdue_seconds"`
	// UnfinishedReprocessSeconds is how long a reprocess that is still queueing, or was
	// interrupted, has held its keys.
	UnfinishedReprocessSeconds float64 `json:"unfinished_reprocess_seconds"`
	// LastClaim is when the consumer last took a new message. Idle says that it has
	// taken none in the last minute.
	LastClaim time.Time `json:"last_claim,omitzero"`
	Idle      bool      `json:"idle"`
	// Lag counts the messages at the broker, or for a [Reader] in the outbox, that
	// are not yet acknowledged, and
	// LagSeconds is the age of the oldest. Where LagUnknown gives a reason, both are 0.
	Lag        int64   `json:"lag"`
	LagSeconds float64 `json:"lag_seconds"`
	LagUnknown string  `json:"lag_unknown,omitempty"`
	// Pauses are in force until [Admin.Resume]. That of the whole consumer comes first.
	Pauses []Pause `json:"pauses"`
	// Limits are up to ten that its running instances have reached, the oldest first.
	Limits []ReachedLimit `json:"limits"`
	// OpenBreakers counts those that keep messages waiting. Breakers has the ten oldest.
	OpenBreakers int64         `json:"open_breakers"`
	Breakers     []OpenBreaker `json:"breakers"`
}

// Status takes about as long at any size. It counts up to 10,000 rows of each
// kind, and estimates where there are more: see Status.Estimated.
//
// It asks the databases and the broker at once, and gives each 5 seconds to answer.
// The Verdict is always there, and names what cannot be read. For a broker that is no
// error. For a consumer's database the rest comes with an error that matches
// [ErrPartial]. With any other error, only the outbox's database is sure to be missing.
func (a *Admin) Status(ctx context.Context) (Status, error) {
	s, _, err := a.readStatus(ctx, operatordb.MostCounted)
	return s, err
}

// ExactStatus is [Admin.Status] without estimates, so it takes longer as the
// backlog grows. Published events cost nothing.
func (a *Admin) ExactStatus(ctx context.Context) (Status, error) {
	s, _, err := a.readStatus(ctx, operatordb.CountAll)
	return s, err
}
