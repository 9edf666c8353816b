// Package relay moves committed events from the outbox to a broker, through any
// Watermill publisher. Each event arrives at least once, and the first arrivals
// of one topic and key are in order.
//
// # Lease
//
// One relay is active per outbox; the others stand by. The lease is a row,
// timed by the database's clock, and each time it is taken a new term begins.
// Every write of a relay names its term, so one that was frozen past its lease
// changes nothing and stands down. It may still send what it had read, which
// makes duplicates but no disorder. A database error also ends the term: the
// next one starts from what is stored, the only authority.
//
// # Cursor
//
// The outbox is a log whose positions come from a sequence, so transactions
// commit out of position order. The cursor is a mark, the highest position
// read, plus the gaps below it: positions handed out but not yet seen.
//
// One snapshot reads the gaps that have filled and the rows above the mark, in
// position order. If B was enqueued after A committed, B has the higher position
// and no snapshot shows B without A, so that order is each key's order. A read
// that reaches its limit says nothing about higher positions.
//
// A gap is dropped on proof alone. A writer takes its transaction id before its
// position, so an id that the relay takes after seeing a gap is higher than the
// id of whoever owns it. That id is the gap's proof: once every older
// transaction has ended, an empty gap stays empty. Proofs are never stored,
// so a restore into another cluster needs no repair.
//
// Under a long transaction gaps cannot be dropped, and reading them all would
// make each poll slower. A gap found empty after its proof is quiet: it can fill
// only when a transaction older than the proof ends. Polls leave quiet gaps out,
// and are repeated with them if their snapshot shows such an end.
//
// # When the database changes under the relay
//
// With a synchronous standby, a row can be visible that a failover would lose.
// So between reading events and sending them, the relay waits until the standby
// has all that the read saw.
//
// Each read checks that the term is still this relay's, that the sequence is not
// below the mark, and that the mark's row is the one that was read. If not, the
// database may have been rewound, and the stored cursor with it: a new term starts
// from that. If the stored cursor fails the check too, the sequence was reset, and
// the relay stays unready until [Repair] has run. A mark that is stored needs no
// row, so others may delete published events.
//
// Every relay, active or not, remembers the last event that it saw at the mark.
// If a rewind takes that away, it says so in the log and in outbox_rewind.
//
// # Lanes
//
// Each topic has a lane, which sends an event only when all earlier ones of its
// key are acknowledged or precede it in one batch. The stored cursor passes an
// event once it is acknowledged or set aside in the table outbox_aside:
//
//   - An event that the broker rejects is set aside as parked.
//   - Events of an unavailable topic, and events that keep failing, are set
//     aside as pending, so that they fill no memory and block nothing else.
//   - So are the events of a topic whose publisher is slow to answer, once they
//     keep the relay from reading. The answer still counts when it comes.
//   - An event whose key has anything set aside goes behind it. Behind a parked
//     event it is held.
//
// The lane alone adds to its topic's rows, and sends them in passes: with
// back-off while some fail, and when an operator has retried or discarded a
// parked one.
package relay
