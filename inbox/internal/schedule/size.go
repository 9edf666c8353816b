package schedule

import "time"

// outcome is what a transaction says about the size of the next.
type outcome uint8

const (
	nothingLearned outcome = iota
	// committed lets transactions grow. So does handled, in which a handler has also run.
	committed
	handled
	// tooEarly starts again from one job: see size.proven.
	tooEarly
	tooSlow
	collided
	changedSettings
)

// cautionTime is how long after a deadlock or a timeout transactions grow slowly.
const cautionTime = 30 * time.Second

// size decides how many jobs of a class share a transaction.
type size struct {
	most, current int
	// proven is set once a handler of the class has come back. Until then it
	// gets one message, and twice as many after each success, so that every
	// restart gets closer to a message that crashes the process.
	proven bool

	shared        int // transactions in flight with more than one job
	cautiousUntil time.Time
	serialUntil   time.Time
}

func (z *size) room(now time.Time) int {
	// Batches that lock the same rows would go on deadlocking, a second each
	// time. One batch beside single messages does not.
	if z.shared > 0 && now.Before(z.serialUntil) {
		return 1
	}
	return z.current
}

func (z *size) begin(jobs int) {
	if jobs > 1 {
		z.shared++
	}
}

func (z *size) end(jobs int, o outcome, now time.Time) {
	if jobs > 1 {
		z.shared--
	}
	z.proven = z.proven || o == handled
	switch {
	case (o == committed || o == handled) && jobs >= z.current && z.current < z.most:
		if now.Before(z.cautiousUntil) {
			z.current++
		} else {
			z.current = min(2*z.current, z.most)
		}
	case o == tooEarly:
		z.current = 1
	case o == changedSettings:
		z.current, z.most = 1, 1
	case (o == tooSlow || o == collided) && jobs > 1:
		z.current = min(z.current, jobs/2)
		z.cautiousUntil = now.Add(cautionTime)
		if o == collided {
			z.serialUntil = z.cautiousUntil
		}
	}
}
