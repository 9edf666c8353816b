package inboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// The sizes come from the rows, because all consumers share the files. Besides its
// row, a claim has an entry in the primary key, whose pages are about 70% full, and one
// in the index of ages. A ROW has a header of 24 bytes, and an entry one of about 16.
const opLatestClaimsSQL = `
	SELECT greatest(event_time, applied_at) AS written_at, 8 + pg_column_size(i.*)
		+ (pg_column_size(ROW(biz_id, consumer, source, type, occurrence)) - 8) / 0.7 + (pg_column_size(consumer) + 24) / 0.9 AS bytes
	FROM {schema}.inbox AS i WHERE consumer = @consumer AND greatest(event_time, applied_at) <= now()
	ORDER BY greatest(event_time, applied_at) DESC LIMIT @most::bigint`

// Growth describes a consumer's latest claims.
func (o Operator) Growth(ctx context.Context, consumer string) (operatordb.Growth, error) {
	return o.DB.Growth(ctx, opLatestClaimsSQL, pgx.NamedArgs{"consumer": consumer})
}
