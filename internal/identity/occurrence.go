package identity

import (
	"fmt"
	"strings"
	"time"
)

const atLayout = "at:2006-01-02T15:04:05.000000Z"

// OccurrenceOf is the default occurrence of an event that is scheduled for a time, or
// else after a delay. The SQL function occurrence_of gives the same results.
func OccurrenceOf(at time.Time, delay time.Duration) string {
	if !at.IsZero() {
		return at.UTC().Format(atLayout)
	}
	seconds := fmt.Sprintf("%d.%06d", delay/time.Second, delay%time.Second/time.Microsecond)
	return "after:" + strings.TrimSuffix(strings.TrimRight(seconds, "0"), ".") + "s"
}

// TimeOf reverses OccurrenceOf. It returns the zero time unless that was given a time.
func TimeOf(occurrence string) time.Time {
	t, _ := time.Parse(atLayout, occurrence)
	return t
}
