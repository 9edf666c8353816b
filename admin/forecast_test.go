package admin_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func forecasts(t *testing.T, a *admin.Admin, d admin.DoctorOptions) (details []string) {
	t.Helper()
	for _, f := range a.Doctor(t.Context(), d) {
		if f.Check == "forecast" {
			require.Equal(t, "ok", f.Level, f.Detail)
			details = append(details, f.Detail)
		}
	}
	return details
}

// The tables hold one day, so a forecast for a day's retention is their real size.
func TestDoctorForecastsTheTablesFromTheirLatestRows(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	b := newBooksOn(t, testenv.Connect(t, url))
	require.Equal(t, []string{"the outbox got no events in the last day", "the inbox of stock got no claims in the last day"},
		forecasts(t, b.Admin, admin.DoctorOptions{}))

	b.fill(100_000, `md5(i::text)`)
	b.exec(`INSERT INTO {schema}.inbox (event_time, applied_at, payload_hash, biz_id, consumer, source, type, message_id)
		SELECT created_at, created_at, 1, biz_id, 'stock', source, type, id FROM {schema}.outbox;
		UPDATE {schema}.inbox_consumer SET retention = '1 day'`)
	pool, costs := testenv.MeteredPool(t, url)
	details := forecasts(t, b.admin(pool, admin.Config{}), admin.DoctorOptions{OutboxRetention: 24 * time.Hour})
	for i, table := range []string{"outbox", "inbox"} {
		var megabytes float64
		_, outlook, _ := strings.Cut(details[i], "levels off ")
		_, err := fmt.Sscanf(outlook, "at about %f MB with a retention of 1d", &megabytes)
		require.NoError(t, err, details[i])
		size, err := strconv.ParseFloat(b.texts(`SELECT pg_total_relation_size('{schema}.` + table + `')::text`)[0], 64)
		require.NoError(t, err)
		require.InEpsilon(t, size, megabytes*1e6, 0.15, details[i])
	}
	for _, cost := range costs.All() {
		if strings.Contains(cost.SQL, "written_at") {
			require.Less(t, cost.Buffers, 1000, "a tenth of either table is enough: %s", cost.SQL)
		}
	}

	b.exec(`UPDATE {schema}.inbox_consumer SET retention = NULL`)
	for _, detail := range forecasts(t, b.Admin, admin.DoctorOptions{OutboxRetention: -1}) {
		require.Contains(t, detail, "MB a day, and is never cleaned up")
	}
}
