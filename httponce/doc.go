// Package httponce is net/http middleware that makes a request take effect
// once, by an Idempotency-Key header or by a form's one-time token. The claim on
// the key, the handler's writes, its outbox events and its response commit in
// one PostgreSQL transaction, and only then is the response sent.
//
// # Claiming
//
// The transaction first tries an advisory lock on the key, which ends with it,
// and then inserts the claim. The lock only saves a second request from waiting
// on the claim's unique index, which is the authority. A request that claims
// nothing gets the stored response, or 409 if there is none yet. No "in
// progress" is ever committed, so a crash leaves nothing to repair.
//
// # What commits
//
// The handler's status decides. A 5xx, 408, 425 or 429 rolls back, as does a
// gRPC status other than OK, a call of [Rollback], a panic or the end of the
// request's context, and the key stays free. Any other status commits and is
// stored. After a failed SQL statement nothing can commit: a 4xx is then sent but
// not stored, and a success becomes a 500.
package httponce
