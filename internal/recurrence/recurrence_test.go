package recurrence_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/recurrence"
)

const layout = "2006-01-02T15:04"

func utc(t *testing.T, text string) time.Time {
	at, err := time.Parse(layout, text)
	require.NoError(t, err)
	return at
}

func parse(t *testing.T, r recurrence.Rule) *recurrence.Schedule {
	s, err := recurrence.Parse(r)
	require.NoError(t, err)
	return s
}

// All times are in UTC. The first of each list is where the search starts.
func TestTicks(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, cron, zone, times string }{
		{"a skipped time comes at the change", "30 2 * * *", "Europe/Berlin", "2030-03-30T00:00 2030-03-30T01:30 2030-03-31T01:00 2030-04-01T00:30"},
		{"several skipped times come once", "0,30 2,3 * * *", "Europe/Berlin", "2030-03-31T00:00 2030-03-31T01:00 2030-03-31T01:30 2030-04-01T00:00"},
		{"a repeated time comes once", "30 2 * * *", "Europe/Berlin", "2030-10-26T12:00 2030-10-27T00:30 2030-10-28T01:30"},
		{"also from within the repeat", "30 2 * * *", "Europe/Berlin", "2030-10-27T01:10 2030-10-28T01:30"},
		{"every hour in spring", "30 * * * *", "Europe/Berlin", "2030-03-31T00:00 2030-03-31T00:30 2030-03-31T01:30 2030-03-31T02:30"},
		{"every hour in autumn", "0,30 * * * *", "Europe/Berlin", "2030-10-27T00:00 2030-10-27T00:30 2030-10-27T01:00 2030-10-27T01:30 2030-10-27T02:00"},
		{"a skipped midnight", "@daily", "America/Sao_Paulo", "2017-10-14T12:00 2017-10-15T03:00 2017-10-16T02:00"},
		{"a change by half an hour", "15 2 * * *", "Australia/Lord_Howe", "2030-10-05T00:00 2030-10-05T15:30 2030-10-06T15:15"},
		{"the end of a leap year", "0 12 * * *", "America/New_York", "2040-12-30T00:00 2040-12-30T17:00 2040-12-31T17:00 2041-01-01T17:00"},
		{"a day or a weekday", "0 0 13 * FRI", "", "2030-01-10T00:00 2030-01-11T00:00 2030-01-13T00:00 2030-01-18T00:00"},
		{"the last day", "0 0 L * *", "", "2032-02-01T00:00 2032-02-29T00:00 2032-03-31T00:00"},
		{"eight years without a leap day", "0 0 29 2 *", "Europe/London", "2096-03-01T00:00 2104-02-29T00:00"},
	} {
		s, times := parse(t, recurrence.Rule{Cron: c.cron, TimeZone: c.zone}), strings.Fields(c.times)
		for i, want := range times[1:] {
			require.Equal(t, utc(t, want), s.Next(utc(t, times[i])), c.name)
			require.Equal(t, utc(t, want), s.Next(utc(t, want).Add(-time.Microsecond)), "%s, from just before", c.name)
		}
	}
}

func TestEachTimeOfDayComesOnceADayInEveryKindOfZone(t *testing.T) {
	t.Parallel()
	for _, zone := range []string{"Europe/Berlin", "America/Santiago", "America/Havana", "Australia/Lord_Howe", "Africa/Casablanca", "Antarctica/Troll"} {
		for _, cron := range []string{"0 0 * * *", "30 1 * * *", "0 2 * * *", "59 2 * * *", "30 23 * * *"} {
			s := parse(t, recurrence.Rule{Cron: cron, TimeZone: zone})
			require.Len(t, s.Due(utc(t, "2031-01-01T08:00"), utc(t, "2032-01-01T08:00"), 1000), 365, "%s in %s", cron, zone)
		}
	}
}

func TestMissedTicks(t *testing.T) {
	t.Parallel()
	from, now := utc(t, "2030-01-01T00:10"), utc(t, "2030-01-01T03:00")
	hours := []time.Time{utc(t, "2030-01-01T01:00"), utc(t, "2030-01-01T02:00"), now}
	for _, r := range []recurrence.Rule{{Every: time.Hour}, {Cron: "@hourly"}} {
		require.Equal(t, hours, parse(t, r).Due(from, now, 10))
		require.Equal(t, hours[:2], parse(t, r).Due(from, now, 2))
		r.SkipMissed = true
		require.Equal(t, hours[2:], parse(t, r).Due(from, now, 10))
		require.Equal(t, hours[1:2], parse(t, r).Due(from.AddDate(-50, 0, 0), now.Add(-time.Microsecond), 10))
		require.Empty(t, parse(t, r).Due(now, now.Add(time.Minute), 10))
	}
	for late := time.Duration(0); late < time.Second; late += 7 * time.Millisecond {
		require.Equal(t, hours[2:], parse(t, recurrence.Rule{Every: time.Second, SkipMissed: true}).Due(from, now.Add(late), 10))
	}
}

func TestInvalidRulesSayWhatIsWrong(t *testing.T) {
	t.Parallel()
	for rule, want := range map[recurrence.Rule]string{
		{}:                                      "give either",
		{Cron: "@daily", Every: time.Hour}:      "give either",
		{Every: time.Hour, TimeZone: "UTC"}:     "no time of day",
		{Every: 60}:                             "60ns is out of range",
		{Every: -time.Hour}:                     "out of range",
		{Cron: "@daily", TimeZone: "Mars/Base"}: "is unknown",
		{Cron: "@daily", TimeZone: "Local"}:     "is unknown",
		{Cron: "61 * * * *"}:                    "is invalid",
		{Cron: "* * * * * *"}:                   "is invalid",
		{Cron: "*/0 * * * *"}:                   "is invalid",
		{Cron: "@every 1h"}:                     "is invalid",
		{Cron: "@manual"}:                       "is invalid",
		{Cron: "TZ=Asia/Tokyo 0 0 * * *"}:       "is invalid",
		{Cron: "0 0 30 2 *"}:                    "matches no date",
		{Cron: ", * * * *"}:                     "the cron expression",
	} {
		_, err := recurrence.Parse(rule)
		require.ErrorContains(t, err, want, "%+v", rule)
	}
}
