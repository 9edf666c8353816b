package outboxstore

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestOnlyALongAuditWaitsForOtherLongOnes(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns=4")
	name, group := schema.Name(testenv.Migrated(t, pool)), NewGroup(pool)
	store := group.Store(name)
	endOther, err := group.Store("other").takeAuditTurn(t.Context())
	require.NoError(t, err)
	audit := func(limit time.Duration) (bool, error) {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		return store.HasSkipped(ctx)
	}
	skipped, err := audit(testenv.Patience)
	require.NoError(t, err)
	require.False(t, skipped)

	// Each event is a step of the search. The last below the mark is skipped, and the
	// one far above it makes the history the smaller part.
	const steps = 4000
	_, err = pool.Exec(t.Context(), name.SQL(`
		INSERT INTO {schema}.outbox (position, id, source, topic, type, key, biz_id, payload, created_at) OVERRIDING SYSTEM VALUE
		SELECT i * $1, i, 'test', 't', 'test', i, i, '', now() - interval '1 hour' * (i < $2)::int
		FROM (SELECT generate_series(1, $2::bigint) UNION ALL SELECT 3 * $2) AS series (i)`), int64(auditStep), int64(steps))
	require.NoError(t, err)
	_, err = pool.Exec(t.Context(), name.SQL(`UPDATE {schema}.outbox_cursor SET mark = $1, newest = now() - interval '30 minutes'`), steps*auditStep)
	require.NoError(t, err)

	_, err = audit(2 * time.Second)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	endOther()
	skipped, err = audit(testenv.Patience)
	require.NoError(t, err)
	require.True(t, skipped)
}
