package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// patience is how long a wait may go without progress.
	patience = time.Minute
	// watchEvery is slow enough to take nothing from a contestant. No figure
	// depends on it: times come from the servers' own stamps.
	watchEvery = 100 * time.Millisecond
)

// scope owns what the whole benchmark, one measure or one run has started.
type scope struct {
	*lab
	// profile is the file for this run's CPU profile, if it is to have one.
	profile  string
	fail     context.CancelCauseFunc
	cleanups []func(context.Context) error
}

// within calls fn with a new scope, and then cleans that up, newest first.
func (l *lab) within(ctx context.Context, fn func(context.Context, *scope) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	s := &scope{lab: l, fail: fail}
	err := fn(ctx, s)
	if cause := context.Cause(ctx); cause != nil {
		err = cause
	}
	for _, cleanup := range slices.Backward(s.cleanups) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		err = errors.Join(err, guarded(ctx, func() error { return cleanup(ctx) }))
		cancel()
	}
	return err
}

// guarded calls fn, which should return when ctx ends. It turns a panic into an error,
// and abandons an fn that does not return, so that neither costs the other measures.
func guarded(ctx context.Context, fn func() error) error {
	const grace = 15 * time.Second
	done := make(chan error, 1)
	go func() {
		defer func() {
			if cause := recover(); cause != nil {
				done <- fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
			}
		}()
		done <- fn()
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(grace):
		return fmt.Errorf("a step did not stop, and may disturb later measures: %w", context.Cause(ctx))
	}
}

func (s *scope) onExit(cleanup func(context.Context) error) { s.cleanups = append(s.cleanups, cleanup) }

// background runs fn until stop is called or the scope ends. Its failure ends the scope.
func (s *scope) background(ctx context.Context, fn func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := fn(ctx); err != nil && ctx.Err() == nil {
			s.fail(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	s.onExit(func(context.Context) error {
		stop()
		return nil
	})
	return stop
}

// timed runs fn once the machine has finished the work that earlier steps left behind.
func (s *scope) timed(ctx context.Context, fn func() error) error {
	err := await(ctx, "PostgreSQL to finish vacuuming", 1, func() (quiet int, err error) {
		err = s.admin.QueryRow(ctx, `SELECT (count(*) = 0)::int FROM pg_stat_activity WHERE backend_type = 'autovacuum worker'`).Scan(&quiet)
		return quiet, err
	})
	if err != nil {
		return err
	}
	syscall.Sync()
	runtime.GC()
	if s.profile == "" {
		return fn()
	}
	file, err := os.Create(s.profile)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		err = fn()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

var errStuck = errors.New("stuck")

// await polls count until it reaches want, and gives up when it stops changing.
func await(ctx context.Context, what string, want int, count func() (int, error)) error {
	return awaitWithin(ctx, patience, what, want, count)
}

func awaitWithin(ctx context.Context, patience time.Duration, what string, want int, count func() (int, error)) error {
	for last, changed := 0, time.Now(); ; {
		got, err := count()
		switch {
		case err != nil:
			return fmt.Errorf("wait for %s: %w", what, err)
		case got >= want:
			return nil
		case got != last:
			last, changed = got, time.Now()
		case time.Since(changed) > patience:
			return fmt.Errorf("wait for %s: %w at %d of %d for %s", what, errStuck, got, want, patience)
		}
		if !pace.Sleep(ctx, watchEvery) {
			return ctx.Err()
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	pace.Sleep(ctx, d)
	return ctx.Err()
}
