package inboxstore

import (
	"context"
	"encoding/json"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

const isRegisteredSQL = `SELECT EXISTS (SELECT FROM {schema}.inbox_consumer WHERE consumer = $1)`

// IsRegistered reports whether the consumer has ever started on this schema.
func (c *Consumer) IsRegistered(ctx context.Context) (registered bool, err error) {
	err = session.Transact(ctx, c.pool, func(tx pgx.Tx) error {
		return tx.QueryRow(ctx, c.schema.SQL(isRegisteredSQL), c.name).Scan(&registered)
	})
	return registered, err
}

const findAsideSQL = `SELECT type, biz_id, reason, parked_at IS NOT NULL,
		coalesce(starts_with(waits_for, '` + pauseGates + `'), false), coalesce(starts_with(waits_for, '` + turnGates + `'), false)
	FROM {schema}.inbox_aside WHERE consumer = $1 AND topic = ANY ($2) AND CASE WHEN $3::text = 'null' THEN true ELSE EXISTS (
		SELECT FROM jsonb_array_elements($3::text::jsonb) AS m
		WHERE m ->> 0 = message_id OR m - 0 = jsonb_build_array(source, type, biz_id, occurrence)) END
	ORDER BY reason = '' AND parked_at IS NULL AND NOT coalesce(starts_with(waits_for, '` + pauseGates + `'), false), seq LIMIT 20`

// FoundAside is a message that is set aside. Its Reason is empty if it is only held.
type FoundAside struct {
	Type, BizID, Reason string
	Parked              bool
	// Paused and AtTurnGate say at which kind of gate it waits, if any.
	Paused, AtTurnGate bool
}

// FindAside returns a few rows of some topics, those that have failed or are paused first, that share an ID or an identity
// with one of messages. Each of those is an ID, a source, a type, a biz ID and an occurrence.
// If messages is nil, any row will do.
func (c *Consumer) FindAside(ctx context.Context, topics []string, messages [][]string) (found []FoundAside, err error) {
	encoded, err := json.Marshal(messages)
	if err != nil {
		return nil, err
	}
	err = session.Transact(ctx, c.pool, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, c.schema.SQL(findAsideSQL), c.name, topics, string(encoded))
		found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[FoundAside])
		return err
	})
	return found, err
}
