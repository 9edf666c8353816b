package inboxstore

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestTheLeanCheckFindsWhatTheFullOneDoes(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.DatabaseURL(t))
	name := schema.Name(testenv.Migrated(t, pool))
	exec := func(statement string) {
		_, err := pool.Exec(t.Context(), name.SQL(statement))
		require.NoError(t, err)
	}
	const setAside = `INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id) `
	exec(`INSERT INTO {schema}.inbox_consumer (consumer, horizon) VALUES ('stock', '2020-01-01Z'), ('idle', '2020-01-01Z')`)
	exec(setAside + `VALUES ('stock', 'orders', 'failing', 'shop', 'placed', 'aside', '', '')`)

	message := func(bizID, key string, year int) Claim {
		c := Claim{Identity: identity.Parts{Source: "shop", Type: "placed", BizID: bizID}, Key: Key{"orders", key}}
		if year > 0 {
			c.Time = time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC)
		}
		return c
	}
	// claim returns the findings, and whether they took a second round trip.
	claim := func(c *Consumer, claims ...Claim) (findings []Finding, twoTrips bool) {
		tx, err := pool.Begin(t.Context())
		require.NoError(t, err)
		defer tx.Rollback(t.Context())
		var trip pgx.Batch
		claiming := c.Claim(&trip, claims, "", nil)
		require.NoError(t, tx.SendBatch(t.Context(), &trip).Close())
		findings, err = claiming.Finish(func(trip *pgx.Batch) error {
			twoTrips = true
			return tx.SendBatch(t.Context(), trip).Close()
		})
		require.NoError(t, err)
		return findings, twoTrips
	}

	good, timeless, old := message("good", "good", 2021), message("timeless", "good", 0), message("old", "good", 2019)
	held, again := message("held", "failing", 2021), message("aside", "another", 2021)
	for _, tc := range []struct {
		consumer string
		claims   []Claim
		clear    bool
	}{
		{"stock", []Claim{good}, true},
		{"stock", []Claim{timeless}, true},
		{"idle", []Claim{good, timeless, held}, true},
		{"stock", []Claim{old}, false},
		{"stock", []Claim{held}, false},
		{"stock", []Claim{again}, false},
		{"stock", []Claim{good, held}, false},
		{"idle", []Claim{timeless, good, old}, false},
		{"idle", []Claim{old, timeless}, false},
	} {
		c := NewConsumer(pool, name, tc.consumer)
		want, _ := claim(c, tc.claims...)
		require.Equal(t, tc.clear, want[0] == Finding{} && want[len(want)-1] == Finding{}, tc)
		require.NotNil(t, c.checks.smallAt.Swap(new(time.Now().Add(time.Hour))), "the tables are small")
		got, twoTrips := claim(c, tc.claims...)
		require.Equal(t, want, got, tc)
		require.Equal(t, !tc.clear, twoTrips, tc)
	}

	exec(setAside + `SELECT 'other', 'x', n, 'x', 'x', n, '', '' FROM generate_series(1, 2000) AS n`)
	c := NewConsumer(pool, name, "stock")
	claim(c, good)
	require.Nil(t, c.checks.smallAt.Load(), "a large table is never read whole")
}

func TestMain(m *testing.M) { testenv.Main(m) }
