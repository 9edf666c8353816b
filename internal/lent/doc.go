// Package lent lends a transaction to a handler, who may use it but not end it,
// and takes the connection back as it was.
//
// # A handler's settings
//
// A handler may change its role or a setting, for the transaction or for the
// whole session. Neither may reach pgonce's own statements or the next handler.
// A change is noticed in two ways:
//
//   - by its text: SET, RESET or set_config in a statement that the handler sends;
//   - by its effect, if it is to the role, to search_path, or to a setting that
//     the server reports, such as TimeZone.
//
// A function that changes any other setting goes unnoticed: PostgreSQL has no
// list of custom settings. After the commit, a change for the session is undone
// by RESET ALL. Where that would not give back the connection as it was, the
// connection is closed. A rollback undoes every change by itself.
//
// # Fewer round trips
//
// A handler can queue statements (queue.go). They are sent together, before the
// next statement that is not queued, or else before the commit.
//
// A loan can hand its connection straight to the next one (chain.go), whose
// opening statements then travel in the same write as the commit. The server
// answers the two apart, so the commit's result is known first.
package lent
