// Package inboxstore holds all SQL for the inbox's tables, as operations with
// names: a [Consumer]'s and an [Operator]'s. It decides nothing. Package inbox
// explains the protocol, and package place holds the SQL for a source's places.
//
// Identities, topics and keys are given in their stored form (see package
// identity), except in a [Message]. An operation that takes a *pgx.Batch only
// adds itself to that round trip, and has filled in its results once the round
// trip is done.
//
// The Operator's methods are in operator*.go, and the names of their statements
// begin with "op". They run through package operatordb.
package inboxstore
