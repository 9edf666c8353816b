package relay_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

const asleep = "pg_stat_activity WHERE wait_event = 'PgSleep' AND strpos(query, '{s}') > 0"

func TestOneWaitCoversSeveralOutboxes(t *testing.T) {
	t.Parallel()
	a, b := newRig(t), newRig(t)
	a.commit("a1")
	moved := make(chan string, 1)
	go func() {
		var names string
		if err := a.pool.QueryRow(t.Context(), a.sql(`SELECT {s}.outbox_await_position($1::text[]::regclass[], '{1, 0}', '5 ms', '1 hour')::text`),
			[]string{a.sql("{s}.outbox_position"), b.sql("{s}.outbox_position")}).Scan(&names); err != nil {
			names = err.Error()
		}
		moved <- names
	}()
	a.awaitCount(1, asleep)
	b.enqueue(b.begin(), "b1")
	testenv.Eventually(t, "the wait to end", func() bool { return len(moved) > 0 })
	require.Equal(t, b.sql("{{s}.outbox_position}"), <-moved)
}

func TestAWaitGivesWay(t *testing.T) {
	t.Parallel()
	for name, setting := range map[string]string{"to a timeout": "&statement_timeout=1000", "in a pool of one": "&pool_max_conns=1"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
			defer cancel()
			store := outboxstore.New(testenv.Connect(t, testenv.DatabaseURL(t)+setting), schema.Name(r.schema))
			moved, err := store.AwaitPosition(ctx, 0, time.Millisecond, time.Hour)
			require.NoError(t, err)
			require.False(t, moved)
		})
	}
}

// The lease is renewed once a second, which gives these counts a clock.
func TestAnIdleRelayPollsOnlyWhileAPositionMayYetCommit(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	r := newRigOn(t, url)
	pool, costs := testenv.MeteredPool(t, url)
	r.startWith(pool, r.out, relay.Config{})
	readsInTwoRenewals := func() (reads int) {
		before, renewals := len(costs.All()), 0
		testenv.Eventually(t, "two renewals", func() bool {
			reads, renewals = 0, 0
			for _, cost := range costs.All()[before:] {
				reads += strings.Count(cost.SQL, "pg_snapshot_xip")
				renewals += strings.Count(cost.SQL, "revision = revision + 1")
			}
			return renewals >= 2
		})
		return reads
	}
	awaitIdle := func() {
		testenv.Eventually(t, "the reads to slow down", func() bool { return readsInTwoRenewals() <= 3 })
	}
	awaitIdle()
	r.awaitCount(1, asleep)

	open := r.begin()
	r.enqueue(open, "a1")
	testenv.Eventually(t, "the relay to poll", func() bool { return readsInTwoRenewals() > 10 })
	require.NoError(t, open.Rollback(t.Context()))
	awaitIdle()
	r.commit("a2")
	r.await("a2")
}
