package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/pace"
)

// At shutdown, events in flight get drainTime, and storing the cursor and
// freeing the lease get handoverTime more.
const (
	drainTime    = 4 * time.Second
	handoverTime = 2 * time.Second
)

var errLeaseLost = errors.New("another relay has taken the lease, or the database was rewound")

// term is the time for which a relay holds the lease, and all that it keeps in
// memory meanwhile.
type term struct {
	*Relay
	number int64
	reader reader
	window *window
	keeper keeper

	lanesMu sync.Mutex
	lanes   map[string]*lane
	// start runs a worker until the term ends. Its error ends the term.
	start func(worker func(context.Context) error)
}

// acquire takes the lease and loads the stored cursor. It returns nil while
// another relay holds the lease.
func (r *Relay) acquire(ctx context.Context) (*term, error) {
	t := &term{Relay: r, lanes: map[string]*lane{}}
	t.reader.term, t.keeper.term = t, t
	c := &t.reader.cursor
	var g gap
	var compare func(context.Context) error
	err := r.db.write(ctx, leaseTimeout, func(b *pgx.Batch) {
		compare = r.lookBack(b)
		scanEach(b.Queue(r.db.sql.acquire, r.holder, r.lease.Seconds()),
			[]any{&t.number, &t.keeper.revision, &c.mark, &t.reader.markID}, func() {})
		scanEach(b.Queue(r.db.sql.loadGaps, r.holder), []any{&g.first, &g.last}, func() { c.gaps = append(c.gaps, g) })
	})
	if err == nil {
		err = compare(ctx)
	}
	if err != nil || t.number == 0 {
		return nil, err
	}
	t.keeper.mark = c.mark
	t.window = newWindow(progress{mark: c.mark, markID: t.reader.markID})
	return t, nil
}

// run publishes until ctx is done or anything fails. leaving outlasts ctx.
func (t *term) run(ctx, leaving context.Context) error {
	draining, stopDraining := pace.Linger(ctx, drainTime)
	defer stopDraining()

	workers, working := errgroup.WithContext(draining)
	t.start = func(worker func(context.Context) error) {
		workers.Go(func() error { return worker(working) })
	}
	t.start(func(working context.Context) error { return t.keeper.run(leaving, working.Done()) })
	t.start(func(working context.Context) error {
		intake, stopIntake := context.WithCancel(working)
		defer stopIntake()
		defer context.AfterFunc(ctx, stopIntake)()
		if err := t.readLog(intake); ctx.Err() == nil {
			return err
		}
		t.window.waitUntilEmpty(working)
		stopDraining()
		return nil
	})
	err := workers.Wait()
	// The cursor may have been stored since the last read.
	t.seen.revision = max(t.seen.revision, t.keeper.revision)
	if ctx.Err() != nil {
		if err := t.keeper.checkpoint(leaving); err != nil {
			t.log.Warn("the last events will be published again", "error", err)
		}
	}
	return err
}

// release frees the lease if this relay has it. Otherwise it would just expire.
func (r *Relay) release(ctx context.Context) {
	err := r.db.write(ctx, handoverTime, func(b *pgx.Batch) { b.Queue(r.db.sql.release, r.holder) })
	if err != nil {
		r.log.Debug("could not free the lease", "error", err)
	}
}

// readLog makes sure that the cursor can be trusted, then feeds the lanes.
func (t *term) readLog(ctx context.Context) error {
	if err := t.audit(ctx); err != nil {
		return err
	}
	var topics []string
	var topic string
	err := t.db.read(ctx, statementTimeout, func(b *pgx.Batch) {
		scanEach(b.Queue(t.db.sql.asideTopics), []any{&topic}, func() { topics = append(topics, topic) })
	})
	if err != nil {
		return fmt.Errorf("list the events set aside: %w", err)
	}
	t.resumeLanes(topics)
	t.start(t.releaseScheduled)
	t.start(t.cleanUp)
	return t.reader.run(ctx)
}

// fenced runs a statement that begins with inTerm and says whether it held.
func (t *term) fenced(ctx context.Context, statement string, args ...any) error {
	var held bool
	err := t.db.write(ctx, statementTimeout, func(b *pgx.Batch) {
		scanRow(b.Queue(statement, append([]any{t.holder, t.number}, args...)...), &held)
	})
	if err == nil && !held {
		return errLeaseLost
	}
	return err
}
