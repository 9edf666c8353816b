package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/session"
)

// This file lets pgoncetest keep a consumer's waits by a clock of its own.
//
// A retry must not fall due while that clock stands still, however slow the test
// is. So its retry_at becomes its time by the test's clock plus farAhead, which no
// poll reaches, until the test's clock gets there.
const (
	farAhead  = `interval '8760000 hours'`
	isStopped = `retry_at > now() + ` + farAhead + ` / 2`

	// A short wait may be over already. That it began after $3 shows that it is one.
	stopRetriesSQL = `UPDATE {schema}.inbox_aside SET retry_at = $2::timestamptz + ` + farAhead + ` + greatest(retry_at - now(), interval '1 millisecond')
		WHERE consumer = $1 AND parked_at IS NULL AND reason <> '' AND retry_at > coalesce($3::timestamptz, now()) AND NOT ` + isStopped

	releaseRetriesSQL = `UPDATE {schema}.inbox_aside SET retry_at = now()
		WHERE consumer = $1 AND ` + isStopped + ` AND retry_at <= $2::timestamptz + ` + farAhead

	nextRetrySQL = `SELECT type, retry_at - ` + farAhead + ` FROM {schema}.inbox_aside
		WHERE consumer = $1 AND parked_at IS NULL AND ` + isStopped + ` ORDER BY retry_at LIMIT 1`

	ageSQL = `UPDATE {schema}.inbox_aside SET stored_at = stored_at - d, event_time = event_time - d, parked_at = parked_at - d, restarted_at = restarted_at - d
		FROM (SELECT $2::bigint * interval '1 microsecond') AS passed(d) WHERE consumer = $1`
)

// Waits is what a consumer waits for, by a test's clock.
type Waits struct {
	// ReadAt is the database's time.
	ReadAt time.Time
	// NextAt is when the first wait ends, if there is one, and NextType whose it is.
	NextAt   time.Time
	NextType string
}

// KeepWaits puts the waits that began after since, by the database's clock, on a test's
// clock, which shows now. It then ends those that last no longer than until.
func (c *Consumer) KeepWaits(ctx context.Context, since, now, until time.Time) (w Waits, err error) {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(stopRetriesSQL), c.name, now, zeronull.Timestamptz(since))
	trip.Queue(c.schema.SQL(releaseRetriesSQL), c.name, until)
	session.ScanEach(trip.Queue(c.schema.SQL(nextRetrySQL), c.name), []any{&w.NextType, &w.NextAt}, func() {})
	session.Scan(trip.Queue(`SELECT now()`), &w.ReadAt)
	err = c.send(ctx, trip)
	return w, err
}

// Age makes the consumer's rows older, as if some time had passed.
func (c *Consumer) Age(ctx context.Context, passed time.Duration) error {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(ageSQL), c.name, passed.Microseconds())
	return c.send(ctx, trip)
}
