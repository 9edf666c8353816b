package outboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// The sizes come from the rows, because those of the files include free space. A
// row's header, numbers and padding take about 50 bytes, its entry in the primary key
// 22, and that in the index of biz IDs 16 and the ID, in pages that are 70% full.
// Asking column by column gives the compressed sizes, and fetches no payload.
const opLatestEventsSQL = `
	SELECT created_at AS written_at, 50 + 22 + (16 + pg_column_size(biz_id)) / 0.7
		+ pg_column_size(ROW(id, source, topic, type, key, biz_id, occurrence, content_type)) - 24
		+ coalesce(pg_column_size(headers), 0) + pg_column_size(payload) AS bytes
	FROM {schema}.outbox ORDER BY position DESC LIMIT @most::bigint`

// Growth describes the latest events.
func (o Operator) Growth(ctx context.Context) (operatordb.Growth, error) {
	return o.DB.Growth(ctx, opLatestEventsSQL, pgx.NamedArgs{})
}
