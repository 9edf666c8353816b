package admin_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestADiscardLeavesAClaimEvenIfItWasDeleted(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.publishAll()
	b.setAsideInInbox("a", true, false)
	named := admin.Selector{Consumer: "stock", Source: "shop", Type: "placed", BizID: "a"}
	reconciled := func() admin.ReconcileReport {
		report, _ := b.reconcile(admin.ReconcileOptions{Repair: true})
		return report
	}
	require.Equal(t, admin.ReconcileReport{Checked: 1, Aside: 1}, reconciled())
	changes(t, 0)(b.Park(t.Context(), named, "it is parked already"))

	changes(t, 1)(b.Discard(t.Context(), named, givenUp))
	require.Equal(t, []string{"false"}, b.texts(`SELECT {schema}.claim('stock', 'shop', 'placed', 'a')::text`))
	require.Equal(t, admin.ReconcileReport{Checked: 1, Discarded: 1}, reconciled())
	require.NotContains(t, b.story("a"), "applied")

	// The operator thinks again, and has it reprocessed.
	b.exec(`DELETE FROM {schema}.inbox`)
	require.Equal(t, admin.ReconcileReport{Checked: 1, Missing: 1, Repaired: 1}, reconciled())
	b.claim(`position = 1`)
	require.Equal(t, admin.ReconcileReport{Checked: 1, Applied: 1}, reconciled())
}

func TestADiscardLeavesAClaimThatIsBeingDeleted(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.claim(`true`)
	b.setAsideInInbox("a", true, false)
	deleting, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer deleting.Rollback(context.Background())
	_, err = deleting.Exec(t.Context(), b.sql(`DELETE FROM {schema}.inbox`))
	require.NoError(t, err)

	var discarding errgroup.Group
	discarding.Go(func() error {
		_, err := b.Discard(t.Context(), admin.Selector{Consumer: "stock", BizID: "a"}, givenUp)
		return err
	})
	testenv.Eventually(t, "Discard to wait for the deletion", func() bool {
		return len(b.texts(fmt.Sprintf(`SELECT '' FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, deleting.Conn().PgConn().PID()))) > 0
	})
	require.NoError(t, deleting.Commit(t.Context()))
	require.NoError(t, discarding.Wait())
	require.Equal(t, []string{"a"}, b.texts(`SELECT biz_id FROM {schema}.inbox`))
}

func TestLoudAClaimMadeByDiscardingAMismatchDoesNotPassForTheFirstPayloads(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.publishAll()
	b.parkMismatch("a", "second")
	b.parkMismatch("a", "third")
	changes(t, 2)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", BizID: "a"}, givenUp))

	require.Equal(t, []string{"second"}, b.texts(`SELECT m.message_id FROM {schema}.inbox JOIN {schema}.inbox_mismatch AS m USING (payload_hash)`))
	require.NotContains(t, b.story("a"), "applied")
	report, _ := b.reconcile(admin.ReconcileOptions{})
	require.Equal(t, admin.ReconcileReport{Checked: 1, Mismatched: 1}, report)
}

func TestMessagesThatShareEveryNameAreChosenBySeq(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	for range 3 {
		b.parkMismatch("b", "copied")
	}
	all := admin.Selector{Consumer: "stock", BizID: "b"}
	listed, err := b.Parked(t.Context(), all, 10)
	require.NoError(t, err)
	nth := func(i int) admin.Selector { return admin.Selector{Consumer: "stock", Seq: listed[i].Seq} }

	shown, _, err := b.Show(t.Context(), nth(1))
	require.NoError(t, err)
	require.Equal(t, listed[1], shown)
	changes(t, 0)(b.Retry(t.Context(), nth(1), admin.RetryOptions{}))
	changes(t, 1)(b.Retry(t.Context(), nth(1), admin.RetryOptions{Force: true}))
	require.Equal(t, []string{"parked b", "parked b", "held b"}, b.listed(all))
	changes(t, 1)(b.Discard(t.Context(), nth(0), givenUp))
	require.Equal(t, []string{"retrying b"}, b.listed(nth(1)))
	require.Equal(t, []string{"parked b"}, b.listed(nth(2)))

	_, err = b.Discard(t.Context(), admin.Selector{Seq: 1}, givenUp)
	require.ErrorIs(t, err, admin.ErrInvalid, "the outbox has no such numbers")
	_, err = b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{Seq: 1}})
	require.ErrorIs(t, err, admin.ErrInvalid)
}
