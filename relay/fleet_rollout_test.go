package relay_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// cutOff is a publisher whose Ping fails until it is mended.
type cutOff struct {
	*recorder
	mended atomic.Bool
	pings  atomic.Int64
}

func (c *cutOff) Ping(context.Context) error {
	if c.pings.Add(1); c.mended.Load() {
		return nil
	}
	return errors.New("no route to the broker")
}

func TestFleetThatIsCutOffAsksForNoOutbox(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 2)
	ts.start(relay.Config{Lease: time.Minute}).awaitActive(t, 2)
	publisher := &cutOff{recorder: ts.out}
	pools := map[string]*pgxpool.Pool{"db": testenv.Connect(t, ts.url+"&pool_max_conns=4")}
	second := startFleet(t, pools, ts.prefix+"*", publisher, relay.Config{Lease: 2 * time.Second})
	testenv.Eventually(t, "three chances to ask", func() bool { return publisher.pings.Load() >= 3 || second.Active() > 0 })
	require.Zero(t, second.Active())
	publisher.mended.Store(true)
	second.awaitActive(t, 1)
}

func TestFleetThatCanServeNoOutboxIsNotReady(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 1)
	r := ts.rigs[0]
	r.exec("ALTER FUNCTION {s}.outbox_look_at RENAME TO not_there_yet")
	r.exec("REVOKE USAGE ON SCHEMA {s} FROM current_user")
	fleet := ts.start(quick)
	awaitUnready := func(cause string) {
		testenv.Eventually(t, "readiness to say "+cause, func() bool { return strings.Contains(fmt.Sprint(fleet.Ready()), cause) })
	}
	awaitUnready("is forbidden")
	r.exec("GRANT USAGE ON SCHEMA {s} TO current_user")
	awaitUnready("is not migrated")
	// A schema that holds no outbox is no fault.
	r.exec("DROP SCHEMA {s} CASCADE; CREATE SCHEMA {s}")
	testenv.Eventually(t, "readiness", func() bool { return fleet.Ready() == nil })
}

func TestFleetRenewsItsLeasesWhileItDrains(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 1)
	r := ts.rigs[0]
	var inFlight atomic.Bool
	slow, answer := context.WithCancel(t.Context())
	defer answer()
	ts.out.failWith(func(string, string) error {
		inFlight.Store(true)
		<-slow.Done()
		return nil
	})
	fleet := ts.start(quick)
	r.commit("a1")
	testenv.Eventually(t, "the event to be in flight", inFlight.Load)

	// No event is acknowledged, so each checkpoint but the last is only there to renew the lease.
	var before int64
	require.NoError(t, r.pool.QueryRow(t.Context(), r.sql("SELECT revision FROM {s}.outbox_cursor")).Scan(&before))
	go fleet.stop()
	r.awaitCount(1, fmt.Sprintf("{s}.outbox_cursor WHERE revision >= %d", before+3))
}
