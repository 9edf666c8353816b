package outboxstore

import (
	"context"
	"time"
)

const awaitPositionSQL = `
	SELECT cardinality({schema}.outbox_await_position(ARRAY['{schema}.outbox_position'::regclass], ARRAY[$1::bigint],
		$2::bigint * interval '1 microsecond', $3::bigint * interval '1 microsecond')) > 0`

// AwaitPosition reports whether the sequence has moved on from the position seen.
// It waits for that inside PostgreSQL for up to timeout, looking after each nap.
//
// It may give up sooner. In particular it only looks once if it would otherwise
// keep the pool's last connection, which the application may need.
func (s *Store) AwaitPosition(ctx context.Context, seen int64, nap, timeout time.Duration) (moved bool, err error) {
	if stat := s.pool.Stat(); stat.MaxConns()-stat.AcquiredConns() < 2 {
		timeout = 0
	}
	ctx, cancel := context.WithTimeout(ctx, timeout+statementTimeout)
	defer cancel()
	err = s.pool.QueryRow(ctx, s.awaitPosition, seen, nap.Microseconds(), timeout.Microseconds()).Scan(&moved)
	return moved, s.schema.Explain(err)
}
