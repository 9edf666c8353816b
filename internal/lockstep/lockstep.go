// Package lockstep is how pgoncetest steers a running inbox. It is internal, so no
// other source can ask for that.
package lockstep

import "context"

// Source is an inbox.Source that takes the inbox's controls before Consume is called.
type Source interface {
	TakeControls(Controls)
	// Lockstep says that the inbox is to do nothing in its own time: it polls only
	// when told to, and every retry waits in PostgreSQL, where the test moves it.
	Lockstep() bool
}

// Controls steer one run of an inbox.
type Controls interface {
	// Poll starts the work on rows of inbox_aside that are due. more says that
	// another poll would find others.
	Poll(ctx context.Context) (more bool, err error)
	// HasGates says that a type has an effect, a limit or a breaker. Its messages are
	// acknowledged before they have run, and run only in RunTurns.
	HasGates() bool
	// RunTurns runs the rows that their gates let through now, and says whether there were any.
	// It does not ask the gates that are shut by the test's clock.
	RunTurns(ctx context.Context, shut []string) (worked bool, err error)
	// AwaitRest returns once nothing is running or about to, and says whether
	// anything has run since the last call.
	AwaitRest(ctx context.Context) (worked bool, err error)
	// Queued counts the keys that have messages in memory.
	Queued() int
	// CleanUp runs what was given to AddCleanup.
	CleanUp(ctx context.Context) error
}
