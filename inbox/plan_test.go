package inbox_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPlansMadeOnEmptyTablesStayCheap(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.inbox_consumer (consumer) VALUES ('stock')`)
	w.exec(`ANALYZE {schema}.inbox, {schema}.inbox_aside`)
	tx, err := w.db.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	pages := func(statement string) int {
		var plans []struct {
			Plan struct {
				Hit  int `json:"Shared Hit Blocks"`
				Read int `json:"Shared Read Blocks"`
			}
		}
		require.NoError(t, tx.QueryRow(t.Context(), w.schema.SQL("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) "+statement)).Scan(&plans))
		return plans[0].Plan.Hit + plans[0].Plan.Read
	}
	hot := []string{
		`SELECT * FROM {schema}.inbox_obstacles('stock', '{a,b}', '{x,x}', '{x,x}', '{x,x}', '{infinity,infinity}', '{x,x}', '{x,x}')`,
		`SELECT * FROM {schema}.inbox_first_claims('stock', '{a,b}', '{x,x}', '{x,x}', '{x,x}')`,
		`SELECT * FROM {schema}.inbox_key_aside('stock', 'x', '1')`,
		`SELECT {schema}.inbox_take_rows('stock', 'x', '1', '{9999999}', '{0}')`,
	}
	const fill = `INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id)
		SELECT 'stock', 'x', n %% 3, 'x', 'x', n, '', '' FROM generate_series(1, %d) AS n`
	pages(fmt.Sprintf(fill, 1))
	for range 10 {
		for _, statement := range hot {
			pages(statement)
		}
	}

	pages(fmt.Sprintf(fill, 20_000))
	pages(`INSERT INTO {schema}.inbox (consumer, source, type, biz_id, applied_at, event_time)
		SELECT 'stock', 'x', 'x', n, '2020-01-01Z', '2020-01-01Z' FROM generate_series(1, 20000) AS n`)
	for _, statement := range hot {
		// Other tests' DDL can flush the catalog cache, and one call then pays to refill it.
		require.Less(t, min(pages(statement), pages(statement), pages(statement)), 50, statement)
	}
	const cleanup = `SELECT FROM {schema}.inbox WHERE consumer = 'stock' AND greatest(event_time, applied_at) < '2019-01-01Z'`
	require.Less(t, min(pages(cleanup), pages(cleanup), pages(cleanup)), 50, "cleanup can use the partial index")
}
