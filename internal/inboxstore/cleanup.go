package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/session"
)

const (
	raiseHorizonSQL  = `SELECT {schema}.inbox_raise_horizon($1, $2::bigint * interval '1 microsecond')`
	removeExpiredSQL = `SELECT removed, reached FROM {schema}.inbox_remove_expired($1, $2::bigint * interval '1 microsecond', $3, $4)`

	forgetMismatchesSQL = `WITH gone AS (
			DELETE FROM {schema}.inbox_mismatch WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.inbox_mismatch WHERE consumer = $1 AND cleared_at < now() - $2::bigint * interval '1 microsecond'
				LIMIT 2000 FOR UPDATE SKIP LOCKED))
			RETURNING 1
		)
		SELECT count(*) FROM gone`

	forgetHistorySQL = `WITH gone AS (
			DELETE FROM {schema}.message_history WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.message_history WHERE consumer = $1 AND noted_at < now() - $2::bigint * interval '1 microsecond' LIMIT 2000))
			RETURNING 1
		)
		SELECT count(*) FROM gone`

	blankDiscardsSQL = `WITH blanked AS (
			UPDATE {schema}.inbox_discarded SET failure = '' WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.inbox_discarded
				WHERE consumer = $1 AND discarded_at < now() - $2::bigint * interval '1 microsecond' AND failure <> '' LIMIT 2000 FOR UPDATE SKIP LOCKED))
			RETURNING 1
		)
		SELECT count(*) FROM blanked`

	// Without its record, a discarded message's claim would pass for applied.
	forgetDiscardsSQL = `WITH gone AS (
			DELETE FROM {schema}.inbox_discarded WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.inbox_discarded AS d WHERE consumer = $1 AND discarded_at < now() - $2::bigint * interval '1 microsecond'
					AND NOT EXISTS (SELECT FROM {schema}.inbox AS i
						WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (d.biz_id, d.consumer, d.source, d.type, d.occurrence) OFFSET 0)
				LIMIT 2000 FOR UPDATE SKIP LOCKED))
			RETURNING 1
		)
		SELECT count(*) FROM gone`
)

// Cleanup is one pass over a consumer's expired claims.
type Cleanup struct {
	consumer  *Consumer
	retention int64 // microseconds
	archive   bool
	reached   pgtype.Timestamptz
}

// StartCleanup raises the horizon past the claims that are older than retention.
// Only then may they go: a message from below the horizon is no longer taken for new.
func (c *Consumer) StartCleanup(ctx context.Context, retention time.Duration, archive bool) (*Cleanup, error) {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(raiseHorizonSQL), c.name, retention.Microseconds())
	return &Cleanup{consumer: c, retention: retention.Microseconds(), archive: archive}, c.send(ctx, trip)
}

// RemoveClaims removes the next batch, and returns its size: 0 at the end.
func (p *Cleanup) RemoveClaims(ctx context.Context) (removed int64, err error) {
	c, trip := p.consumer, ownTrip()
	session.Scan(trip.Queue(c.schema.SQL(removeExpiredSQL), c.name, p.retention, p.archive, p.reached), &removed, &p.reached)
	if err := c.send(ctx, trip); err != nil {
		return 0, err
	}
	return removed, nil
}

// RemoveMismatches removes a batch of the mismatches that an operator cleared
// more than retention ago, and returns its size.
func (c *Consumer) RemoveMismatches(ctx context.Context, retention time.Duration) (int64, error) {
	return c.expire(ctx, forgetMismatchesSQL, retention)
}

// RemoveHistory is the same for the consumer's rows of message_history.
func (c *Consumer) RemoveHistory(ctx context.Context, retention time.Duration) (int64, error) {
	return c.expire(ctx, forgetHistorySQL, retention)
}

// BlankDiscards is the same for the error texts in the records of discards.
func (c *Consumer) BlankDiscards(ctx context.Context, retention time.Duration) (int64, error) {
	return c.expire(ctx, blankDiscardsSQL, retention)
}

// RemoveDiscards is the same for the records of discards whose claims are gone.
func (c *Consumer) RemoveDiscards(ctx context.Context, retention time.Duration) (int64, error) {
	return c.expire(ctx, forgetDiscardsSQL, retention)
}

func (c *Consumer) expire(ctx context.Context, statement string, retention time.Duration) (rows int64, err error) {
	trip := ownTrip()
	session.Scan(trip.Queue(c.schema.SQL(statement), c.name, retention.Microseconds()), &rows)
	err = c.send(ctx, trip)
	return rows, err
}
