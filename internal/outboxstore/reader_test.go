package outboxstore_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestANewReaderWaitsForADeletionThatDoesNotKnowOfIt(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), testenv.Pool(t)
	name := schema.Name(testenv.Migrated(t, pool))
	store := outboxstore.New(testenv.Pool(t), name)
	_, err := pool.Exec(ctx, name.SQL(`SELECT {schema}.enqueue('shop', 'orders', 'changed', '0', 'k', n::text) FROM generate_series(1, 3) AS n`))
	require.NoError(t, err)
	relay, err := store.Acquire(ctx, "relay", time.Minute, outboxstore.Sighting{})
	require.NoError(t, err)
	at, err := store.Probe(ctx, 0)
	require.NoError(t, err)

	// A lock on a row keeps the deletion under way.
	lock, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer func() { _ = lock.Rollback(ctx) }()
	_, err = lock.Exec(ctx, name.SQL(`SELECT FROM {schema}.outbox WHERE position = 1 FOR UPDATE`))
	require.NoError(t, err)
	waiting := func() (n int) {
		require.NoError(t, pool.QueryRow(ctx, `SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1) > 0`, string(name)).Scan(&n))
		return n
	}
	deleted, registered := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := relay.Lease.DeleteExpired(ctx, outboxstore.Retention{Batch: outboxstore.Limit{Events: 10, Bytes: 1000}}, 0, 2)
		deleted <- err
	}()
	testenv.Eventually(t, "the deletion to wait", func() bool { return waiting() == 1 })
	go func() {
		_, err := store.RegisterReader(ctx, outboxstore.ReaderName{Consumer: "stock"}, "", []string{"orders"}, outboxstore.ReaderPlace{}, outboxstore.Retention{}, at.Server)
		registered <- err
	}()
	testenv.Eventually(t, "the reader to wait", func() bool { return waiting() == 2 || len(registered) > 0 })
	require.Empty(t, registered)

	require.NoError(t, lock.Rollback(ctx))
	require.NoError(t, <-registered)
	oldest, _, err := store.OldestKept(ctx)
	require.NoError(t, err)
	require.EqualValues(t, 3, oldest)
	require.NoError(t, <-deleted)
}
