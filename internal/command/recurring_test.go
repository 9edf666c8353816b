package command

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

func TestRecurringEventsAreListedReportedStoppedAndErased(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`SELECT {schema}.recur({schema}.for_tenant('acme', 's'), 't', 'report', 'nightly', cron => '30 2 * * *', time_zone => 'Asia/Tokyo'),
		{schema}.recur('s', 't', 'report', 'odd', cron => '61 * * * *'), {schema}.recur('s', 't', 'invoice', 'plan-1', every => '1 day', key => 'ann')`)

	text := s.expect(0, "scheduled", "recurring").stdout
	require.Contains(t, text, "30 2 * * * in Asia/Tokyo")
	require.Contains(t, text, "nightly (tenant acme)")
	require.Contains(t, text, "every 24h0m0s")
	require.Regexp(t, `never .* odd .* is invalid`, text)
	listed := decoded[[]admin.RecurringEvent](s, 0, "scheduled", "recurring", "--tenant=acme")
	require.Len(t, listed, 1)
	require.Equal(t, "17:30:00", listed[0].NextAt.UTC().Format(time.TimeOnly))
	require.Len(t, decoded[[]admin.RecurringEvent](s, 0, "scheduled", "recurring", "--limit=2"), 2)

	// A relay from before recurring events leaves the rows as they are.
	s.exec(`UPDATE {schema}.outbox_recurring SET next_at = next_at - interval '2 minutes'`)
	require.Contains(t, s.expect(3, "status", "--check").stdout, "for a relay to enqueue its ticks")
	s.exec(`UPDATE {schema}.outbox_recurring SET problem = 'bad minute' WHERE biz_id = 'odd'`)
	require.Contains(t, s.expect(3, "status", "--check").stdout, "never tick: bad minute")

	s.expect(2, "scheduled", "stop")
	require.Contains(t, s.expect(0, "scheduled", "stop", "--type=report").stdout, "stopped: 2")
	s.expect(2, "erase", "--key=ann", "--reason=asked")
	require.EqualValues(t, 1, s.status().Recurring.Events)
	s.expect(0, "erase", "--key=ann", "--reason=asked", "--discard")
	require.Zero(t, s.status().Recurring)
}
