// Package cursor decides what a reader of an outbox reads next, so that it misses
// no committed event and gets each key's events in order. It does no I/O, reads
// no clock and takes no lock.
//
// # Mark and gaps
//
// The outbox is a log whose positions come from a sequence, and transactions do
// not commit in the order of their positions. Say A takes position 7, B takes 8,
// and B commits first. A reader that remembered only "8" would never see 7. So a
// cursor is a mark, the highest position read, plus the gaps below it: positions
// that were handed out but have not been seen.
//
// One snapshot reads the gaps that have filled and the rows above the mark, in
// position order. If B was enqueued after A committed, B has the higher position
// and no snapshot shows B without A, so that order is each key's order.
//
// # Dropping a gap
//
// A gap whose transaction rolled back never fills. No timeout can tell it from
// the gap of a slow transaction, but transaction ids can. A writer takes its id
// before its position, so an id that the reader takes after seeing a gap is higher
// than the id of the gap's writer. That id is the gap's proof: once every older
// transaction has ended, an empty gap stays empty. Proofs are never stored, so a
// restore into another cluster, whose ids differ, needs no repair.
//
// # Skipping a gap
//
// While any old transaction stays open, no gap can be dropped, and reading them
// all would make each poll slower. But a gap that is empty after its proof was
// taken can fill only when a transaction older than the proof ends. Until then it
// is skippable: reads leave it out. If a read's snapshot shows that such a
// transaction has ended, the read is repeated with the gap.
//
// # A reader's loop
//
//  1. Now and then, if there are [Cursor.Unproved] gaps, take a transaction id
//     and pass it to [Cursor.Prove].
//  2. Read what [Cursor.Next] asks for, on one snapshot.
//  3. Call [Cursor.Check], then [Cursor.Advance]. If that is not ok, throw the
//     events away and read again.
//  4. With a synchronous standby, wait until it has all that the read saw.
//  5. Once the events have been dealt with, store the [Progress].
//
// After any error, start again with [New] from what is stored. [ErrReset] is
// the exception: it says that what is stored is wrong. Package follow has such a loop.
package cursor
