package machine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/machine"
)

func TestPortableHistoryNamesARowAlikeFromEverySession(t *testing.T) {
	s := newShop(t)
	s.exec(`CREATE TABLE {schema}.slots (id timestamptz PRIMARY KEY, status text); INSERT INTO {schema}.slots VALUES ('2030-01-02 03:00Z', 'pending')`)
	s.declare(machine.Config{Table: "slots", History: true})
	slot := time.Date(2030, 1, 2, 3, 0, 0, 0, time.UTC)
	for _, mode := range testenv.QueryModes() {
		s.pool = testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode))
		s.expect(slot, "paid", machine.Applied, "pending")
		s.expect(slot, "paid", machine.AlreadyThere, "paid")
		s.expect(slot, "pending", machine.Applied, "paid")
	}
	require.Equal(t, "2030-01-02 03:00:00+00", s.text(`SELECT string_agg(DISTINCT row_id, ' ') FROM {schema}.machine_history`))
}

func TestAMoveThatChangesNothingWaitsForTheSynchronousStandby(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	s := &shop{t: t, pool: testenv.Connect(t, primary.URL()), schema: "shop"}
	s.exec(`CREATE SCHEMA {schema}; CREATE TABLE {schema}.orders AS SELECT generate_series(1, 2) AS id, 'pending' AS status`)
	s.declare(machine.Config{Table: "orders"})
	standby := testenv.SynchronousStandby(t, primary)
	standby.CutReplication()
	s.exec(`BEGIN; SET LOCAL synchronous_commit = local; UPDATE {schema}.orders SET status = 'paid'; COMMIT`)

	var moves errgroup.Group
	var there, refused machine.Result
	moves.Go(func() (err error) { there, err = s.try(1, "paid"); return err })
	moves.Go(func() (err error) { refused, err = s.try(2, "cancelled"); return err })
	testenv.Eventually(t, "both commits to wait", func() bool {
		return s.text(`SELECT count(*)::text FROM pg_stat_activity WHERE wait_event = 'SyncRep'`) == "2"
	})
	standby.RestoreReplication()
	require.NoError(t, moves.Wait())
	require.Equal(t, machine.AlreadyThere, there.Outcome)
	require.Equal(t, machine.NotAllowed, refused.Outcome)
}
