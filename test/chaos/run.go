package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/test/chaos/check"
)

const (
	// A round's messages are spread over roundLength. Those of its last
	// tailLength come ever slower, so that some flow for as long as its faults go on.
	roundLength = 50 * time.Second
	tailLength  = 15 * time.Second
	feedPause   = 100 * time.Millisecond
	// flowWait is how long a fault waits for traffic to hit.
	flowWait = 3 * time.Second
)

// run is one chaos run.
type run struct {
	world
	options
	began   time.Time
	out     io.Writer
	journal *log.Logger
	// fail ends the run. The first cause is kept.
	fail context.CancelCauseFunc

	committed, applied atomic.Int64
	// due is how many messages belong to rounds whose faults are over.
	due atomic.Int64

	// truncation is set by an unclean election, until its round ends with a repair.
	truncation *truncation
	// repaired has the events that repairs have sent again.
	repaired map[check.Operation]bool
}

func runChaos(parent context.Context, opts options, out io.Writer) (err error) {
	logs, err := os.MkdirTemp("", "pgonce-chaos-")
	if err != nil {
		return err
	}
	defer func() {
		if err == nil {
			err = os.RemoveAll(logs)
		} else {
			err = fmt.Errorf("%w\nThe logs are in %s. The same schedule: make chaos ARGS='%s'", err, logs, opts.args())
		}
	}()
	journal, err := os.Create(filepath.Join(logs, "run.log"))
	if err != nil {
		return err
	}
	defer journal.Close()

	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	r := &run{
		world: world{logs: logs}, options: opts, began: time.Now(), fail: fail, repaired: map[check.Operation]bool{},
		out: io.MultiWriter(out, journal), journal: log.New(journal, "", log.Ltime|log.Lmicroseconds),
	}
	r.say("%d messages, mode %s, seed %d: starting the servers", opts.messages, opts.mode, opts.seed)
	defer func() { err = errors.Join(err, r.close()) }()
	if err := r.build(ctx, opts, fail); err != nil {
		return err
	}

	var watcher sync.WaitGroup
	watcher.Go(func() { r.watch(ctx) })
	for _, at := range []*site{r.producerSite, r.consumerSite} {
		watcher.Go(func() {
			if err := at.keepPgBouncer(ctx, r.say); err != nil {
				fail(err)
			}
		})
	}
	if err := r.play(ctx); err != nil {
		fail(err)
	}
	failure := context.Cause(ctx)
	fail(nil)
	watcher.Wait()
	if parent.Err() != nil {
		return errors.New("the run was interrupted")
	}
	return r.conclude(parent, failure, journal)
}

// say prints a line of progress.
func (r *run) say(format string, args ...any) {
	_, _ = fmt.Fprintf(r.out, "%4.0fs  %s\n", time.Since(r.began).Seconds(), fmt.Sprintf(format, args...))
}

// note adds a line to run.log, timed like the members' logs.
func (r *run) note(format string, args ...any) { r.journal.Printf(format, args...) }

func (r *run) play(ctx context.Context) error {
	for _, m := range r.members() {
		if err := m.start(); err != nil {
			return err
		}
	}
	if r.kafka != nil {
		if err := r.until(ctx, "every replica is in sync", func(context.Context) error { return r.kafka.whole() }); err != nil {
			return err
		}
	}
	rounds := r.plan()
	var previous round
	for i, round := range rounds {
		r.say("round %d of %d", i+1, len(rounds))
		if err := r.playRound(ctx, previous, round); err != nil {
			return err
		}
		previous = round
	}
	r.say("the faults are over; draining")
	if r.mode == checkoutMode {
		return r.drainShop(ctx)
	}
	return r.drain(ctx)
}

func (r *run) playRound(ctx context.Context, previous, round round) error {
	feeding, stopFeeding := context.WithCancel(ctx)
	var feeder, faults sync.WaitGroup
	feeder.Go(func() { r.feed(feeding, previous.allowance, round.allowance) })
	for _, steps := range round.tracks {
		faults.Go(func() {
			for _, s := range steps {
				if err := r.inject(ctx, s); err != nil {
					r.fail(fmt.Errorf("%s: %w", s.name, err))
					return
				}
			}
		})
	}
	faults.Wait()
	stopFeeding()
	feeder.Wait()
	r.due.Store(round.messages)

	if r.truncation != nil {
		return r.repair(ctx, round)
	}
	// Waiting for slow consumers keeps the faults spread over all of the messages.
	return r.until(ctx, "the round's messages are committed, and half of them applied", func(ctx context.Context) error {
		if err := r.db.Allow(ctx, round.allowance); err != nil {
			return err
		}
		committed, applied := r.committed.Load(), r.applied.Load()
		if committed < round.messages || applied < (previous.messages+round.messages)/2 {
			return fmt.Errorf("%d are committed and %d applied", committed, applied)
		}
		return nil
	})
}

// feed raises the producers' allowance towards last, until ctx is done.
func (r *run) feed(ctx context.Context, first, last int64) {
	tail := time.Now().Add(roundLength - tailLength)
	for allowed := float64(first); pace.Sleep(ctx, feedPause); {
		spread := tailLength + time.Until(tail).Abs()
		allowed += (float64(last) - allowed) * float64(feedPause) / float64(spread)
		// A failure, as when PostgreSQL is down, is made good by the next call.
		_ = r.db.Allow(ctx, int64(allowed))
	}
}

// inject counts a fault only when it has happened.
func (r *run) inject(ctx context.Context, s step) error {
	if err := sleep(ctx, s.pause); err != nil {
		return err
	}
	applied, deadline := r.applied.Load(), time.Now().Add(flowWait)
	for r.applied.Load() == applied && time.Now().Before(deadline) {
		if err := sleep(ctx, feedPause); err != nil {
			return err
		}
	}
	r.note("begin: %s", s.name)
	if err := s.inject(r, ctx, s); err != nil {
		return err
	}
	r.note("end: %s", s.name)
	r.tally.Add(s.name, 1)
	return nil
}
