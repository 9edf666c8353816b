package inboxstore

import (
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// A claim is followed by a check for obstacles: rows aside, and the horizon.
// Every message pays for it, and the full check, inbox_obstacles, costs more than
// the claim itself. So while the tables are small, as they usually are, a lean
// check reads them whole and only says whether the full one is needed.
//
// The lean check must not be used on large tables. Nor could it use their indexes
// instead: PostgreSQL would keep the plan that it made while they were empty.
const (
	obstaclesSQL = `SELECT * FROM {schema}.inbox_obstacles($1, $2, $3, $4, $5, $6, $7, $8)`
	areSmallSQL  = `SELECT pg_relation_size('{schema}.inbox_aside') + pg_relation_size('{schema}.inbox_consumer') <= 6 * 8192`

	// IS TRUE keeps PostgreSQL from opening an index. For several messages $3 and $4
	// are NULL, and any row of the consumer's counts.
	leanCheckSQL = `SELECT EXISTS (SELECT FROM {schema}.inbox_consumer WHERE (consumer = $1 AND horizon <= $2) IS TRUE)
		AND NOT EXISTS (SELECT FROM {schema}.inbox_aside WHERE (consumer = $1 AND (key <> $3 AND biz_id <> $4) IS NOT TRUE) IS TRUE)
		AND current_setting('transaction_isolation') = 'read committed' AND NOT row_security_active('{schema}.inbox_aside'::regclass)`

	andEpoch = `, epoch FROM {schema}.inbox_current_epoch()`
)

// smallFor is how long the tables are taken to stay small. If they have grown in
// that time, the lean check is slower but no less right.
const smallFor = 100 * time.Millisecond

// checks holds those statements, each also in a form that reads the epoch.
type checks struct {
	obstacles                    string
	areSmall, areSmallAndEpoch   string
	leanCheck, leanCheckAndEpoch string
	// smallAt is when the tables were last seen to be small.
	smallAt atomic.Pointer[time.Time]
}

func newChecks(s schema.Name) *checks {
	return &checks{
		obstacles: s.SQL(obstaclesSQL),
		areSmall:  s.SQL(areSmallSQL), areSmallAndEpoch: s.SQL(areSmallSQL + andEpoch),
		leanCheck: s.SQL(leanCheckSQL), leanCheckAndEpoch: s.SQL(leanCheckSQL + andEpoch),
	}
}

// queueCheck must follow the claim. Unless epoch is nil, it gets the database's epoch.
func (g *Claiming) queueCheck(trip *pgx.Batch, epoch *int64) {
	c := g.consumer.checks
	areSmall, leanCheck, answers := c.areSmall, c.leanCheck, []any{nil}
	if epoch != nil {
		areSmall, leanCheck, answers = c.areSmallAndEpoch, c.leanCheckAndEpoch, []any{nil, epoch}
	}

	if at := c.smallAt.Load(); at == nil || time.Since(*at) > smallFor {
		g.queueObstacles(trip)
		trip.Queue(areSmall).QueryRow(func(row pgx.Row) error {
			var small bool
			answers[0] = &small
			err := row.Scan(answers...)
			if small {
				c.smallAt.Store(new(time.Now()))
			}
			return err
		})
		return
	}

	oldest := &g.claims[0]
	for i := range g.claims {
		if m := &g.claims[i]; oldest.Time.IsZero() || !m.Time.IsZero() && m.Time.Before(oldest.Time) {
			oldest = m
		}
	}
	var key, bizID any
	if len(g.bids) == 1 {
		key, bizID = oldest.Key.Key, oldest.Identity.BizID
	}
	answers[0] = &g.obstaclesKnown // there are none
	session.Scan(trip.Queue(leanCheck, g.consumer.name, timeOrInfinity(oldest.Time), key, bizID), answers...)
}

func (g *Claiming) queueObstacles(trip *pgx.Batch) {
	var (
		c, n = g.consumer, len(g.rows)
		ids  = newColumns(n)

		times, topics, keys = make([]pgtype.Timestamptz, n), make([]string, n), make([]string, n)
	)
	for i, row := range g.rows {
		m := &g.claims[row.bids[0].claim]
		ids.add(row.bids[0].Parts)
		times[i], topics[i], keys[i] = timeOrInfinity(m.Time), m.Key.Topic, m.Key.Key
	}
	var place int
	var found Finding
	// A message that is aside is a duplicate even if someone has deleted its claim.
	session.ScanEach(trip.Queue(c.checks.obstacles, c.name, ids.bizIDs, ids.sources, ids.types, ids.occurrences, times, topics, keys),
		[]any{&place, &found.RowsAhead, &found.TooOld, &found.FirstClaimed, &found.Gated}, func() { g.rows[place-1].found.add(found) })
	g.obstaclesKnown = true
}
