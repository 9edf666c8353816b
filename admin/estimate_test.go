package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestContainedStatusCostsTheSameAtAnySize(t *testing.T) {
	t.Parallel()
	const (
		events = `INSERT INTO {schema}.outbox (position, id, source, topic, type, key, biz_id, payload)
			SELECT i, '', '', 't', '', '', '', '' FROM generate_series($1::int, $2::int) AS i`
		scheduled = `INSERT INTO {schema}.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, payload)
			SELECT now() + interval '1 day' * (i % 2 - 0.5), '', '', 't', '', '', '', '', repeat('x', 100)::bytea FROM generate_series($1::int, $2::int) AS i`
		// Of every three, one is parked, one is held behind it, and one is pending.
		aside = `INSERT INTO {schema}.outbox_aside (position, topic, key, parked_at, reason)
			SELECT i, 't', i / 3 || '-' || i % 3 / 2, CASE WHEN i % 3 = 0 THEN now() END, repeat('x', 100) FROM generate_series($1::int, $2::int) AS i`
	)
	url := testenv.MeteredPostgres(t).URL()
	for name, c := range map[string]struct {
		prepare, fill string
		n             int
		estimated     []string
	}{
		"unread":     {`SELECT`, events, 11_000, []string{"pending"}},
		"in one gap": {`UPDATE {schema}.outbox_cursor SET mark = 110001; INSERT INTO {schema}.outbox_gap VALUES (1, 110000)`, events, 11_000, []string{"pending"}},
		"scheduled":  {`SELECT`, scheduled, 21_000, []string{"pending", "scheduled"}},
		"set aside":  {`SELECT`, aside, 12_000, []string{"pending", "parked", "held"}},
		"gaps": {
			`SELECT`, `INSERT INTO {schema}.outbox_gap SELECT i, i FROM generate_series($1::int, $2::int) AS i`, 11_000, []string{"pending", "gaps"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBooksOn(t, testenv.Connect(t, url))
			b.exec(c.prepare)
			read := func() (admin.Status, int) {
				pool, costs := testenv.MeteredPool(t, url)
				s, err := b.admin(pool, admin.Config{}).Status(t.Context())
				require.NoError(t, err)
				return s, costs.Highest().Buffers
			}
			require.Equal(t, []string{}, b.status().Estimated)
			b.exec(c.fill, 1, c.n)
			_, small := read()
			b.exec(c.fill, c.n+1, 10*c.n)
			s, large := read()
			require.Less(t, large, 3*small)
			require.Equal(t, c.estimated, s.Estimated)

			exact, err := b.ExactStatus(t.Context())
			require.NoError(t, err)
			require.Empty(t, exact.Estimated)
			require.EqualValues(t, 10*c.n, max(exact.Pending+exact.Scheduled+exact.Parked+exact.Held, exact.Gaps))
			counts := func(s admin.Status) []int64 { return []int64{s.Pending, s.Scheduled, s.Parked, s.Held, s.Gaps} }
			for i, want := range counts(exact) {
				require.InDelta(t, want, counts(s)[i], 0.25*float64(want), "count %d", i)
			}
		})
	}
}
