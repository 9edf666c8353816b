package relay

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testenv"
)

func TestAtomicAPromotedStandbyCannotVouchForWhatWasReadFromItsPrimary(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	name := schema.Name(testenv.Migrated(t, testenv.Connect(t, primary.URL())))
	standby := testenv.SynchronousStandby(t, primary)
	db := newDatabase(testenv.Connect(t, standby.FailoverURL(primary.URL())), name)
	readFrom, err := db.readPrimary(t.Context(), func(*pgx.Batch) {})
	require.NoError(t, err)
	require.NoError(t, db.awaitStandby(t.Context(), readFrom))

	require.NoError(t, primary.Crash())
	require.NoError(t, standby.Promote(t.Context()))
	db.pool.Reset()
	require.ErrorIs(t, db.awaitStandby(t.Context(), readFrom), errServerChanged)
}
