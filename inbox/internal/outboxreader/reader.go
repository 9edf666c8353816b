package outboxreader

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/cursor"
	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

const (
	// At the end of a term the inbox gets drainTime to answer for its events. At
	// shutdown, storing the cursor and freeing the lease get the rest of shutdownTime.
	drainTime    = 4500 * time.Millisecond
	shutdownTime = 6 * time.Second

	standbyPoll = 400 * time.Millisecond
	// statementTimeout turns a silent connection into an error.
	statementTimeout = 5 * time.Second
)

// Deliver hands events to the inbox, which calls done once for each: with nil if it
// is finished, and otherwise it must come again.
type Deliver func(ctx context.Context, events []*follow.Event, done func(*follow.Event, error))

// Config is all checked.
type Config struct {
	Pool   *pgxpool.Pool
	Schema schema.Name
	// Topics is sorted.
	Topics    []string
	Lease     time.Duration
	Retention outboxstore.Retention
	// Places is the consumer's database.
	Places  *place.Store
	Deliver Deliver
	Log     *slog.Logger
}

// Reader follows one outbox for one instance of a consumer.
type Reader struct {
	Config
	store  *outboxstore.Store
	holder string
	// outbox names the cursor. sameDatabase says that the claims go back whenever the events do.
	outbox       string
	sameDatabase bool
	// seen is the last read's mark, which is ahead of the stored one.
	seen place.Cursor
	// foundSkipped says that an audit has found events behind the cursor, so the next term must start over.
	foundSkipped atomic.Bool
	// unanswered counts the events that the inbox has, from all terms.
	unanswered atomic.Int64

	started              atomic.Bool
	trouble, otherTopics pace.Trouble
}

// New does not connect.
func New(cfg Config) *Reader {
	host, _ := os.Hostname()
	holder := fmt.Sprintf("%s/%d/%s", safe.Text(host, 200), os.Getpid(), rand.Text()[:8])
	return &Reader{Config: cfg, store: outboxstore.New(cfg.Pool, cfg.Schema), holder: holder}
}

// Ready returns nil while the reader reads or stands by.
func (r *Reader) Ready() error {
	if err := r.trouble.Err(); err != nil || r.started.Load() {
		return err
	}
	return errors.New("connecting to the outbox")
}

// Run reads whenever this instance holds the lease, until ctx is done. It returns an
// error only at start, for a mistake in the set-up.
func (r *Reader) Run(ctx context.Context) error {
	handover, cancel := pace.Linger(ctx, shutdownTime)
	defer cancel()
	defer r.release(handover)
	pause := pace.Backoff(50*time.Millisecond, 2*time.Second)
	for {
		began := time.Now()
		released, err := r.serveTerm(ctx, handover)
		if ctx.Err() != nil {
			return nil
		}
		if session.Code(err) == pgerrcode.InsufficientPrivilege {
			err = fmt.Errorf("%w; in the outbox's database a reader needs the grants that docs/deploying.md lists for the relay", err)
		}
		if !r.started.Load() && schema.Misconfigured(err) {
			return err
		}
		if err == nil || time.Since(began) > 10*time.Second {
			pause.Reset()
		}
		wait := standbyPoll
		if err != nil {
			if wait = pause.NextBackOff(); released {
				wait += 2 * standbyPoll // so that another instance gets there first
			}
			if errors.Is(err, outboxstore.ErrLeaseLost) || errors.Is(err, cursor.ErrReset) {
				err = errors.New("another instance has taken over, the reader was dropped, or the outbox has gone back")
			}
			if r.trouble.Fail(err) {
				r.Log.Warn("not reading the outbox; will start again from the stored cursor", "error", err)
			}
		}
		if !pace.Sleep(ctx, wait) {
			return nil
		}
	}
}

// serveTerm reads for one term if the lease is free, and returns nil if it is not.
//
// An instance that cannot begin releases the lease. The fault may be its own, such as a
// pool that leads to a replica, and each attempt would otherwise renew the lease.
func (r *Reader) serveTerm(ctx, handover context.Context) (released bool, _ error) {
	limited, cancel := context.WithTimeout(ctx, 2*statementTimeout)
	defer cancel()
	// The outbox is asked first, so an instance that is cut off from it lets its lease run out.
	if r.outbox == "" || r.trouble.Err() != nil {
		if err := r.findCursor(limited); err != nil {
			return false, err
		}
	}
	lease, stored, err := r.Places.TakeCursor(limited, r.outbox, r.holder, r.Lease)
	switch {
	case err != nil:
		return false, err
	case stored.Outbox == "":
		return false, place.ErrRewound // to before the cursor was added
	case lease == nil:
		r.standBy(stored)
		return false, nil
	}
	t, err := r.begin(limited, lease, stored)
	if err != nil {
		r.release(handover)
		return true, err
	}
	return false, t.run(ctx, handover)
}

func (r *Reader) standBy(active place.Cursor) {
	if r.works() {
		r.Log.Info("standing by: another instance reads the outbox")
	}
	// This is brief in a rolling update, which an unready instance would stall.
	if len(active.Topics) > 0 && !slices.Equal(active.Topics, r.Topics) && r.otherTopics.Fail(nil) {
		r.Log.Warn("the instance that reads the outbox has other topics, and this one's wait for it to stop: give all instances of a consumer the same topics",
			"topics", r.Topics, "active_topics", active.Topics)
	}
}

// works records a success, and reports whether it is the first since the start or a failure.
func (r *Reader) works() bool {
	recovered := r.trouble.Clear()
	return !r.started.Swap(true) || recovered
}

// findCursor names the outbox, and makes sure that the consumer has a cursor in it.
//
// An outbox that was restored into another cluster has a new name. It keeps its cursor
// if it has the very event at that cursor's mark. An older backup lacks that event, but the
// reader's report in it names the cursor. begin then finds out how far the outbox has gone back.
func (r *Reader) findCursor(ctx context.Context) error {
	if err := r.store.CheckSchema(ctx); err != nil {
		return fmt.Errorf("the outbox: %w", err)
	}
	theirs, err := place.Database(ctx, r.Pool)
	if err != nil {
		return fmt.Errorf("the outbox: %w", err)
	}
	ours, err := r.Places.Database(ctx)
	if err != nil {
		return err
	}
	cursors, err := r.Places.Cursors(ctx)
	if err != nil {
		return err
	}
	outbox := string(r.Schema) + " in " + theirs
	if !slices.ContainsFunc(cursors, func(c place.Cursor) bool { return c.Outbox == outbox }) {
		var inbox, formerly string
		for _, c := range cursors {
			at, err := r.store.Probe(ctx, c.Mark)
			if err != nil {
				return err
			}
			reported, err := r.store.ReaderPlace(ctx, outboxstore.ReaderName{Consumer: r.Places.Consumer(), Inbox: c.Inbox})
			if err != nil {
				return err
			}
			if inbox = c.Inbox; at.ID != "" && at.ID == c.MarkID || formerly == "" && reported.KnownAs == c.Outbox {
				formerly = c.Outbox
			}
		}
		if err := r.Places.AddCursor(ctx, outbox, cmp.Or(inbox, string(r.Places.Schema())+" in "+ours), formerly); err != nil {
			return err
		}
	}
	r.outbox, r.sameDatabase = outbox, theirs == ours
	return nil
}

// release frees the lease if this instance has it. Otherwise it would just expire.
func (r *Reader) release(ctx context.Context) {
	if r.outbox == "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if err := r.Places.ReleaseCursor(ctx, r.outbox, r.holder); err != nil {
		r.Log.Debug("could not free the lease", "error", err)
	}
}
