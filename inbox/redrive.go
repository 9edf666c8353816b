package inbox

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	pollEvery   = time.Second
	pollSpacing = 100 * time.Millisecond

	// littleAsideBytes is a size of inbox_aside that any plan reads quickly.
	littleAsideBytes = 64 << 10

	// exactParts is the length of inbox_aside.exact.
	exactParts = 7

	// replan is the mode of statements whose best plan changes as their table grows.
	replan = pgx.QueryExecModeExec
)

// asideRow is the row of inbox_aside that an item was read from.
type asideRow struct {
	seq      int64
	attempts int
	forced   bool
	// unclaimed means that it was parked without an identity, and has one now.
	unclaimed bool
}

// watch keeps giving turns to the keys whose oldest row is due.
func (r *run) watch(ctx context.Context, wait time.Duration) {
	for pace.Sleep(ctx, pollSpacing) {
		select {
		case <-ctx.Done():
			return
		case <-r.nudge:
		case <-time.After(wait - pollSpacing):
		}
		var err error
		if wait, err = r.poll(ctx); ctx.Err() == nil && !isConflict(err) {
			r.health.polled(r.schema.Explain(err))
		}
	}
}

func (r *run) pollSoon() {
	select {
	case r.nudge <- struct{}{}:
	default:
	}
}

// poll returns how long the next one may wait.
func (r *run) poll(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	if err := r.readIntercepts(ctx); err != nil {
		return pollEvery, err
	}
	var (
		failing      int
		asideBytes   int64
		topics, keys []string
		seconds      float64
	)
	if err := r.pool.QueryRow(ctx, r.sql.due, r.cfg.Consumer).Scan(&failing, &asideBytes, &topics, &keys, &seconds); err != nil {
		return pollEvery, err
	}
	r.full.Store(failing >= r.cfg.MaxFailingKeys)
	r.littleAside.Store(asideBytes <= littleAsideBytes)
	for i := range keys {
		r.queue.addRedrive(topics[i], keys[i], r.redriven)
	}
	return min(pollEvery, time.Duration(seconds*float64(time.Second))), nil
}

func (r *run) readIntercepts(ctx context.Context) error {
	var (
		id         Identity
		reason     string
		intercepts = map[Identity]string{}
	)
	rows, _ := r.pool.Query(ctx, r.sql.intercepts, r.cfg.Consumer)
	if _, err := pgx.ForEachRow(rows, []any{&id.Source, &id.Type, &id.BizID, &id.Occurrence, &reason}, func() error {
		intercepts[id] = reason
		return nil
	}); err != nil {
		return err
	}
	r.intercepts.Store(&intercepts)
	if len(intercepts) == 0 {
		return nil
	}
	_, err := r.pool.Exec(ctx, r.sql.settleIntercepts, replan, r.cfg.Consumer)
	return err
}

// redrive gives the oldest row of a key its next step.
func (w *worker) redrive(ctx context.Context, it *item) *failure {
	if it.row == nil {
		if err := w.load(ctx, it); errors.Is(err, pgx.ErrNoRows) {
			it.result = idle
			return nil
		} else if err != nil {
			return ownFailure(err)
		}
	}
	if it.setback != nil {
		return w.setBack(ctx, it)
	}

	var trip pgx.Batch
	var taken bool
	trip.BeginTx(pgx.TxOptions{})
	trip.Queue(w.sql.take, w.cfg.Consumer, w.idleLimit(), it.lane.topic, it.lane.key, it.row.seq, it.row.attempts).
		QueryRow(func(row pgx.Row) error { return row.Scan(&taken) })
	if it.row.unclaimed && it.route != ignored {
		w.claims.queue(&trip, w.run, []*item{it})
	}
	l, err := w.open(ctx, it.route.viaSQL, &trip)
	if err != nil {
		return ownFailure(err)
	}
	defer l.release(ctx)

	var fresh []*item
	switch {
	case !taken:
		it.result = idle
		return nil
	case it.route == ignored:
		it.result = skipped
	case it.result != pending: // its new identity is a duplicate
	case it.row.unclaimed && !it.row.forced && w.claims.unprovable(0):
		it.setback = parkFor(errUnprovable)
		return nil
	default:
		it.result, fresh = applied, []*item{it}
	}
	// Its waits are kept in PostgreSQL, where other instances see them.
	it.history.tries = quickTries
	return w.handleAndCommit(ctx, l, fresh)
}

// load reads a key's oldest row into it, if that row is due.
func (w *worker) load(ctx context.Context, it *item) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	var (
		row            asideRow
		m              Message
		eventTime      *time.Time
		exact, headers [][]byte
	)
	if err := w.pool.QueryRow(ctx, w.sql.head, replan, w.cfg.Consumer, it.lane.topic, it.lane.key).
		Scan(&row.seq, &row.attempts, &row.forced, &eventTime, &it.origin, &exact, &headers, &m.Payload); err != nil {
		return err
	}
	for i, part := range [exactParts]*string{&m.Topic, &m.Key, &m.Source, &m.Type, &m.BizID, &m.Occurrence, &m.ID} {
		if i < len(exact) {
			*part = string(exact[i])
		}
	}
	m.Headers = make(map[string]string, len(headers)/2)
	for i := 0; i+1 < len(headers); i += 2 {
		m.Headers[string(headers[i])] = string(headers[i+1])
	}
	if eventTime != nil {
		m.Time = eventTime.UTC()
	}
	if m.Source == "" {
		rec := Record{Topic: m.Topic, Key: m.Key, Headers: m.Headers, Payload: m.Payload, Time: m.Time, Origin: it.origin}
		if m.Key == m.BizID {
			rec.Key = ""
		}
		if identified, err := read(rec, w.cfg.Identify); err != nil {
			it.setback = parkFor(err)
		} else {
			m, row.unclaimed = identified, true
			if m.formerly.Source == "" {
				m.formerly = Identity{} // that is this row's own claim, and makes it no duplicate
			}
		}
	}
	it.Message, it.stored, it.route, it.row = m, m.stored(), w.routes.ofMessage(&m), &row
	it.history.attempts = row.attempts
	return nil
}

// setBack records the failure of a row that stays aside.
func (w *worker) setBack(ctx context.Context, it *item) *failure {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	s := it.setback
	tag, err := w.pool.Exec(ctx, w.sql.setBack, replan, w.cfg.Consumer, it.lane.topic, it.lane.key, it.row.seq, it.row.attempts,
		it.history.attempts, s.reason, s.unprovable, s.park, s.delay.Microseconds())
	if err != nil {
		return ownFailure(err)
	}
	if it.result = idle; s.park && tag.RowsAffected() > 0 {
		it.result = parked
	}
	if s.delay < pollEvery {
		w.pollSoon()
	}
	return nil
}
