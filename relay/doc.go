// Package relay moves committed events from the outbox to a broker, through any
// Watermill publisher. Each event arrives at least once, and the first arrivals
// of one topic and key are in order.
package relay

// The rest is for those who change the package, and is left out of its documentation.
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
// The active relay keeps a report in outbox_report: the brokers, topics and
// partitions that it cannot publish to. With a [ClusterPublisher], a standby that
// finds brokers there pings them all itself. If it reaches more than the active
// relay for 6 s on end, it begins a new term without waiting for the lease. Nobody
// gives the lease up, so it stays where it is in an outage that all relays share.
//
// # Cursor
//
// The outbox is a log whose positions come from a sequence, so transactions
// commit out of position order. The cursor is a mark, the highest position
// read, plus the gaps below it: positions handed out but not yet seen. A gap is
// dropped only once every transaction that could fill it has ended. Package
// internal/cursor has the rules.
//
// The reader polls the log and hands each event to its topic's sender. The window
// bounds the events between the two. The checkpointer stores the cursor as far as
// the senders have finished, and renews the lease with the same write.
//
// # When the reader reads
//
// With a backlog it reads on at once. Otherwise it reads when the broker has answered
// for the last events, and then ever less often while it finds none. Between reads it
// waits inside PostgreSQL for the sequence to move. That happens before the writer
// commits, so it also polls while any position is handed out but not seen (wait.go).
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
// row, so others may delete published events. A sequence may also have been reset and
// have passed the mark again while no relay looked. So each term begins with an audit
// for new events below the mark, in statements whose cost does not grow with the outbox.
//
// Every relay, active or not, remembers the last event that it saw at the mark.
// If a rewind takes that away, it says so in the log and in outbox_rewind.
//
// # Senders
//
// Each topic has a sender, and each of its partitions a lane there. Without a
// ClusterPublisher, the whole topic is one lane. A key stays in its lane, and a lane
// is in one call at a time. So an event is published only when all earlier ones of
// its key are acknowledged or precede it in one batch.
//
// The lanes of one broker share a call, and no broker's call waits for another's.
// A lane whose partition is unavailable leaves the shared call until it works again.
//
// The stored cursor passes an event once it is acknowledged or set aside in the
// table outbox_aside:
//
//   - An event that the broker rejects is set aside as parked.
//   - Events of an unavailable topic, and events that keep failing, are set
//     aside as pending, so that they fill no memory and block nothing else.
//   - So are the events that wait for a slow call, once the window is half full.
//     The answer still counts when it comes.
//   - An event whose key has anything set aside goes behind it. Behind a parked
//     event it is held. The sender remembers a few hundred such keys. With more,
//     it asks the table about the keys of each batch.
//
// While a relay is active, only the sender adds to its topic's rows. Each lane sends
// its own in passes, each a walk from its first pending row to the newest, with back-off
// while some fail. While the whole lane is unavailable, its pass stays at one row and
// tries only that. Parked and held rows need no pass until an operator retries or
// discards one, which a trigger notes in outbox_unparked. That pass, like a new lane's,
// begins at the topic's oldest row. An operator who parks an event ends the term, so
// that the senders start from what is stored.
//
// # The rest of a term
//
// The active relay also releases scheduled events (scheduled.go) and cleans up
// the outbox (retention.go), no further than the consumers that read it themselves
// have got. It passes the events of excluded topics by, and notes in outbox_left_alone
// where that began and ended, so that they do not count as published.
//
// # Many outboxes
//
// A [Fleet] has a relay for each outbox that it finds, with the lease and the terms
// above. What differs is only when they use the database. Each database has two loops
// for all of its outboxes:
//
//   - The watch waits in one statement for the sequences of all idle readers (fleet_watch.go).
//   - Once a second, a round takes a look at each outbox, 60 to a statement. That renews the
//     leases, and shows who holds each, whether scheduled events are due, and whether the
//     outbox is still the one that was read. The looks replace a term's timers (fleet_cues.go).
//
// In both statements a schema that is locked, dropped or forbidden fails alone, within
// milliseconds. An outbox's own statements take turns at the pool's other connections, and
// keep none while they wait for a lock. The outboxes that are busy divide the limits on
// batches and windows among them.
//
// A fleet takes any lease that is free. If the looks show that another holds at least two
// more than it does, it asks for some, in their cursor rows. The other ends those terms as
// at a shutdown, and passes the leases on (fleet_balance.go). A [Relay] holds one lease, so
// it is never asked.
