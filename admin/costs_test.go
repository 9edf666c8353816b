package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// metered runs do, and returns its dearest statement and the buffers of them all.
func (b *books) metered(t *testing.T, url string, do func(*admin.Admin)) (highest testenv.Cost, total int) {
	t.Helper()
	pool, costs := testenv.MeteredPool(t, url)
	do(b.admin(pool, admin.Config{}))
	for _, c := range costs.All() {
		total += c.Buffers
	}
	return costs.Highest(), total
}

func TestContainedAConsumersStatusCostsTheSameAtAnySize(t *testing.T) {
	t.Parallel()
	const numbers = ` FROM generate_series($1::int, $2::int) AS i`
	const aside = `INSERT INTO {schema}.inbox_aside (consumer, topic, source, type, occurrence, message_id, biz_id, key, parked_at, payload)
		SELECT 'stock', 'orders', '', '', '', '', i, `
	url := testenv.MeteredPostgres(t).URL()
	for name, c := range map[string]struct {
		fill  string
		n     int
		check func(*testing.T, admin.Status)
	}{
		"parked": {aside + `i, now(), repeat('x', 150)::bytea` + numbers, 11_000, func(t *testing.T, s admin.Status) {
			require.Equal(t, []string{"parked"}, s.Consumers[0].Estimated)
			require.InEpsilon(t, 110_000, s.Consumers[0].Parked, 0.25)
		}},
		"held": {aside + `'k', NULL, repeat('x', 150)::bytea` + numbers, 11_000, func(t *testing.T, s admin.Status) {
			require.Equal(t, []string{"retrying", "held"}, s.Consumers[0].Estimated)
			require.InEpsilon(t, 110_000, s.Consumers[0].Held, 0.25)
		}},
		"mismatches": {`INSERT INTO {schema}.inbox_mismatch (payload_hash, parked, biz_id, consumer, source, type, occurrence, message_id, topic, key, origin)
			SELECT i, false, '', 'stock', '', '', '', '', 'orders', '', ''` + numbers, 10_001, func(t *testing.T, s admin.Status) {
			require.True(t, s.Anomalies[0].More)
		}},
		"claims of consumers that never described themselves": {`INSERT INTO {schema}.inbox (consumer, source, type, biz_id)
			SELECT 'once-' || i % 3, '', '', i` + numbers, 3000, func(t *testing.T, s admin.Status) {
			require.Len(t, s.Consumers, 4)
			require.Equal(t, "once-2", s.Consumers[2].Name)
			require.NotZero(t, s.Consumers[2].LastClaim)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBooksOn(t, testenv.Connect(t, url))
			// It is newer than all the rest, and must be found all the same.
			b.exec(`INSERT INTO {schema}.inbox_aside (seq, consumer, topic, source, type, occurrence, message_id, biz_id, key, reason, stored_at)
				OVERRIDING SYSTEM VALUE VALUES (1000000, 'stock', 'orders', '', '', '', '', '', 'failing', 'busy', now() - interval '1 hour')`)
			var s admin.Status
			read := func(a *admin.Admin) {
				var err error
				s, err = a.Status(t.Context())
				require.NoError(t, err)
			}
			b.exec(c.fill, 1, c.n)
			_, small := b.metered(t, url, read)
			b.exec(c.fill, c.n+1, 10*c.n)
			for _, statistics := range []string{`SELECT`, `ANALYZE {schema}.inbox, {schema}.inbox_aside, {schema}.inbox_mismatch`} {
				b.exec(statistics)
				highest, large := b.metered(t, url, read)
				t.Logf("%d buffers, then %d", small, large)
				require.Less(t, large, 2*small, highest.SQL)
				c.check(t, s)
				require.GreaterOrEqual(t, s.Consumers[len(s.Consumers)-1].OldestRetryingSeconds, 3600.0)
			}
		})
	}
}

func TestContainedListRetryAndDiscardAreLinearAndEachStatementBounded(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	for name, consumer := range map[string]string{"outbox": "", "inbox": "stock"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			measure := func(n int) (testenv.Cost, int) {
				b := newBooksOn(t, testenv.Connect(t, url))
				b.parkMany(consumer, n, `'no price'`)
				all := admin.Selector{Consumer: consumer, All: true}
				return b.metered(t, url, func(a *admin.Admin) {
					require.Len(t, everyPage(t, func(after string) ([]admin.Message, string, error) {
						return a.ParkedPage(t.Context(), all, after, 1000)
					}), n)
					changes(t, int64(n))(a.Retry(t.Context(), all, admin.RetryOptions{}))
					changes(t, int64(n))(a.Discard(t.Context(), all, admin.DiscardOptions{By: "test", Reason: "test", Waiting: true}))
				})
			}
			smallHighest, small := measure(1500)
			highest, large := measure(15_000)
			t.Logf("%d buffers, then %d; at most %d, then %d", small, large, smallHighest.Buffers, highest.Buffers)
			require.Less(t, large, 15*small)
			require.Less(t, highest.Buffers, 2*smallHighest.Buffers, highest.SQL)
		})
	}
}
