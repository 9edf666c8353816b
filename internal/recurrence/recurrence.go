// Package recurrence works out the ticks of a recurring event. A tick depends only
// on the rule, never on when it was declared or who asks, so every instance names
// the same ticks, also after the database has gone back.
package recurrence

import (
	"errors"
	"fmt"
	"strings"
	"time"
	_ "time/tzdata" // for images that have no time zones of their own

	cron "github.com/netresearch/go-cron"
)

// The SQL function recur has the same limits.
const (
	minEvery     = time.Second
	maxEvery     = 366 * 24 * time.Hour
	maxCronBytes = 255
)

// searchYears covers the rarest date, a fifth Monday in February.
const searchYears = 40

// Rule says when an event recurs. It converts from outbox.Recurrence.
type Rule struct {
	Cron       string
	TimeZone   string
	Every      time.Duration
	SkipMissed bool
}

// Schedule is a rule that has been checked.
type Schedule struct {
	rule Rule
	// wall matches what a wall clock shows. It is given times in UTC, so it never
	// meets daylight saving time, which nextByCron deals with.
	wall *cron.SpecSchedule
	zone *time.Location
}

// Parse checks a rule.
func Parse(r Rule) (*Schedule, error) {
	switch {
	case (r.Cron == "") == (r.Every == 0):
		return nil, errors.New("give either a cron expression or an interval")
	case r.Cron != "":
		return parseCron(r)
	case r.TimeZone != "":
		return nil, errors.New("a time zone is set with an interval, which knows no time of day: use a cron expression")
	case r.Every < minEvery || r.Every > maxEvery:
		return nil, fmt.Errorf("the interval %s is out of range: use 1 second to 366 days", r.Every)
	}
	return &Schedule{rule: r}, nil
}

func parseCron(r Rule) (*Schedule, error) {
	zone, err := time.LoadLocation(r.TimeZone)
	if err != nil || zone == time.Local {
		return nil, fmt.Errorf("the time zone %.80q is unknown: give a name such as Europe/Berlin", r.TimeZone)
	}
	const hint = `give minute, hour, day, month and weekday, such as "30 2 * * *"`
	// The library would take a time zone or an interval from the expression.
	if len(r.Cron) > maxCronBytes || strings.Contains(r.Cron, "=") || strings.HasPrefix(r.Cron, "@every") {
		return nil, fmt.Errorf("the cron expression %.80q is invalid: %s", r.Cron, hint)
	}
	const options = cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor | cron.Extended | cron.DowOrDom
	parsed, err := cron.MustNewParser(options).WithMaxSearchYears(searchYears).Parse(r.Cron)
	if err != nil {
		return nil, fmt.Errorf("the cron expression %.80q is invalid (%w): %s", r.Cron, err, hint)
	}
	wall, ok := parsed.(*cron.SpecSchedule)
	if !ok || wall.Minute == 0 || wall.Hour == 0 {
		return nil, fmt.Errorf("the cron expression %.80q is invalid: %s", r.Cron, hint)
	}
	wall.Location = time.UTC
	if wall.Next(time.Unix(0, 0)).IsZero() {
		return nil, fmt.Errorf("the cron expression %.80q matches no date: check its day and month", r.Cron)
	}
	return &Schedule{rule: r, wall: wall, zone: zone}, nil
}

// Next returns the first tick after a time.
func (s *Schedule) Next(after time.Time) time.Time {
	if s.wall != nil {
		return s.nextByCron(after.UTC())
	}
	every := s.rule.Every.Microseconds()
	return time.UnixMicro((after.UnixMicro()/every + 1) * every).UTC()
}

// nextByCron goes through the zone's periods, in each of which its offset is constant.
//
// Where the clocks change, an expression for every hour just follows them, and so
// keeps its pace. Any other names times of day, each of which must come once that
// day: one that is skipped comes at the change, and one that repeats the first time.
func (s *Schedule) nextByCron(after time.Time) time.Time {
	const everyHour = 1<<24 - 1
	timesOfDay := s.wall.Hour&everyHour != everyHour
	from := after.Truncate(time.Second).Add(time.Second)
	// The search starts in the period of after itself, which may end in a change at from.
	for within := after; ; within = from {
		start, end := within.In(s.zone).ZoneBounds()
		if !end.IsZero() && !end.After(within) {
			// Past a zone's listed changes, Go ends a leap year's last period a day early.
			end = within.Add(24 * time.Hour)
		}
		offset := s.offsetAt(within)
		shown := s.wall.Next(from.Add(offset - time.Second))
		tick := shown.Add(-offset)
		switch {
		case end.IsZero() || tick.Before(end):
			if !timesOfDay || start.IsZero() || !shown.Before(start.Add(s.offsetAt(start.Add(-time.Second)))) {
				return tick
			}
			from = tick.Add(time.Second) // The clocks showed this before they were set back.
		case timesOfDay && shown.Before(end.Add(s.offsetAt(end))):
			return end.UTC()
		default:
			from = end.UTC()
		}
	}
}

func (s *Schedule) offsetAt(t time.Time) time.Duration {
	_, seconds := t.In(s.zone).Zone()
	return time.Duration(seconds) * time.Second
}

// Due returns up to most of the ticks that are to be enqueued now, given that those
// up to doneUntil have been.
func (s *Schedule) Due(doneUntil, now time.Time, most int) (ticks []time.Time) {
	if s.rule.SkipMissed {
		doneUntil = s.justBeforeLatest(doneUntil, now)
	}
	for tick := s.Next(doneUntil); !tick.After(now) && len(ticks) < most; tick = s.Next(tick) {
		ticks = append(ticks, tick)
	}
	return ticks
}

// justBeforeLatest returns a time, from or later, with at most one tick between it
// and now. It halves the span, so a long outage costs no more than a short one.
func (s *Schedule) justBeforeLatest(from, now time.Time) time.Time {
	for until := now; until.Sub(from) > minEvery; {
		if middle := from.Add(until.Sub(from) / 2); s.Next(middle).After(now) {
			until = middle
		} else {
			from = middle
		}
	}
	return from
}
