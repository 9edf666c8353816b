package inboxstore

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
)

const importSQL = `INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence)
	SELECT $1, unnest($2::text[]), unnest($3::text[]), unnest($4::text[]), unnest($5::text[]) ON CONFLICT DO NOTHING`

// Import claims identities without a message, in a transaction of its own, and
// returns how many were new. It sorts ids.
func (c *Consumer) Import(ctx context.Context, ids []identity.Parts) (added int64, err error) {
	slices.SortFunc(ids, inLockOrder)
	parts := newColumns(len(ids))
	for _, id := range ids {
		parts.add(id)
	}
	err = session.Transact(ctx, c.pool, func(tx pgx.Tx) error {
		var trip pgx.Batch
		trip.Queue(c.schema.SQL(importSQL), c.name, parts.bizIDs, parts.sources, parts.types, parts.occurrences).
			Exec(func(tag pgconn.CommandTag) error {
				added = tag.RowsAffected()
				return nil
			})
		trip.Queue(c.schema.SQL(awaitStandbySQL))
		return tx.SendBatch(ctx, &trip).Close()
	})
	return added, c.schema.Explain(err)
}
