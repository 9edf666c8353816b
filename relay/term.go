package relay

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

// At shutdown, events in flight get drainTime, and storing the cursor and
// freeing the lease get handoverTime more.
const (
	drainTime    = 4 * time.Second
	handoverTime = 2 * time.Second
)

// term is the time for which a relay holds the lease, and all that it keeps in
// memory meanwhile.
type term struct {
	*Relay
	lease        *outboxstore.Lease
	reader       reader
	window       *follow.Window
	checkpointer checkpointer

	sendersMu sync.Mutex
	senders   map[string]*sender       // by topic
	slots     map[string]chan struct{} // by broker
	// statements has a value for each sender that is using the database.
	statements chan struct{}
	// loadedBytes is the size of the events in flight that came from outbox_aside.
	loadedBytes atomic.Int64
	// manyLogged keeps the warnings few when many topics fail.
	manyLogged pace.Trouble
	// cues is nil unless the relay is one of a Fleet's.
	cues *cues
	// start runs a worker until the term ends. Its error ends the term.
	start func(worker func(context.Context) error)
}

// acquire takes the lease and loads the stored cursor. It returns nil while
// another relay holds the lease.
func (r *Relay) acquire(ctx context.Context) (*term, error) {
	a, err := r.store.Acquire(ctx, r.holder, r.leaseTime, r.seen)
	if err == nil {
		err = r.noticeRewind(ctx, a)
	}
	if err != nil || a.Lease == nil {
		return nil, err
	}
	t := &term{Relay: r, lease: a.Lease, window: follow.NewWindow(a.Cursor), senders: map[string]*sender{}}
	t.statements, t.slots = make(chan struct{}, senderStatements), map[string]chan struct{}{}
	t.reader, t.checkpointer = reader{term: t}, checkpointer{term: t}
	t.reader.poller = follow.Poller{Store: r.store, Log: a.Lease, Cursor: a.Cursor, MarkDeleted: t.reader.markDeleted}
	return t, nil
}

// run publishes until ctx is done or anything fails. handover outlasts ctx, for the
// last checkpoint.
func (t *term) run(ctx, handover context.Context) error {
	draining, stopDraining := pace.Linger(ctx, drainTime)
	defer stopDraining()

	workers, working := errgroup.WithContext(draining)
	t.start = func(worker func(context.Context) error) {
		workers.Go(func() error { return worker(working) })
	}
	if t.cues != nil {
		t.start(t.cues.follow)
	}
	t.start(func(working context.Context) error { return t.checkpointer.run(handover, ctx.Done(), working.Done()) })
	t.start(func(working context.Context) error {
		intake, stopIntake := context.WithCancel(working)
		defer stopIntake()
		defer context.AfterFunc(ctx, stopIntake)()
		if err := t.readLog(intake); ctx.Err() == nil {
			return err
		}
		t.window.WaitUntilEmpty(working)
		stopDraining()
		return nil
	})
	err := workers.Wait()
	// The cursor may have been stored since the last read.
	t.seen.Revision = max(t.seen.Revision, t.lease.Revision)
	if ctx.Err() != nil {
		if err := t.checkpointer.checkpoint(handover); err != nil {
			t.log.Warn("the last events will be published again", "error", err)
		}
	}
	return err
}

// release frees the lease if this relay has it. Otherwise it would just expire.
func (r *Relay) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, handoverTime)
	defer cancel()
	if err := r.store.Release(ctx, r.holder); err != nil {
		r.log.Debug("could not free the lease", "error", err)
	}
}

// readLog makes sure that the cursor can be trusted, then feeds the senders.
func (t *term) readLog(ctx context.Context) error {
	if err := t.audit(ctx); err != nil {
		return err
	}
	if changed, err := t.lease.LeaveAlone(ctx, t.excluded); err != nil {
		return fmt.Errorf("record the excluded topics: %w", err)
	} else if changed {
		t.log.Info("the excluded topics have changed", "topics", t.excluded)
	}
	topics, err := t.store.AsideTopics(ctx)
	if err != nil {
		return fmt.Errorf("list the events set aside: %w", err)
	}
	t.resumeSenders(topics)
	t.start(t.releaseScheduled)
	t.start(t.cleanUp)
	t.start(t.keepReport)
	t.start(t.watchBrokers)
	t.start(t.watchOperators)
	return t.reader.run(ctx)
}
