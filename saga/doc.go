// Package saga runs business processes that span services, with deadlines and
// compensation. A saga is a row of typed state. Its steps are an inbox's handlers,
// and its deadlines are scheduled events, so nothing more has to run.
//
// # A saga's life
//
//	an early event         the start            Finish or Fail
//	--------------> unstarted -------> running ----------------> completed, failed
//	                                    ^   |                       | Options.Retention
//	            an event, a deadline    +---+                       v
//	                                                             expired
package saga

// The rest is for those who change the package, and is left out of its documentation.
//
// What a message means for a saga depends on its status alone. One function,
// decide, has that table.
//
// # One step at a time
//
// A step locks its saga's row, and holds it until the message's claim commits.
// Where there is no row yet, it inserts one, and a second step waits on that insert.
// So steps never overlap, whichever topics and instances bring their events.
//
// # An event before the start
//
// Topics have no order among them, so a reply can overtake the start. To fail it
// and retry would hold its key, and the start may be behind it on that very key.
// So the event is stored in the saga's row and acknowledged. Its step runs right
// after the start's, in the same transaction. If no start comes, the saga shows as stuck.
//
// # A deadline that races the reply
//
// Clearing a deadline cancels its scheduled event, but that may have been sent
// already. So the row has the occurrence of each deadline that is set, and an event
// with any other does nothing. Whichever of the two locks the row first has won.
//
// The occurrence is random. Were it derived from the step's message, then after a
// failover that loses the step, the old event could arrive before the step has run
// again. It would do nothing, and the new event would then be its duplicate.
//
// # The identity of what a saga sends
//
// A handler's events are derived from its message, but that will not do here. Say
// that a saga charges once it has replies A and B, and B comes last. A failover loses
// both steps after the charge has gone out, and now A comes last. Derived from A, the
// charge would be a new one. Likewise a deadline that is set again is a new message.
//
// So an event is derived from the saga, its start, and how many events like it the
// saga has made, which the row counts. An early event's step counts when it runs, and
// a compensation when it is registered. A refund is thus the same event whether it was
// a compensation or, the second time, comes from OnLate.
//
// # After retention
//
// An expired saga loses its data, but keeps its row for as long as the inbox keeps
// claims, and an event that finds such a row is parked. Once the row has gone too, so
// have the claims of its time, and the inbox parks any event that is as old.
