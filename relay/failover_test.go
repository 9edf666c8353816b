package relay_test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

func TestStandbyTakesOverAfterACleanStopWithoutWaitingForTheLease(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	long := relay.Config{Lease: 5 * time.Minute}
	active := r.startWith(r.pool, r.out, long)
	testenv.Eventually(t, "the lease", active.Active)
	standby := r.startWith(r.pool, r.out, long)
	r.awaitReady(standby)
	r.commit("a1")
	r.await("a1")
	require.False(t, standby.Active())

	active.stop()
	r.commit("a2")
	r.await("a1", "a2")
	require.Len(t, r.out.all(), 2)
}

func TestOrderedWhenARelayComesBackAfterItsLease(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	url, proxy := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	entered, thaw := make(chan struct{}, 9), make(chan struct{})
	frozenOut := &recorder{}
	frozenOut.failWith(func(string, string) error { entered <- struct{}{}; <-thaw; return relay.ErrRejected })
	frozen := r.startWith(testenv.Connect(t, url), frozenOut, relay.Config{Lease: time.Second})
	r.commit("a1", "a2")
	<-entered
	// The lease passes to another relay without the first one's noticing.
	r.exec("UPDATE {s}.outbox_cursor SET holder = 'elsewhere', term = term + 1, lease_until = now() + interval '1 minute'")
	close(thaw)
	testenv.Eventually(t, "it to stand down", func() bool { return frozen.logs.Count("standing down") > 0 })
	require.False(t, frozen.Active())
	require.Zero(t, r.count(anyAside))
	require.Equal(t, 1, r.count("{s}.outbox_cursor WHERE mark = 0"))

	proxy.Down()
	r.exec("UPDATE {s}.outbox_cursor SET lease_until = now()")
	r.start()
	r.commit("a3")
	r.await("a1", "a2", "a3")
}

func TestARelayThatLostItsLeaseNeitherReleasesNorDeletes(t *testing.T) {
	t.Parallel()
	for table, makeDue := range map[string]string{
		"outbox_scheduled": "UPDATE {s}.outbox_scheduled SET due_at = now()",
		"outbox":           "UPDATE {s}.outbox_published SET published_at = now() - interval '1 hour'",
	} {
		t.Run(table, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			rl := r.start()
			r.commitEvents(named("t", "a1"), delayed("a2", time.Hour))
			r.awaitStored()
			rl.stop()
			r.exec("UPDATE {s}.outbox_published SET published_at = now() + interval '1 hour'")
			cfg := rareRenewals
			if table == "outbox" {
				cfg.Retention = time.Second
			}
			rl = r.startWith(r.pool, r.out, cfg)
			testenv.Eventually(t, "the lease", rl.Active)

			// Until the takeover commits, the relay reads that the term is still its own.
			takeover := r.begin()
			_, err := takeover.Exec(t.Context(), r.sql(
				"UPDATE {s}.outbox_cursor SET holder = 'elsewhere', term = term + 1, lease_until = now() + interval '5 minutes'"))
			require.NoError(t, err)
			r.exec(makeDue)
			kept := "{s}." + table + " WHERE payload <> ''"
			testenv.Eventually(t, "the relay to wait for the takeover", func() bool {
				require.Equal(t, 1, r.count(kept))
				return r.count(fmt.Sprintf("pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))", takeover.Conn().PgConn().PID())) > 0
			})
			require.NoError(t, takeover.Commit(t.Context()))
			testenv.Eventually(t, "it to stand down", func() bool { return rl.logs.Count("standing down") > 0 })
			rl.stop()
			require.Equal(t, 1, r.count(kept))
		})
	}
}

