package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/session"
)

// This file lets pgoncetest keep a consumer's waits by a clock of its own.
//
// A retry, or the end of a dead instance's lease, must not fall due while that clock stands still, however slow the test
// is. So its retry_at becomes its time by the test's clock plus farAhead, which no
// poll reaches, until the test's clock gets there.
const (
	farAhead  = `interval '8760000 hours'`
	isStopped = `retry_at > now() + ` + farAhead + ` / 2`

	// A short wait may be over already. That it began after $3 shows that it is one.
	stopRetriesSQL = `UPDATE {schema}.inbox_aside SET retry_at = $2::timestamptz + ` + farAhead + ` + greatest(retry_at - now(), interval '1 millisecond')
		WHERE consumer = $1 AND parked_at IS NULL AND (reason <> '' OR lease IS NOT NULL) AND retry_at > coalesce($3::timestamptz, now()) AND NOT ` + isStopped

	// A gate's times were set at used_at. inbox_admit lets a rate that has no next_at
	// start 50 ms in the past, so those are added to get the time that it has spent.
	stopGatesSQL = `UPDATE {schema}.inbox_gate SET
			next_at = CASE WHEN next_at < near THEN far + greatest(next_at - used_at + interval '50 ms', interval '1 microsecond') ELSE next_at END,
			probe_at = CASE WHEN probe_at > 'epoch' AND probe_at < near THEN far + greatest(probe_at - used_at, interval '1 ms') ELSE probe_at END
		FROM (SELECT now() + ` + farAhead + ` / 2, $2::timestamptz + ` + farAhead + `) AS t(near, far)
		WHERE consumer = $1 AND (next_at < near OR probe_at > 'epoch' AND probe_at < near)`

	releaseGatesSQL = `UPDATE {schema}.inbox_gate SET next_at = CASE WHEN next_at > far THEN next_at END,
			probe_at = CASE WHEN probe_at <= far THEN 'epoch' ELSE probe_at END
		FROM (SELECT $2::timestamptz + ` + farAhead + `) AS t(far)
		WHERE consumer = $1 AND (next_at <= far OR probe_at > 'epoch' AND probe_at <= far)`

	releaseRetriesSQL = `UPDATE {schema}.inbox_aside SET retry_at = now()
		WHERE consumer = $1 AND ` + isStopped + ` AND retry_at <= $2::timestamptz + ` + farAhead

	shutGatesSQL = `SELECT ARRAY(SELECT gate FROM {schema}.inbox_gate WHERE consumer = $1 AND (next_at IS NOT NULL OR probe_at > 'epoch'))`

	nextWaitSQL = `SELECT type, gate, at - ` + farAhead + ` FROM (
			SELECT type, '' AS gate, retry_at AS at FROM {schema}.inbox_aside WHERE consumer = $1 AND parked_at IS NULL AND ` + isStopped + `
			UNION ALL
			SELECT '', gate, least(next_at, nullif(probe_at, 'epoch')) FROM {schema}.inbox_gate WHERE consumer = $1
		) AS waits WHERE at IS NOT NULL ORDER BY at LIMIT 1`

	ageSQL = `UPDATE {schema}.inbox_aside SET stored_at = stored_at - d, event_time = event_time - d, parked_at = parked_at - d, restarted_at = restarted_at - d
		FROM (SELECT $2::bigint * interval '1 microsecond') AS passed(d) WHERE consumer = $1`

	ageSagasSQL = `UPDATE {schema}.saga SET started_at = started_at - d, stepped_at = stepped_at - d, stuck_at = stuck_at - d, ended_at = ended_at - d
		FROM (SELECT $2::bigint * interval '1 microsecond') AS passed(d) WHERE consumer = $1`

	// As a message in memory would, one at a gate gets three tries if their waits are short.
	// Then it is kept waiting, so that a slow machine gives it no more.
	hurryRetriesSQL = `UPDATE {schema}.inbox_aside SET retry_at = CASE WHEN tries < 3 THEN now() ELSE now() + interval '1 second' END
		WHERE consumer = $1 AND own_gate IS NOT NULL AND lease IS NULL AND parked_at IS NULL AND reason <> ''
			AND retry_at > coalesce($2::timestamptz, now()) AND retry_at <= now() + interval '1 second'`

	hurryRatesSQL = `UPDATE {schema}.inbox_gate SET next_at = NULL WHERE consumer = $1 AND next_at IS NOT NULL`
)

// Waits is what a consumer waits for, by a test's clock.
type Waits struct {
	// ReadAt is the database's time.
	ReadAt time.Time
	// NextAt is when the first wait ends, if there is one, and NextType whose it is.
	NextAt   time.Time
	NextType string
	// ShutGates wait for their rate or for a probe. They must not be asked for rows,
	// since inbox_admit takes a time so far ahead for a mistake.
	ShutGates []string
}

// KeepWaits puts the waits that began after since, by the database's clock, on a test's
// clock, which shows now. It then ends those that last no longer than until.
func (c *Consumer) KeepWaits(ctx context.Context, since, now, until time.Time) (w Waits, err error) {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(stopRetriesSQL), c.name, now, zeronull.Timestamptz(since))
	trip.Queue(c.schema.SQL(releaseRetriesSQL), c.name, until)
	trip.Queue(c.schema.SQL(stopGatesSQL), c.name, now)
	trip.Queue(c.schema.SQL(releaseGatesSQL), c.name, now) // Not by until, or a rate would gain at each stop.
	session.Scan(trip.Queue(c.schema.SQL(shutGatesSQL), c.name), &w.ShutGates)
	var gate string
	session.ScanEach(trip.Queue(c.schema.SQL(nextWaitSQL), c.name), []any{&w.NextType, &gate, &w.NextAt}, func() {
		if gate != "" {
			w.NextType, _ = SplitTurnGate(gate)
		}
	})
	session.Scan(trip.Queue(`SELECT now()`), &w.ReadAt)
	err = c.send(ctx, trip)
	return w, err
}

// Hurry is for a test that has no clock. It ends the short waits at gates that began
// after since, and returns the database's time.
func (c *Consumer) Hurry(ctx context.Context, since time.Time) (now time.Time, err error) {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(hurryRetriesSQL), c.name, zeronull.Timestamptz(since))
	trip.Queue(c.schema.SQL(hurryRatesSQL), c.name)
	session.Scan(trip.Queue(`SELECT now()`), &now)
	err = c.send(ctx, trip)
	return now, err
}

// Age makes the consumer's rows and sagas older, as if some time had passed.
func (c *Consumer) Age(ctx context.Context, passed time.Duration) error {
	trip := ownTrip()
	trip.Queue(c.schema.SQL(ageSQL), c.name, passed.Microseconds())
	trip.Queue(c.schema.SQL(ageSagasSQL), c.name, passed.Microseconds())
	return c.send(ctx, trip)
}
