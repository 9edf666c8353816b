// Package inbox applies each message once, by committing a claim on its
// [Identity] in the same PostgreSQL transaction as its handler's writes. It
// knows no broker: a [Source] brings the records.
//
// Make one with [New], register a function for each type of message with [Handle] or
// package event, and call [Inbox.Run]. [HandleEffect] is for a call to another system,
// and [Inbox.Once] for work that does not come as a message.
package inbox

// The rest is for those who change the package, and is left out of its documentation.
//
// # A message's states
//
// One function, state.Next, makes every transition. The states in
// capitals wait for a worker, which takes one step in one transaction. The others
// are final, and the source hears of a record only then.
//
//	a record --> QUEUED --claim, run the handler--+--> applied
//	              |  ^                            +--> duplicate, mismatch
//	              |  +-- it fails: try again      +--> held: its key has rows aside
//	              |                               +--> rewound: it must come again
//	              +-- it keeps failing, or cannot be run
//	              |     FAILING --claim, store it in inbox_aside--> postponed, parked
//	              +-- its type is paused, or its key is busy or has just gone aside
//	                    DEFERRING --claim, store it in inbox_aside--> held
//
//	a key with a row in inbox_aside that may run now
//	   |
//	   v
//	  DUE --read its rows-> LOADED --delete it, run the handler--> applied
//	   |                      | it fails, or its type is paused
//	   v                      v
//	  idle: no such row    FAILING AGAIN --update the row--> idle, parked
//
// A record of an ignored type, or one that the filter knows, is final at once.
// After the rows that were read, their key is DUE again. An operator sees a postponed
// message as "retrying".
//
// # Where things are
//
// Decisions are pure: inbox/internal/state says what an event means for one
// message, and inbox/internal/schedule which messages run next and together. The
// SQL is in internal/inboxstore. A worker (worker.go) joins the two: apply.go has
// its steps for a record from the source, redrive.go those for a row of
// inbox_aside, and attempt.go runs the handlers for both.
//
// A failure policy belongs in inbox/internal/state/failure.go. That package's
// documentation says how a setting, the time or a stored value gets there.
//
// # Claiming
//
// A transaction opens with INSERT ... ON CONFLICT DO NOTHING, the only proof that
// a message is new. A second instance with the same message waits there for the
// first, so their handlers never overlap. If the commit's reply is lost, the
// message is claimed again, and that claim tells whether it happened. A duplicate
// commits too, which makes it wait for a synchronous standby to have the claim.
//
// While messages wait for a worker, the next one's claim is sent behind the commit
// of the last (chain.go). PostgreSQL answers that commit first, so a message is
// acknowledged without waiting for the next claim, and before the next handler runs.
// If the commit has failed, the next claim is rolled back.
//
// A source that keeps its place in the database says under which epoch it read
// that place. A claim under any other epoch rolls back, since the database may
// have lost earlier messages, and the source reads its place again.
//
// # Order
//
// Each topic and key has a queue, which is with one worker at a time. A worker
// takes what is waiting, and never waits for more. When a transaction of
// several messages fails, they return to their queues and run in halves; a
// message is blamed only for a failure that it had alone.
//
// # Setting aside
//
// A message that keeps failing moves to the table inbox_aside, so that its
// partition can go on. There it is retrying or, when only an operator can help,
// parked. Later messages of its key are held behind it. The table is the only
// authority, and no lock is taken on a key. Three rules keep order among
// instances that overlap, at every isolation level:
//
//  1. A message is claimed by the transaction that sets it aside. So it is stored
//     once, a redelivery is a duplicate, and nobody gets to its successor before
//     its row can be seen.
//  2. Whether a key has rows aside is read after the claim, in a statement of
//     its own, since the claim may have waited for just such a row.
//  3. A retry locks the oldest rows of a key or nothing, and deletes them in the
//     handler's transaction. Being held means no more than having an older row.
//
// # Waiting
//
// A message that may not run yet waits in one of three ways. A short wait is in
// memory. A longer one is in inbox_aside, until a time (retry_at) or until a gate
// opens (waits_for). A paused type is a gate. A paused consumer is simpler: the
// scheduler hands out nothing, and the source's buffer fills.
//
// A long, slow queue would fill that buffer too, and keep the partition's other keys
// at the broker. So it moves to inbox_aside in batches, and runs from there. The key's
// new messages are held behind it, until one finds no row and is applied directly.
//
// A poll finds the keys that are due through an index that leaves out parked rows
// and those marked as waiting, so its cost does not grow with them. The mark is
// only a hint, and order never depends on it. A poll sets it where it is missing. A
// trigger takes it off the row after a deleted one. That can miss a row: A deletes a
// key's oldest row, and before A commits, B sees that row and marks the next. If A
// is a worker, it reads on regardless of marks. For the remaining cases, polls go
// round the keys with marked rows, 50 a second.
//
// # Turns
//
// An effect, and a type with a limit or a breaker, never runs straight from the source.
// Its message is claimed and stored at its group's gate, and acknowledged. From there:
//
//	at its gate --inbox_admit--> leased --call--> result --delete the row, commit--> applied
//	   ^                           |                |
//	   +--- it fails, or the lease ends ------------+
//
// Each instance has a gatekeeper (gatekeeper.go), which offers its free slots to the gates,
// the least served first. The SQL function inbox_admit leases as many rows as the limits
// and the breaker allow, and a turn (turn.go) runs each. Three rules keep the promises:
//
//  1. The claim commits before the call, so a second instance finds a duplicate, and the
//     key's next message finds a row ahead of it.
//  2. Only a key's oldest row is leased, and a row stays until its result commits.
//  3. The result commits with the row's deletion, and only if the row still has this
//     lease. So if A freezes in a call, and B leases the row and calls, only B commits.
//
// A lease is a random number and a time, retry_at, so one that ends needs nobody to end it.
// A call's context ends before its lease does. Policy.Concurrency is checked by counting
// leases, and a rate and a breaker have a row in inbox_gate.
//
// A gatekeeper hears of its own instance's rows at once. It finds those of other instances,
// and retries that have fallen due, by a survey of the gates every second.
//
// # Cleanup
//
// The horizon is the time below which claims may have been cleaned up. It too is
// read after the claim. A message from below it is parked, since nothing proves it new.
//
// Cleanup commits a higher horizon before it removes a claim below it, and
// leaves the claims of rows that are aside.
//
// # Failures
//
// A handler's error, panic or timeout costs an attempt, counted outside the
// transaction that failed. An outage, a deadlock, a serialization failure, a
// shutdown and [RetryAfter] cost none. A connection that breaks under the handler
// or the commit costs one from the fifth time in a message's stay in memory.
//
// Where Config.MaxFailingKeys or Config.MaxHeldPerKey leaves no room in
// inbox_aside, the record stays unacknowledged until there is some. Neither cap is
// checked by counting for each message: see limits.go, and the column tally.
