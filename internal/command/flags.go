package command

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/operatordb"
)

const day = 24 * time.Hour

// duration is a flag that also takes days, and "forever" as a negative value.
type duration struct {
	time.Duration
	mayBeForever, mayBeZero bool
}

func (*duration) Type() string { return "duration" }

func (d *duration) String() string {
	if d.Duration > 0 && d.Duration%day == 0 {
		return fmt.Sprintf("%dd", d.Duration/day)
	}
	return d.Duration.String()
}

func (d *duration) Set(text string) error {
	if d.mayBeForever && strings.EqualFold(strings.TrimSpace(text), "forever") {
		d.Duration = -1
		return nil
	}
	value, ok := parseDuration(text)
	switch {
	case d.mayBeForever && (!ok || value == 0):
		return errors.New("give a duration above zero, such as 12h or 7d, or forever")
	case !ok || value == 0 && !d.mayBeZero:
		return errors.New("give a duration such as 30s, 5m or 7d")
	}
	d.Duration = value
	return nil
}

// parseDuration takes Go's durations and whole days, but nothing negative.
func parseDuration(text string) (time.Duration, bool) {
	text = strings.ToLower(strings.TrimSpace(text))
	if count, ok := strings.CutSuffix(text, "d"); ok {
		days, err := strconv.ParseUint(strings.TrimPrefix(count, "+"), 10, 16)
		return time.Duration(days) * day, err == nil
	}
	value, err := time.ParseDuration(text)
	return value, err == nil && value >= 0
}

// moment is a flag that takes a time, or a duration that means "that long ago".
type moment struct {
	text string
	at   time.Time
	ago  time.Duration
}

func (*moment) Type() string     { return "time" }
func (m *moment) String() string { return m.text }

func (m *moment) Set(text string) error {
	*m = moment{text: text}
	if ago, ok := parseDuration(text); ok {
		m.ago = ago
		return nil
	}
	text = strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.Parse(layout, text); err == nil && at.Year() > 1 {
			m.at = at
			return nil
		}
	}
	return errors.New("give a time such as 2030-01-31T15:04:05Z (UTC if it has no zone), or how long ago, such as 90m or 2d")
}

// timeRange is the flags --since and --until.
type timeRange struct{ since, until moment }

func (r *timeRange) bind(flags *pflag.FlagSet) {
	flags.Var(&r.since, "since", "events enqueued at or after this time, such as 2030-01-31T15:04:05Z, or this long ago, such as 2h")
	flags.Var(&r.until, "until", "events enqueued before this time, or this long ago")
}

// resolve counts back from the database's clock, which stamped the events.
func (r *timeRange) resolve(ctx context.Context, a *app) (since, until time.Time, err error) {
	return r.resolveBy(func() (time.Time, error) {
		pool, name, err := a.openDatabase(ctx)
		if err != nil {
			return time.Time{}, err
		}
		return operatordb.New(pool, name).Now(ctx)
	})
}

// resolveBy reads the clock only if a flag needs it.
func (r *timeRange) resolveBy(clock func() (time.Time, error)) (since, until time.Time, err error) {
	var now time.Time
	times := [2]time.Time{r.since.at, r.until.at}
	for i, m := range []moment{r.since, r.until} {
		if m.text == "" || !m.at.IsZero() {
			continue
		}
		if now.IsZero() {
			if now, err = clock(); err != nil {
				return since, until, fmt.Errorf("read the database's clock: %w", err)
			}
		}
		times[i] = now.Add(-m.ago).UTC()
	}
	return times[0], times[1], nil
}

func bindSelector(flags *pflag.FlagSet, s *admin.Selector) {
	flags.Var((*nonEmpty)(&s.ID), "id", "only the event with this ID")
	flags.Var((*nonEmpty)(&s.BizID), "biz-id", "only this biz ID")
	flags.Var((*nonEmpty)(&s.Key), "key", "only this key")
	flags.Var((*nonEmpty)(&s.Topic), "topic", "only this topic")
	flags.Var((*nonEmpty)(&s.Source), "source", "only this source")
	flags.Var((*nonEmpty)(&s.Type), "type", "only this type")
	flags.StringVar(&s.Occurrence, "occurrence", "", "only this occurrence of a scheduled event")
	refuseSecondValue(flags.Lookup("occurrence"))
	bindTenant(flags, &s.Tenant)
	flags.BoolVar(&s.All, "all", false, "everything that no other flag rules out")
}

func bindTenant(flags *pflag.FlagSet, tenant *string) {
	flags.Var((*nonEmpty)(tenant), "tenant", "only this tenant's; a tenant's key or source is found only with it")
}

// nonEmpty is a flag that chooses what a command works on. It refuses to be empty,
// since an unset shell variable would widen the choice without a word. And it
// refuses a second value, which would drop the first as quietly.
type nonEmpty string

func (*nonEmpty) Type() string     { return "string" }
func (f *nonEmpty) String() string { return string(*f) }

func (f *nonEmpty) Set(text string) error {
	if text == "" {
		return errors.New("give a value, or leave the flag out")
	}
	if *f != "" && string(*f) != text {
		return errGivenTwice
	}
	*f = nonEmpty(text)
	return nil
}

var errGivenTwice = errors.New("it is given twice, and takes one value: run the command once for each")

// refuseSecondValue is for a choice that is no nonEmpty: a number, or a text that may be empty.
func refuseSecondValue(flag *pflag.Flag) { flag.Value = singleValue{flag.Value, flag} }

type singleValue struct {
	pflag.Value
	flag *pflag.Flag
}

func (v singleValue) Set(text string) error {
	if v.flag.Changed && v.String() != text {
		return errGivenTwice
	}
	return v.Value.Set(text)
}
