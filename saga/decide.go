package saga

import (
	"time"

	"github.com/pgonce/pgonce/internal/sagastore"
)

// action is what a message does to a saga. Its value is the word in the history.
type action string

const (
	start    action = "start"
	step     action = "step"
	deadline action = "deadline"
	late     action = "late"
	// keep stores an event until the start comes.
	keep action = "early"
	// unhandled is an event for which the saga has no function in its present status.
	unhandled action = "unhandled"
	// stale is a deadline that was cleared or replaced after its event had gone out.
	stale action = "stale deadline"
	// refuse parks the message. The saga has no history any more.
	refuse action = "refused"
)

// roles says which functions are registered for a type of event.
type roles struct{ start, step, late bool }

func decide(status sagastore.Status, has roles) action {
	switch status {
	case sagastore.Unstarted:
		if has.start {
			return start
		}
		return keep
	case sagastore.Running:
		if has.step {
			return step
		}
		return unhandled
	case sagastore.Failed:
		if has.late {
			return late
		}
		return unhandled
	case sagastore.Completed:
		return unhandled
	default:
		return refuse
	}
}

// stuckAt is when a saga that steps now counts as stuck, or zero for never. The
// column is indexed, so it is rounded up by at most a sixtieth: steps that follow
// each other quickly then leave it as it is, and write to no index.
func stuckAt(now time.Time, after time.Duration) time.Time {
	if after < 0 {
		return time.Time{}
	}
	grain := after / 60
	return now.Add(after).Truncate(grain).Add(grain)
}
