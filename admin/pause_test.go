package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

func TestLoudAPausedTypeDoesNotHideThatTheConsumerIsDown(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`UPDATE {schema}.outbox_cursor SET holder = 'relay', lease_until = now() + interval '1 hour'`)
	b.exec(`UPDATE {schema}.inbox_consumer SET handled = '{placed, paid}'`)
	pause := func(typ string) {
		_, err := b.Pause(t.Context(), "stock", admin.PauseOptions{Type: typ})
		require.NoError(t, err)
	}

	// What the pause holds is not overdue, however long it waits.
	pause("placed")
	b.setAsideInInbox("a1", false, false)
	b.exec(`UPDATE {schema}.inbox_aside SET waits_for = 'pause:placed', retry_at = now() - interval '1 hour'`)
	require.Zero(t, b.status().Consumers[0].OverdueSeconds)
	require.ElementsMatch(t, []string{"paused"}, kindsOf(b.status()))

	// A running consumer would have taken a message of another type.
	b.setAsideInInbox("b1", false, false)
	b.exec(`UPDATE {schema}.inbox_aside SET type = 'paid', retry_at = now() - interval '2 minutes' WHERE biz_id = 'b1'`)
	require.ElementsMatch(t, []string{"consumer_down", "paused"}, kindsOf(b.status()))

	pause("")
	require.ElementsMatch(t, []string{"paused", "paused"}, kindsOf(b.status()))

	// It would also take what the pause held, once that has ended.
	b.exec(`DELETE FROM {schema}.inbox_aside WHERE biz_id = 'b1'`)
	changes(t, 2)(b.Resume(t.Context(), "stock", ""))
	require.ElementsMatch(t, []string{"consumer_down"}, kindsOf(b.status()))
}
