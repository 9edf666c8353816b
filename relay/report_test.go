package relay_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

func (r *rig) awaitStatus(what string, condition func(admin.Status) bool) (s admin.Status) {
	r.Helper()
	operations, err := admin.New(r.pool, admin.Config{Schema: r.schema})
	require.NoError(r, err)
	testenv.Eventually(r.T, "status to show "+what, func() bool {
		s, err = operations.Status(r.Context())
		require.NoError(r, err)
		return condition(s)
	})
	return s
}

func troubles(n int) func(admin.Status) bool {
	return func(s admin.Status) bool { return len(s.RelayTrouble)+s.RelayTroubleOmitted == n }
}

func TestLoudStatusShowsWhatTheRelayCannotPublishTo(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(string, string) error { return errBroken })
	r.start()
	r.commit("a1")
	trouble := r.awaitStatus("the topic", troubles(1)).RelayTrouble[0]
	require.Equal(t, admin.RelayTrouble{Topic: "t", Error: errBroken.Error(), Seconds: trouble.Seconds}, trouble)
	r.out.failWith(nil)
	r.awaitStatus("no trouble", troubles(0))
}

func TestLoudStatusShowsARelayThatDoesNotRenewItsLease(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	rl := r.startWith(r.pool, r.out, relay.Config{Lease: time.Minute})
	r.awaitCount(1, "{s}.outbox_report")
	require.Zero(t, r.awaitStatus("no trouble", troubles(0)).RelayOverdueSeconds)
	rl.stop()
	r.exec("UPDATE {s}.outbox_cursor SET holder = 'frozen', lease_until = now() + interval '45 seconds'")
	r.awaitStatus("the delay", func(s admin.Status) bool { return s.RelayOverdueSeconds >= 5 })

	r.exec("UPDATE {s}.outbox_cursor SET term = term + 1") // As a relay of the first release would.
	require.Zero(t, r.awaitStatus("no trouble", troubles(0)).RelayOverdueSeconds)
}

func TestRelayWithTheFirstReleasesGrantsStillNoticesARetry(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec("REVOKE ALL ON {s}.outbox_report FROM CURRENT_USER; REVOKE SELECT, DELETE ON {s}.outbox_unparked FROM CURRENT_USER")
	r.out.failWith(rejecting("a1"))
	rl := r.start()
	r.commit("a1", "a2")
	r.awaitCount(2, anyAside)
	testenv.Eventually(t, "both grants to be named", func() bool { return rl.logs.Count("grant this role") == 2 })
	r.out.failWith(nil)
	r.exec(retryAll)
	r.await("a1", "a2")
	require.Equal(t, 1, r.count("{s}.outbox_cursor WHERE term = 1"))
}
