package outbox_test

import (
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

func TestPortableWhateverTheSessionsSettings(t *testing.T) {
	t.Parallel()
	const text = `é订\'`
	now := outbox.Event{Topic: "t", Type: text, Key: text, BizID: text, ContentType: text, Headers: map[string]string{text: text}, Payload: []byte("\x00\xff\\")}
	delayed, timed := now, now
	delayed.Delay, delayed.Occurrence, timed.DeliverAt = 200*24*time.Hour, text, time.Date(2100, 1, 2, 3, 4, 5, 0, time.UTC)
	for _, mode := range testenv.QueryModes() {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			plain, ctx := newRig(t, ""), t.Context()
			box, err := outbox.New(outbox.Config{Source: text, Schema: plain.schema})
			require.NoError(t, err)
			odd := &rig{t, testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode)), plain.schema, box}
			for _, e := range []outbox.Event{now, delayed, timed} {
				want, err := plain.enqueueFromGo(text, e)
				require.NoError(t, err)
				same := func(id string, err error) {
					require.NoError(t, err)
					require.Equal(t, plain.texts(describeSQL, want), plain.texts(describeSQL, id))
				}
				same(odd.enqueueFromGo(text, e))
				var id string
				odd.inSQLTx(func(tx *sql.Tx) { id, err = box.EnqueueSQL(ctx, tx, e) })
				same(id, err)
			}
			require.Len(t, plain.texts(`SELECT id FROM {s}.outbox_scheduled WHERE due_at = $1`, timed.DeliverAt), 3)
			for _, e := range []outbox.Event{delayed, timed} {
				odd.inTx(func(tx pgx.Tx) {
					inTime, err := box.Cancel(ctx, tx, e)
					require.NoError(t, err)
					require.True(t, inTime)
				})
			}

			// Whatever the season, one of these spans a change of the session's clocks.
			for _, days := range []int{90, 180, 270} {
				odd.texts(fmt.Sprintf(`SELECT {s}.schedule('s', 't', 'x', '', delay => '%d days')`, days))
			}
			require.Equal(t, []string{"2160", "4320", "6480"},
				plain.texts(`SELECT round(extract(epoch FROM due_at - scheduled_at) / 3600)::text FROM {s}.outbox_scheduled ORDER BY seq`))
		})
	}
}

func TestACancelThatFindsNothingWaitsForTheStandby(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	pool := testenv.Connect(t, primary.URL())
	r := &rig{T: t, pool: pool, schema: testenv.Migrated(t, pool)}
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: r.schema})
	require.NoError(t, err)
	standby := testenv.SynchronousStandby(t, primary)
	standby.CutReplication()

	done := make(chan error, 1)
	go func() {
		done <- pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
			_, err := box.Cancel(t.Context(), tx, outbox.Event{Type: "x", BizID: "gone"})
			return err
		})
	}()
	testenv.Eventually(t, "the commit to wait", func() bool {
		require.Empty(t, done)
		return len(r.texts(`SELECT '' FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)) > 0
	})
	standby.RestoreReplication()
	require.NoError(t, <-done)
}
