// Package outboxreader is inbox.FromOutbox: it follows an outbox for one consumer,
// with the relay's cursor (packages cursor and follow) and no broker.
//
// # The cursor is kept twice
//
// The cursor and its lease are in the consumer's database, in inbox_cursor. One instance
// of the consumer holds the lease for a term, and the others stand by. The stored cursor
// passes an event once the inbox has finished it. Any error ends the term, and the
// next one starts from what is stored.
//
// After each checkpoint the reader also reports its place to the outbox's database, in
// outbox_reader. Retention waits for that report, and status shows it.
//
// # When a database goes back
//
// If the consumer's goes back, the cursor goes back with the claims. Each claim and
// each checkpoint checks the database's epoch, so the term ends, and the next reads the
// lost events again. Where both are one database, that is all there is to it.
//
// If only the outbox's goes back, the cursor is ahead of it. Say the mark is 9 and the
// outbox goes back to 5: new events take 6 to 9 again. The event at the mark gives that
// away, by being missing or another one. The report has gone back with the outbox, so
// it says where the two histories still agree, and the next term starts there. After a
// reset of the sequence the report does not fit either, and it starts at the beginning.
// Reading an event twice does no harm. start.go has these rules.
//
// A sequence that was reset may also have filled holes behind the cursor, and have passed
// the mark again. So a term runs the relay's audit before its first read and before each
// cleanup (audit.go). If that finds an event, the next term starts at the beginning too.
//
// # Being overtaken
//
// A relay of the first release deletes events without waiting for readers. To the
// cursor a deleted event looks like one that rolled back: a gap that never fills. But
// retention deletes from the old end, and today's leaves a row at each reader's place.
// So a gap with no row below it is reported as skipped events, before the cursor
// passes it. Positions below the one at which the consumer began do not count.
//
// # Standing in for the relay
//
// While no relay is active, readers release scheduled events. Where none has ever run,
// they clean up too (chores.go).
package outboxreader
