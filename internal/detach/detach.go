// Package detach calls code that may ignore its context, such as a user's
// handler or a broker's client, without having to wait for it for ever.
package detach

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

// ErrLeftRunning says that a call has not returned, and was left to end by itself.
var ErrLeftRunning = errors.New("no answer in time")

// Call runs fn on a goroutine of its own, and returns its result. A panic becomes
// an error. Once ctx is done fn has grace to return, and after that the error
// wraps both [ErrLeftRunning] and the context's.
func Call[T any](ctx context.Context, grace time.Duration, fn func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errGoexit}
		defer func() {
			if cause := recover(); cause != nil {
				r.err = Panicked(cause)
			}
			done <- r
		}()
		r.value, r.err = fn()
	}()
	var r result
	select {
	case r = <-done:
	case <-ctx.Done():
		select {
		case r = <-done:
		case <-time.After(grace):
			r.err = fmt.Errorf("%w: %w", ErrLeftRunning, ctx.Err())
		}
	}
	return r.value, r.err
}

var errGoexit = errors.New("it called runtime.Goexit")

// Panicked turns what recover returned into an error, with the stack.
func Panicked(cause any) error { return fmt.Errorf("panic: %v\n%s", cause, debug.Stack()) }
