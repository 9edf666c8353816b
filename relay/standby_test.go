package relay_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// rareRenewals keeps the lease's own writes from noticing a fault first.
var rareRenewals = relay.Config{Lease: 5 * time.Minute}

// pair is a rig on a primary that has a standby.
type pair struct {
	*rig
	primary *stack.Postgres
	standby *stack.Standby
}

func newPair(t *testing.T, startStandby func(testing.TB, *stack.Postgres) *stack.Standby) pair {
	primary := testenv.OwnPostgres(t)
	r := newRigOn(t, primary.URL())
	standby := startStandby(t, primary)
	r.pool = testenv.Connect(t, standby.FailoverURL(primary.URL()))
	return pair{r, primary, standby}
}

// commitLocally leaves what a cancelled wait does: a visible commit that the standby lacks.
func (p pair) commitLocally(statement string) {
	p.exec("BEGIN; SET LOCAL synchronous_commit = local; " + statement + "; COMMIT")
}

// cancelWait waits until a commit waits for the standby, and cancels that wait.
func (p pair) cancelWait() {
	testenv.Eventually(p.T, "a commit to wait", func() bool {
		return p.count("pg_stat_activity WHERE CASE WHEN wait_event = 'SyncRep' THEN pg_cancel_backend(pid) END") > 0
	})
}

func (p pair) failOver() {
	require.NoError(p, p.primary.Crash())
	require.NoError(p, p.standby.Promote(p.Context()))
	p.pool.Reset()
}

func TestAtomicNothingIsPublishedThatTheSynchronousStandbyLacks(t *testing.T) {
	t.Parallel()
	p := newPair(t, testenv.SynchronousStandby)
	rl := p.startWith(p.pool, p.out, rareRenewals)
	p.commit("a1")
	p.awaitStored()

	p.standby.CutReplication()
	p.commitLocally("SELECT {s}.enqueue('s', 't', 'x', 'a2')")
	p.cancelWait()
	p.await("a1")
	p.awaitUnready(rl, "synchronous standby")

	p.failOver()
	p.commit("a3")
	p.await("a1", "a3")
	require.Zero(t, p.count("{s}.outbox_rewind"))
}

func TestOrderedWhenADiscardHasNotReachedTheSynchronousStandby(t *testing.T) {
	t.Parallel()
	p := newPair(t, testenv.SynchronousStandby)
	p.out.failWith(rejecting("a1"))
	p.startWith(p.pool, p.out, rareRenewals)
	p.commit("a1", "a2")
	p.awaitStored()

	p.standby.CutReplication()
	p.commitLocally("DELETE FROM " + parked)
	p.cancelWait()
	require.Empty(t, p.out.all())

	p.failOver()
	p.out.failWith(nil)
	p.exec(retryAll)
	p.await("a1", "a2")
}

func TestLeavesAPrimaryThatHasTurnedReadOnly(t *testing.T) {
	t.Parallel()
	p := newPair(t, testenv.Standby)
	// Losing these connections one failure at a time would take too long.
	pool := testenv.Connect(t, p.pool.Config().ConnString()+"&pool_max_conns=30")
	conns := make([]*pgxpool.Conn, 30)
	for i := range conns {
		var err error
		conns[i], err = pool.Acquire(t.Context())
		require.NoError(t, err)
	}
	for _, conn := range conns {
		conn.Release()
	}
	p.startWith(pool, p.out, rareRenewals)
	p.commit("a1")
	p.awaitStored()

	require.NoError(t, p.standby.CatchUp(t.Context()))
	require.NoError(t, p.primary.Set(t.Context(), "default_transaction_read_only", "on"))
	require.NoError(t, p.standby.Promote(t.Context()))
	p.pool.Reset()
	p.commit("a2")
	// The relay renews its lease only after 50 s, so it must find out by other means.
	require.Eventually(t, func() bool { return len(p.out.all()) == 2 }, 10*time.Second, 20*time.Millisecond)
	require.Zero(t, p.count("{s}.outbox_rewind"))
}

func TestCompleteWhenAPolicyHidesARow(t *testing.T) {
	t.Parallel()
	r := newQuietRig(t)
	rl := r.start()
	r.commit("a1")
	r.awaitStored()
	require.NoError(t, pgx.BeginFunc(t.Context(), r.pool, func(tx pgx.Tx) error {
		r.enqueue(tx, "a2", "a3")
		_, err := tx.Exec(t.Context(), r.sql(`CREATE POLICY hide ON {s}.outbox USING (payload <> 'a2');
			ALTER TABLE {s}.outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`))
		return err
	}))
	r.awaitUnready(rl, "disable row-level security")
	r.await("a1")
	require.Equal(t, 1, r.count("pg_settings WHERE name = 'row_security' AND setting = 'on'"), "the pool's other users keep their policies")

	r.exec("ALTER TABLE {s}.outbox DISABLE ROW LEVEL SECURITY")
	r.await("a1", "a2", "a3")
}

func TestPortableWhateverTheSessionsSettings(t *testing.T) {
	t.Parallel()
	for _, mode := range testenv.QueryModes() {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.out.failWith(rejecting("é订\\1"))
			rl := r.startWith(testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode)), r.out, relay.Config{Name: "é订"})
			late := r.begin()
			r.enqueue(late, "\x00\xff1")
			r.commit("é订\\1", "é订\\2")
			r.commitEvents(delayed("c1", time.Microsecond))
			r.await("c1")
			require.NoError(t, late.Commit(t.Context()))
			r.awaitCount(2, "{s}.outbox_aside JOIN {s}.outbox USING (position, key)")
			r.out.failWith(nil)
			r.exec(retryAll)
			r.await("é订\\1", "é订\\2", "c1", "\x00\xff1")

			for _, m := range r.out.all() {
				require.Equal(t, named("t", string(m.Payload)).Key, m.Metadata["ce_partitionkey"])
				require.Equal(t, 1, r.count("{s}.outbox WHERE id = '"+m.UUID+"' AND created_at = '"+m.Metadata["ce_time"]+"'"))
			}
			require.NotContains(t, rl.logs.String(), "not publishing")
		})
	}
}
