package inboxstore

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestContainedEndlessRetriesDoNotHideAnOlderRow(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.DatabaseURL(t))
	name := schema.Name(testenv.Migrated(t, pool))
	exec := func(statement string, args ...any) {
		_, err := pool.Exec(t.Context(), name.SQL(statement), args...)
		require.NoError(t, err)
	}
	const setAside = `INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, retry_at) `
	exec(setAside+`SELECT 'stock', 'x', n, 'x', 'x', n, '', '', now() FROM generate_series(1, $1::int) AS n`, 2*PageSize)

	c := NewConsumer(pool, name, "stock")
	var cursor PollCursor
	var due []Key
	for page := range 5 {
		p, err := c.Poll(t.Context(), &cursor, true, nil)
		require.NoError(t, err)
		due = append(due, p.Due...)
		exec(`UPDATE {schema}.inbox_aside SET retry_at = now() WHERE key <> 'released'`) // They all fail again.
		if page == 0 {
			exec(setAside + `VALUES ('stock', 'x', 'released', 'x', 'x', 'released', '', '', now() - interval '1 hour')`)
		}
	}
	require.True(t, slices.Contains(due, Key{"x", "released"}))
}
