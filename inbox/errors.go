package inbox

import (
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/safe"
)

// Permanent marks a handler's error as one that no retry can mend: the message
// is parked at once. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &permanentError{err}
}

// RetryAfter asks for the message again after delay, at no cost in attempts.
// Later messages of its key wait. It is an error even if err is nil.
func RetryAfter(delay time.Duration, err error) error {
	if err == nil {
		err = errors.New("the handler asked for a retry")
	}
	return &retryAfterError{err, delay}
}

type permanentError struct{ error }

func (e *permanentError) Unwrap() error { return e.error }

type retryAfterError struct {
	error
	delay time.Duration
}

func (e *retryAfterError) Unwrap() error { return e.error }

// RetryAfter lets other packages recognize the error.
func (e *retryAfterError) RetryAfter() time.Duration { return e.delay }

var (
	// The setting's name follows: see timeoutError.
	errTimeout  = errors.New("the handler ran past")
	errStopping = errors.New("the inbox is stopping")
)

// describe makes an error fit to store and to log. Formatting it through fmt
// survives an Error method that panics, as that of a nil pointer does.
func describe(err error) string {
	const maxBytes = 2000
	return safe.Text(fmt.Sprint(err), maxBytes)
}
