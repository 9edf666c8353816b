package state

import "time"

// Event is something that has happened to a message.
type Event interface{ event() }

type (
	// Unusable says that no handler may get it: it has no identity, or an operator has intercepted it.
	Unusable struct{ Reason string }

	// Unwanted says that its type is ignored.
	Unwanted struct{}

	// Filtered says that the front filter proves it a duplicate.
	Filtered struct{ Mismatch bool }

	// Claimed is PostgreSQL's answer to its claim, in a transaction that is still open.
	Claimed struct {
		// WrongEpoch says that the database may have gone back since the source read its place.
		WrongEpoch          bool
		Duplicate, Mismatch bool
		// TooOld says that an earlier claim of it may have been cleaned up.
		TooOld bool
		// RowsAhead counts its key's rows in inbox_aside. KeyFull says that no more may join them.
		// Gated says that the oldest of them waits at a gate.
		RowsAhead      int
		KeyFull, Gated bool
	}

	// NotYet says that it may not run until a gate opens, as at the end of a pause.
	NotYet struct{ Gate string }

	// KeyBusy says that it is in a long, slow queue, which keeps other keys' messages at the source.
	KeyBusy struct{}

	// KeyAside says that the message before it has just gone to inbox_aside, so that it will probably be held.
	KeyAside struct{}

	// ParkedBefore says that a mismatch with this very payload has been parked already.
	ParkedBefore struct{}

	// TooManyKeys says that inbox_aside has no room for another failing key.
	TooManyKeys struct {
		Now    time.Time
		Chance Chance
	}

	// RoomForKey says that inbox_aside has room again, after TooManyKeys.
	RoomForKey struct{}

	// RowRead says that a row of the key is due, like all before it, and has been read.
	RowRead struct {
		Attempts, Failures int
		Forced             bool
	}

	// RowGone says that the key has no row that is due, or that someone else has changed it.
	RowGone struct{}

	// Committed says that its transaction is durable.
	Committed struct{}

	// RolledBack says that its transaction was undone on purpose, for a message that needs a turn of its own.
	RolledBack struct{}

	// Failed says that its transaction did not commit, or is not known to have.
	Failed struct {
		Cause  Cause
		Reason string
		// Permanent and RetryAfter are what the handler asked for, if anything.
		Permanent  bool
		RetryAfter *time.Duration
		// Among counts the messages of the transaction. Suspect says that this one's handler was running.
		Among   int
		Suspect bool
		Chance  Chance
	}
)

func (Unusable) event()     {}
func (Unwanted) event()     {}
func (Filtered) event()     {}
func (Claimed) event()      {}
func (NotYet) event()       {}
func (KeyBusy) event()      {}
func (KeyAside) event()     {}
func (RoomForKey) event()   {}
func (ParkedBefore) event() {}
func (TooManyKeys) event()  {}
func (RowRead) event()      {}
func (RowGone) event()      {}
func (Committed) event()    {}
func (RolledBack) event()   {}
func (Failed) event()       {}

// CostsAttempt reports whether the failure is of the kind that a message pays for, if it was alone.
func (e Failed) CostsAttempt() bool {
	return e.Cause == Handler && (e.RetryAfter == nil || e.Permanent)
}

// Chance is a random number from 0 to 1. It spreads out the waits of messages that fail together.
type Chance float64

// Cause says whose fault a failed transaction was.
type Cause uint8

const (
	// Handler is an error, a panic or a timeout. It costs an attempt if the message
	// was alone in its transaction, unless the handler asked for RetryAfter.
	Handler Cause = iota
	// Conflict is a deadlock or the like, which a second try will probably not meet.
	Conflict
	// Outage is a failure of one of the inbox's own statements.
	Outage
	// Stall is one of those statements running out of time. That may be down to
	// one claim that another transaction holds, or to the size of the batch.
	Stall
	// Disconnect is a connection that broke after the claim: nearly always an outage too.
	Disconnect
	// ServerTrouble is what looks like an outage, met by a handler whose claim went well.
	ServerTrouble
)

// IsOutage reports whether other messages would probably fail in the same way.
// That holds for Outage and every cause that is declared after it.
func (c Cause) IsOutage() bool { return c >= Outage }
