package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// Both sizes are over what one statement may read, so ten times the rows must take
// ten times the statements, and none of them may grow.
func TestContainedNoStatementOfASearchGrowsWithTheTables(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	highest := func(events int) map[string]testenv.Cost {
		b := newBooksOn(t, testenv.Connect(t, url))
		b.exec(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload)
			SELECT i, 'shop', 'orders', 'placed', CASE WHEN i <= 3 THEN 'rare' ELSE i::text END, 'order-' || i, repeat('x', 256)::bytea
			FROM generate_series(1, $1::int) AS i`, events)
		b.publishAll()
		b.claim(`position <= 3`)
		b.exec(`INSERT INTO {schema}.outbox_archive SELECT * FROM {schema}.outbox WHERE key <> 'rare'`)
		costs := map[string]testenv.Cost{}
		measure := func(name string, do func(*admin.Admin) error) {
			pool, metered := testenv.MeteredPool(t, url)
			require.NoError(t, do(b.admin(pool, admin.Config{})))
			costs[name] = metered.Highest()
		}
		measure("trace", func(a *admin.Admin) error {
			steps, err := a.TraceWith(t.Context(), "rare", admin.TraceOptions{Archives: true})
			require.Len(t, steps, 9)
			return err
		})
		measure("reprocess", func(a *admin.Admin) error {
			report, err := a.Reprocess(t.Context(), admin.ReprocessOptions{Consumer: "stock", Key: "rare"})
			require.EqualValues(t, 3, report.Queued)
			return err
		})
		measure("erase", func(a *admin.Admin) error {
			report, err := a.Erase(t.Context(), admin.EraseOptions{Key: "rare", By: "ann", Reason: "asked", Discard: true})
			require.EqualValues(t, 3, report.Events)
			return err
		})
		return costs
	}
	small := highest(12_000)
	for name, large := range highest(120_000) {
		require.Less(t, large.Buffers, 2*small[name].Buffers, "%s: %s", name, large.SQL)
	}
}
