// Package session keeps pgonce's statements correct on any PostgreSQL session:
// whatever its settings, behind a synchronous standby, and across a failover.
//
// # Visible is not yet durable
//
// With a synchronous standby, COMMIT first writes locally and then waits for the
// standby. If that wait is cancelled, as happens when a client times out, the
// transaction stays committed and everyone can see it, although a failover
// would lose it. Two rules follow:
//
//  1. Our own commit counts only if its wait ran to the end. See [Commit].
//  2. Whoever acts on a row that another transaction wrote, such as a claim that
//     makes a message a duplicate, first writes something and commits. The
//     standby receives the log in order, so once it has that commit it has the
//     row too. The SQL function await_standby does the writing. It must
//     run on the server that showed the row: after a failover, a promoted
//     standby would vouch at once for rows that it never got.
package session
