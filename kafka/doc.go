// Package kafka connects the relay and the inbox to Apache Kafka. One [Config]
// serves the [Publisher], the [Source], the topic helpers and watermill-kafka's
// own clients.
package kafka

// The rest is for those who change the package, and is left out of its documentation.
//
// # Publishing in order
//
// A producer that pipelines lets later records overtake one that was refused.
// So the Publisher keeps one record batch in flight per partition, which the
// broker stores whole or not at all, and sends the next only once all in-sync
// replicas have it. A failure that may pass stops the partition for that call.
// A refusal of the batch's contents halves the batch until one event is refused
// alone: that event is rejected, the rest of its key is withheld, and other
// keys go on. If it was too large, so are the call's other events for that
// partition that are no smaller, and they are rejected unsent. A lost reply makes
// a duplicate, never a change in the order of first occurrences.
//
// A call returns when all its brokers have answered. So that a silent one holds up
// no other, the relay asks for a topic's partitions, and makes a call for each broker.
//
// # Acknowledging last
//
// The Source keeps each partition's unfinished records in offset order. Its
// position is the point before the oldest of them, so it never passes a record
// that is not done, whatever holes compaction and transactions leave. A record
// that is given up stays unfinished, and the partition is read again from there.
//
// # Healing
//
// Every second a checkpoint saves each position as the group's offset in Kafka,
// and as a place in the consumer's database. The place is written after the
// claims that it covers, so a database that goes back never keeps a place and
// loses those claims. Reading starts at the earlier of the two, unless the
// commit's metadata shows that someone else has set the group's offset.
//
// A pool reconnects unnoticed, so a place only holds in the epoch in which it was
// read: a number that changes whenever the database may have gone back. Say b and
// c are applied in epoch 1, and a failover to epoch 2 loses them.
//
//   - The next record, d, was delivered under epoch 1. Its claim compares epochs
//     in its own transaction, and rolls back. So d cannot overtake b.
//   - A checkpoint for the point after c may be on its way. It compares epochs
//     too, and changes nothing. So the place stays before b.
//   - If there is no d, the next checkpoint finds the new epoch by itself.
//
// In each case the partition's reader ends, which drops all that it has buffered.
// Another reads the place in epoch 2, and delivers b, c and d.
//
// A reader that starts also marks the place as its own. A member that was frozen
// through a rebalance therefore cannot overwrite it, not even after a reset.
//
// # A log that changes
//
// A position carries the topic's ID and the leader epoch of the record before it.
// An offset that came without one, as from a reset, gets the current leader's.
// Before a reader starts, both are checked against the partition's leader, as are
// the log's two ends. What is lost is written to inbox_skipped in the transaction
// that moves the place past it. A running reader that finds its offset gone
// finishes what it holds and ends, so that the next one makes the same checks.
