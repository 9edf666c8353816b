package inboxstore

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	insertMismatchSQL = `INSERT INTO {schema}.inbox_mismatch AS m (consumer, source, type, biz_id, occurrence, payload_hash, message_id, topic, key, origin, parked)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT `

	noteMismatchSQL = insertMismatchSQL + `DO NOTHING`
	// A payload that was once skipped can still be parked, by replaying it.
	parkMismatchSQL = insertMismatchSQL + `ON CONSTRAINT inbox_mismatch_pkey
		DO UPDATE SET parked = true, noticed_at = now(), cleared_at = NULL WHERE NOT m.parked`
)

// NoteMismatch tells operators that a duplicate with another payload was skipped.
func (c *Consumer) NoteMismatch(trip *pgx.Batch, claim Claim, origin string) {
	c.queueMismatch(trip, noteMismatchSQL, claim, origin, false)
}

// NoteParkedMismatch tells them that it is being parked. first is false if that
// payload has been parked before. Like a claim, it waits for any other
// transaction that is noting the same payload.
func (c *Consumer) NoteParkedMismatch(trip *pgx.Batch, claim Claim, origin string, first *bool) {
	c.queueMismatch(trip, parkMismatchSQL, claim, origin, true).Exec(func(tag pgconn.CommandTag) error {
		*first = tag.RowsAffected() > 0
		return nil
	})
}

func (c *Consumer) queueMismatch(trip *pgx.Batch, statement string, m Claim, origin string, parked bool) *pgx.QueuedQuery {
	id := m.Identity
	return trip.Queue(c.schema.SQL(statement), c.name, id.Source, id.Type, id.BizID, id.Occurrence, m.Hash,
		m.MessageID, m.Key.Topic, m.Key.Key, safe.Text(origin, identity.MaxBytes), parked)
}
