// Package outboxstore holds all SQL for the outbox's tables, as operations with
// names. Package relay explains the protocol, and package cursor how the log is read.
//
// Each kind of caller has its own way in:
//
//   - A [Producer] writes events, in a transaction that belongs to its caller.
//   - A [Store] is for whoever reads the outbox. It grants the [Lease], whose
//     operations take effect only while no other relay has taken over. A consumer
//     that reads the outbox itself gets a [Reader] from it instead.
//   - An [Operator] is for status and for an operator's commands. Its methods are in
//     operator*.go, and the names of their statements begin with "op".
package outboxstore