func TestCursorIsStoredOnlyOverTheOneThatWasLoaded(t *testing.T) {
	t.Parallel()
	for _, column := range []string{"term", "revision"} {
		t.Run(column, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			rl := r.start()
			testenv.Eventually(t, "the lease", rl.Active)
			r.exec("UPDATE {s}.outbox_cursor SET " + column + " = " + column + " + 1000")
			testenv.Eventually(t, "it to stand down", func() bool { return rl.logs.Count("standing down") > 0 })
			r.commit("a1")
			r.await("a1")
		})
	}
}

func TestLeaseWrittenByAClockThatWasAheadIsTaken(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec("UPDATE {s}.outbox_cursor SET holder = 'gone', lease_until = now() + interval '1 hour'")
	r.commit("a1", "a2", "a3")
	r.exec("UPDATE {s}.outbox SET created_at = created_at - position * interval '1 hour'")
	r.startWith(testenv.Connect(t, testenv.DatabaseURL(t)+"&timezone=Pacific/Auckland"), r.out, relay.Config{})
	r.await("a1", "a2", "a3")
}

func TestRecoversFromADatabaseThatIsDownOrSilent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	url, proxy := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t)+"&pool_max_conns=2")
	pool := testenv.Connect(t, url)
	t.Cleanup(proxy.Cut)
	proxy.Down()
	rl := r.startWith(pool, r.out, relay.Config{})
	r.awaitUnready(rl, "failed to connect")
	r.commit("a1")
	proxy.Restore()
	r.await("a1")
	r.awaitReady(rl)

	proxy.Blackhole()
	r.commit("a2")
	r.awaitUnready(rl, "deadline")
	proxy.Restore()
	r.await("a1", "a2")
	r.awaitReady(rl)
	require.LessOrEqual(t, rl.logs.Count("level=ERROR"), 3)
}

func TestPortableBehindPgBouncer(t *testing.T) {
	t.Parallel()
	bouncer := testenv.PgBouncer(t, testenv.Database(t))
	for _, mode := range []string{"exec", "cache_describe", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRigOn(t, bouncer+"&default_query_exec_mode="+mode)
			r.out.failWith(rejecting("a1"))
			brief := relay.Config{Retention: time.Second, Archive: true}
			one, other := r.startWith(r.pool, r.out, brief), r.startWith(r.pool, r.out, brief)
			late := r.begin()
			r.enqueue(late, "\x00\xff'\\1")
			r.commit("a1", "a2", "b1")
			r.await("b1")
			require.NoError(t, late.Commit(t.Context()))
			soon := named("t", "c1")
			soon.Delay = time.Millisecond
			r.commitEvents(soon)

			r.awaitCount(1, parked)
			r.out.failWith(nil)
			r.exec(retryAll)
			r.await("\x00\xff'\\1", "a1", "a2", "b1", "c1")
			r.awaitCount(5, "{s}.outbox_archive")
			require.NotEqual(t, one.Active(), other.Active())
			require.NotContains(t, one.logs.String()+other.logs.String(), "not publishing")
		})
	}
}

func TestPortableAcrossADumpAndRestore(t *testing.T) {
	t.Parallel()
	old, fresh := testenv.OwnPostgres(t), testenv.OwnPostgres(t)
	r := newRigOn(t, old.URL())
	for range 2000 { // The old cluster's transaction ids are far ahead.
		r.exec("SELECT pg_current_xact_id()")
	}
	rl := r.start()
	late := r.begin()
	r.enqueue(late, "a1")
	r.commit("b1")
	r.awaitCount(1, "{s}.outbox_gap")
	rl.stop()
	require.NoError(t, late.Commit(t.Context()))
	r.commit("a2", "b2")

	dump := runClient(t, old, "pg_dump", "", "--no-owner", "--schema", r.schema, old.URL())
	runClient(t, fresh, "psql", dump, "--set", "ON_ERROR_STOP=1", fresh.URL())
	r.pool = testenv.Connect(t, fresh.URL())
	r.commit("a3", "b3")
	r.start()
	r.await("a1", "a2", "a3", "b1", "b2", "b3")
	r.awaitCount(0, "{s}.outbox_gap")
}

