package outboxstore_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAtomicAPromotedStandbyCannotVouchForWhatWasReadFromItsPrimary(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	name := schema.Name(testenv.Migrated(t, testenv.Connect(t, primary.URL())))
	standby := testenv.SynchronousStandby(t, primary)
	pool := testenv.Connect(t, standby.FailoverURL(primary.URL()))
	store := outboxstore.New(pool, name)
	a, err := store.Acquire(t.Context(), "relay", time.Minute, outboxstore.Sighting{})
	require.NoError(t, err)
	page, err := a.Lease.Read(t.Context(), a.Cursor.Next(), outboxstore.Limit{}, nil)
	require.NoError(t, err)
	require.NoError(t, store.AwaitStandby(t.Context(), page.Server))
	operator := outboxstore.Operator{DB: operatordb.New(pool, name)}
	started, err := operator.ServerStarted(t.Context())
	require.NoError(t, err)
	require.NoError(t, operator.AwaitStandby(t.Context(), started))

	require.NoError(t, primary.Crash())
	require.NoError(t, standby.Promote(t.Context()))
	pool.Reset()
	require.ErrorIs(t, store.AwaitStandby(t.Context(), page.Server), outboxstore.ErrServerChanged)
	require.ErrorIs(t, operator.AwaitStandby(t.Context(), started), outboxstore.ErrServerChanged)
}
