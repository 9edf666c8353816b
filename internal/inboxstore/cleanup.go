package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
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
	scan(trip.Queue(c.schema.SQL(removeExpiredSQL), c.name, p.retention, p.archive, p.reached), &removed, &p.reached)
	if err := c.send(ctx, trip); err != nil {
		return 0, err
	}
	return removed, nil
}

// RemoveMismatches removes a batch of the mismatches that an operator cleared
// more than retention ago, and returns its size.
func (c *Consumer) RemoveMismatches(ctx context.Context, retention time.Duration) (removed int64, err error) {
	trip := ownTrip()
	scan(trip.Queue(c.schema.SQL(forgetMismatchesSQL), c.name, retention.Microseconds()), &removed)
	err = c.send(ctx, trip)
	return removed, err
}