func runClient(t *testing.T, server *stack.Postgres, program, input string, args ...string) string {
	t.Helper()
	path := testenv.PostgresProgram(t, server, program)
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), path, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	output, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(output)
}

func TestCompleteWhenTheDatabaseIsRewoundUnderTheRelay(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.start()
	r.commit("a1")
	r.awaitStored()
	r.exec("CREATE TABLE {s}.earlier AS TABLE {s}.outbox_cursor")
	r.commit("b1", "b2")
	r.awaitStored()

	// As a lagging replica would look, with new events at the old positions.
	tx := r.begin()
	_, err := tx.Exec(t.Context(), r.sql(`
		UPDATE {s}.outbox_cursor AS c SET (revision, mark, mark_id, newest) = (SELECT revision, mark, mark_id, newest FROM {s}.earlier);
		DELETE FROM {s}.outbox WHERE position > 1;
		ALTER SEQUENCE {s}.outbox_position RESTART 2`))
	require.NoError(t, err)
	r.enqueue(tx, "c1", "c2", "c3")
	require.NoError(t, tx.Commit(t.Context()))
	r.await("a1", "b1", "b2", "c1", "c2", "c3")
	require.Equal(t, 1, r.count("{s}.outbox_rewind WHERE read_up_to = 3 AND rewound_to = 1"))
}

func TestCompleteAfterAResetOnceRepaired(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		damage  string
		running bool
	}{
		"sequence reset":        {"SELECT setval('{s}.outbox_position', 1, false)", true},
		"table emptied":         {"TRUNCATE {s}.outbox RESTART IDENTITY", true},
		"reset passes the mark": {"SELECT setval('{s}.outbox_position', 1, false)", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.exec("SELECT setval('{s}.outbox_position', 100)")
			r.exec("UPDATE {s}.outbox_cursor SET mark = 100") // As after a cleanup.
			rl := r.start()
			r.commit("a1")
			r.awaitStored()
			moved, err := relay.Repair(t.Context(), r.pool, r.schema)
			require.NoError(t, err)
			require.Zero(t, moved)
			if !c.running {
				rl.stop()
			}

			r.exec(c.damage)
			r.commit("a2", "a3")
			if !c.running {
				r.exec("SELECT setval('{s}.outbox_position', 200)")
			}
			r.commit("a4")
			if !c.running {
				rl = r.start()
			}
			r.awaitUnready(rl, "run `relay repair`")
			r.await("a1")

			moved, err = relay.Repair(t.Context(), r.pool, r.schema)
			require.NoError(t, err)
			require.EqualValues(t, 3, moved)
			r.commit("a5")
			r.await("a1", "a2", "a3", "a4", "a5")
			r.awaitReady(rl)
		})
	}
}

func TestRefusalsNameTheFix(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	_, err := relay.New(pool, &recorder{}, relay.Config{Lease: time.Millisecond})
	require.ErrorContains(t, err, "Config.Lease")
	_, err = relay.New(pool, nil, relay.Config{})
	require.ErrorContains(t, err, "publisher")

	name := testenv.Schema(t)
	rl, err := relay.New(pool, &recorder{}, relay.Config{Schema: name})
	require.NoError(t, err)
	require.Error(t, rl.Ready())
	require.ErrorContains(t, rl.Run(t.Context()), "run `relay migrate --schema "+name+"`")
}

func TestContainedStoppedRelayFailsNoBusinessTransaction(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// Whatever a relay could be holding, enqueuing does not wait for it.
	_, err := r.begin().Exec(t.Context(), r.sql("LOCK {s}.outbox_cursor, {s}.outbox_gap, {s}.outbox_aside, {s}.outbox_published"))
	require.NoError(t, err)
	r.commitEvents(named("t", "a1"), outbox.Event{Topic: "t", Type: "x", Delay: time.Hour})
	require.Equal(t, 1, r.count("{s}.outbox"))
}
