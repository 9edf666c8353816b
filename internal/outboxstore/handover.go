package outboxstore

import (
	"context"
	"time"
)

const askSQL = `
	UPDATE {schema}.outbox_cursor SET wanted_by = $1, wanted_until = clock_timestamp() + make_interval(secs => $2)
	WHERE term = $3 AND (wanted_until BETWEEN clock_timestamp() AND clock_timestamp() + interval '1 minute') IS NOT TRUE`

// Ask asks the relay that is in a term to hand the lease to holder, unless another
// has asked already. The request lapses after a while.
func (s *Store) Ask(ctx context.Context, holder string, term int64, while time.Duration) error {
	_, err := s.change(ctx, askSQL, holder, while.Seconds(), term)
	return err
}

const handOverSQL = `
	UPDATE {schema}.outbox_cursor
	SET holder = $3, term = term + 1, lease_until = clock_timestamp() + make_interval(secs => $4), wanted_by = NULL, wanted_until = NULL
	WHERE holder = $1 AND term = $2`

// HandOver ends the term, if it still lasts, and keeps the lease for another holder to acquire.
func (l *Lease) HandOver(ctx context.Context, to string) error {
	_, err := l.store.change(ctx, handOverSQL, l.holder, l.Term, to, l.duration.Seconds())
	return err
}

// Fits reports whether a look shows the cursor as this lease last stored it, on the
// server that granted it. Call it where Checkpoint is called.
func (l *Lease) Fits(look Look) bool {
	return look.Term == l.Term && look.Holder == l.holder && look.Revision == l.Revision && look.Server.Started == l.server
}
