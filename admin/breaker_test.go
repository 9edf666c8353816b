package admin_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// runEffect runs the consumer "stock", whose type "placed" is an effect.
func (b *books) runEffect(p inbox.Policy, call func(context.Context, inbox.Message) error) *stock {
	return b.runStockWith(func(in *inbox.Inbox, _ *stock) {
		inbox.HandleEffect(in, "placed", inbox.Raw, func(ctx context.Context, m inbox.Message, _ []byte) (bool, error) { return true, call(ctx, m) }, nil)
		in.SetPolicy("placed", p)
	})
}

func TestLoudAnOpenBreakerShowsInStatus(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	var up atomic.Bool
	s := b.runEffect(inbox.Policy{BreakAfter: 2, GroupBy: func(inbox.Message) string { return `"acme"` }}, func(context.Context, inbox.Message) error {
		if up.Load() {
			return nil
		}
		return errors.New("503")
	})
	s.apply("a1", "b1")
	testenv.Eventually(t, "the breaker", func() bool { return b.status().Consumers[0].OpenBreakers == 1 })
	s.apply("c1", "d1", "e1")
	// However long they have waited, the consumer is neither down nor behind.
	b.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() - interval '1 hour' WHERE lease IS NULL`)
	status := b.status()
	c := status.Consumers[0]
	require.Equal(t, []admin.OpenBreaker{{Type: "placed", Group: `"acme"`, Since: c.Breakers[0].Since}}, c.Breakers)
	require.Less(t, c.OverdueSeconds, 60.0)
	require.EqualValues(t, 5, c.Held+c.Retrying)
	require.Contains(t, kindsOf(status), "breaker_open")
	require.InDelta(t, 1, series(t, b.Admin)["pgonce.inbox.open_breakers{consumer=stock}"], 0)

	up.Store(true)
	s.drained()
	testenv.Eventually(t, "the breaker to close", func() bool { return b.status().Consumers[0].OpenBreakers == 0 })
}

func TestAnOperatorsRetryStartsNoSecondCallAndEndsAnExpiry(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	entered, release := make(chan string, 10), make(chan struct{})
	var failed atomic.Bool
	s := b.runEffect(inbox.Policy{ExpireAfter: time.Hour}, func(_ context.Context, m inbox.Message) error {
		if entered <- m.BizID; !failed.Swap(true) {
			<-release
			return inbox.RetryAfter(time.Hour, nil)
		}
		return nil
	})
	s.apply("a1")
	<-entered
	sel := admin.Selector{Consumer: "stock", BizID: "a1"}
	changes(t, 1)(b.Park(t.Context(), sel, "look"))
	changes(t, 1)(b.Retry(t.Context(), sel, admin.RetryOptions{}))
	require.Equal(t, []string{"true"}, b.texts(`SELECT (retry_at > now())::text FROM {schema}.inbox_aside`))
	close(release)

	testenv.Eventually(t, "the failure", func() bool { return b.status().Consumers[0].Retrying == 1 })
	b.exec(`UPDATE {schema}.inbox_aside SET retry_at = now(), restarted_at = NULL, stored_at = now() - interval '2 hours'`)
	testenv.Eventually(t, "the expiry", func() bool { return b.status().Consumers[0].Parked == 1 })
	changes(t, 1)(b.Retry(t.Context(), sel, admin.RetryOptions{}))
	s.drained()
	require.Len(t, entered, 1)
}
