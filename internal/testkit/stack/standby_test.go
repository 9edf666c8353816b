package stack_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestStandbyTakesOverWithWhatReachedIt(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	primary := testenv.OwnPostgres(t)
	standby := testenv.SynchronousStandby(t, primary)
	url := standby.FailoverURL(primary.URL())
	pool := testenv.Connect(t, url)
	const letters = "SELECT string_agg(letter, ' ' ORDER BY letter) FROM letters"
	_, err := pool.Exec(ctx, "CREATE TABLE letters AS SELECT 'a' AS letter")
	require.NoError(t, err)

	require.NoError(t, standby.Stop())
	committed := make(chan error, 1)
	go func() {
		_, err := pool.Exec(ctx, "INSERT INTO letters VALUES ('b')")
		committed <- err
	}()
	testenv.Eventually(t, "the commit to wait for the standby", func() bool {
		var waiting bool
		require.NoError(t, pool.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')").Scan(&waiting))
		return waiting
	})
	require.NoError(t, standby.Start(ctx))
	require.NoError(t, <-committed)
	require.NoError(t, standby.CatchUp(ctx))
	require.Equal(t, "a b", query(t, standby.URL(), letters))

	require.NoError(t, standby.SetSynchronous(ctx, false))
	standby.CutReplication()
	_, err = pool.Exec(ctx, "INSERT INTO letters VALUES ('c')")
	require.NoError(t, err)
	require.NoError(t, primary.Crash())
	require.NoError(t, standby.Promote(ctx))
	require.Equal(t, "d", query(t, url, "INSERT INTO letters VALUES ('d') RETURNING letter"))
	require.Equal(t, "a b d", query(t, url, letters))

	backup := testenv.Standby(t, standby.Postgres)
	require.NoError(t, backup.Stop())
	require.Equal(t, "e", query(t, url, "INSERT INTO letters VALUES ('e') RETURNING letter"))
	require.NoError(t, backup.StartAlone(ctx))
	require.Equal(t, "f", query(t, backup.URL(), "INSERT INTO letters VALUES ('f') RETURNING letter"))
	require.Equal(t, "a b d f", query(t, backup.URL(), letters))
}
