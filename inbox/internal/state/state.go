// Package state is the state machine of one message. [Next] makes every
// transition, and does no I/O. Package inbox has the diagram.
//
// # Adding a failure policy
//
// The rule goes in failure.go, where a Verdict with Park set parks the message.
// What the rule needs comes from outside:
//
//   - A setting is a field of inbox.Config or inbox.Policy, which inbox/policy.go copies to [Policy].
//   - The time and random numbers are fields of an event, as in [TooManyKeys], since
//     this package reads no clock. inbox/failure.go makes the [Failed] event.
//   - A [Progress] ends when its message goes to inbox_aside, and each retry from
//     there starts a new one. What must last needs a column, written through
//     inboxstore.Status and read back through inboxstore.Row and [RowRead]. An
//     operator's retry resets the attempts in SQL, in inboxstore.Operator.Retry.
//
// # Adding a reason to wait
//
// A message that may not run yet waits in memory if that is brief (Progress.Wait),
// and otherwise in inbox_aside: until a time (Verdict.Delay), or until a gate opens
// ([NotYet]). A pause is a gate, and so is a type's turn under its limits and its
// breaker. gateOf in inbox/pause.go names a message's gate. Another limit belongs in
// the SQL function inbox_admit, and another kind of gate in inboxstore's openGatesSQL.
package state

import "time"

// State says what is to be done next with a message, or what became of it.
type State uint8

const (
	// Queued is to be claimed, and then handled.
	Queued State = iota
	// Failing is to be claimed, and then stored in inbox_aside with its Verdict.
	Failing
	// Deferring is to be claimed, and then stored in inbox_aside without having run.
	Deferring
	// Due stands for the oldest rows of a key in inbox_aside, which are to be read.
	Due
	// Loaded is such a row, which is to be taken out of the table and handled.
	Loaded
	// FailingAgain is such a row, which is to be updated with its Verdict.
	FailingAgain

	// Idle is the first of the final states: the key has no row that may run now.
	Idle
	// Rewound must come again from its source, because the database may have gone back.
	Rewound
	// Postponed is in inbox_aside, and will be retried from there. Operators see it as "retrying".
	Postponed
	// Applied has had its handler's writes committed.
	Applied
	// Duplicate was claimed before.
	Duplicate
	// Mismatch was claimed before, with another payload.
	Mismatch
	// Parked is in inbox_aside, and waits for an operator.
	Parked
	// Held is in inbox_aside, behind an older message of its key or because it was deferred.
	Held
	// Ignored is of a type that the consumer does not want.
	Ignored

	// Count is the number of states.
	Count
)

var names = [Count]string{
	"queued", "failing", "deferring", "due", "loaded", "failing again",
	"idle", "rewound", "postponed", "applied", "duplicate", "mismatch", "parked", "held", "ignored",
}

// String is the name that logs and metrics use.
func (s State) String() string { return names[s] }

// Final reports whether this process has no more to do with the message.
func (s State) Final() bool { return s >= Idle }

// Progress is how a message has fared in this process. The zero value is a
// message that has just arrived. A row of inbox_aside brings back only what
// RowRead has.
type Progress struct {
	State State
	// IfCommitted is the final state that the open transaction will give it.
	// Between transactions, and where it must be rolled back, it is not final.
	IfCommitted State
	// Verdict belongs to the states Failing, Deferring and FailingAgain.
	Verdict Verdict

	// Wait is how long its key must wait in memory before the next step.
	Wait time.Duration
	// StoppedBy is the cap that is the reason for Wait, if one is.
	StoppedBy Cap
	// Uncapped says that the last claim found it at a gate or behind one, where no cap applies.
	Uncapped bool
	// ShareLimit, if set, is the most messages that it may share a transaction with.
	ShareLimit int

	// Attempts counts the failures that count against Policy.MaxAttempts. Tries
	// counts its handler's failures in this process, also those that cost no
	// attempt, but not conflicts. For a row of inbox_aside it starts at quickTries.
	Attempts, Tries int
	// Failures counts all that Tries does, since the message first arrived.
	Failures int

	conflicts, disconnects int
	forced                 bool // an operator accepts the risk of applying it twice
	// How often MaxFailingKeys has kept it out of inbox_aside, and since when it does now.
	refusals  int
	refusedAt time.Time
}

// Refused reports that MaxFailingKeys has kept the message waiting already.
func (p *Progress) Refused() bool { return !p.refusedAt.IsZero() }

// Verdict is why a message goes to inbox_aside, or stays there.
type Verdict struct {
	Reason string
	// Park waits for an operator. Otherwise the next attempt comes after Delay.
	Park  bool
	Delay time.Duration
	// NeedsForce says that its identity may have been applied before. The
	// table and package admin call that "unprovable".
	NeedsForce bool
	// Mismatch says that it has been, with another payload.
	Mismatch bool

	// Gate and Busy are for a message that has not failed. Gate names what must open
	// before it may run. Busy says that its key has too long a queue to keep in memory.
	Gate string
	Busy bool

	// byHandler says that its handler gave this verdict, and may give another later.
	byHandler bool
	// hopeless says that running the handler again cannot help. Without it, a message
	// that MaxFailingKeys keeps out goes back to its handler, even if Park is set.
	hopeless bool
}

// Cap is a limit on what inbox_aside holds.
type Cap uint8

// The caps are named after the settings.
const (
	NoCap Cap = iota
	MaxHeldPerKey
	MaxFailingKeys
)

// Policy has the settings of inbox.Config and inbox.Policy that transitions depend on.
type Policy struct {
	MaxAttempts int
	RetryDelay  time.Duration
	// MaxRetryDelay is zero for the default.
	MaxRetryDelay  time.Duration
	MaxHeldPerKey  int
	ParkMismatches bool
	// NoQuickTries has every retry wait in inbox_aside, where a test can move its time.
	NoQuickTries bool
}
