package dashboard

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// The size of a chart's SVG, which the page stretches.
const chartWidth, chartHeight = 600, 100

const (
	// maxGap is the longest time between readings that a chart bridges.
	maxGap = time.Minute
	window = 5 * time.Minute
)

type chart struct {
	Name, Unit, Note string
	Top              float64
	Span             time.Duration
	Lines            []line
	// Unsourced says that nothing can ever be drawn.
	Unsourced bool
}

type line struct {
	Name, Class string
	Now         float64
	Estimated   bool
	// Stroke and Area are SVG paths.
	Stroke, Area string

	value func(sample) float64
}

// charts draws a history of one sample or more.
func charts(history []sample, scraped bool) []chart {
	all := []chart{
		{Name: "Backlog", Unit: "messages", Note: "Not yet published, and not yet consumed.", Lines: []line{
			{Name: "in the outbox", Class: "outbox", Estimated: history[len(history)-1].estimated, value: func(s sample) float64 { return s.backlog }},
			{Name: "consumer lag", Class: "inbox", value: func(s sample) float64 { return s.lag }},
		}},
		{Name: "Throughput", Unit: "per second", Note: "Relayed includes events rolled back or set aside.", Lines: []line{
			{Name: "relayed", Class: "outbox", value: func(s sample) float64 { return s.relayed }},
			{Name: "applied", Class: "inbox", value: func(s sample) float64 { return s.applied }},
		}},
		{Name: "Duplicates", Unit: "per second", Note: "Delivered again, but not applied again.", Unsourced: !scraped, Lines: []line{
			{Name: "skipped by inboxes", Class: "duplicates", value: func(s sample) float64 { return s.duplicates }},
		}},
	}
	for i := range all {
		all[i].draw(history)
	}
	return all
}

func (c *chart) draw(history []sample) {
	last := history[len(history)-1]
	c.Span = min(window, last.at.Sub(history[0].at).Truncate(time.Minute)+time.Minute)
	var peak float64
	for _, l := range c.Lines {
		for _, s := range history {
			if v := l.value(s); known(v) {
				peak = max(peak, v)
			}
		}
	}
	c.Top = roundUp(peak)
	x := func(s sample) float64 { return chartWidth * (1 - last.at.Sub(s.at).Seconds()/c.Span.Seconds()) }
	for i := range c.Lines {
		l := &c.Lines[i]
		var stroke, area strings.Builder
		for _, run := range runs(history, l.value) {
			var points strings.Builder
			for _, s := range run {
				fmt.Fprintf(&points, " %.1f,%.1f", x(s), chartHeight*(1-l.value(s)/c.Top))
			}
			fmt.Fprintf(&stroke, "M%s h0", &points) // h0 makes a lone point a dot.
			fmt.Fprintf(&area, "M %.1f,%d%s V%d Z", x(run[0]), chartHeight, &points, chartHeight)
		}
		l.Now, l.Stroke, l.Area = l.value(last), stroke.String(), area.String()
	}
}

// runs splits a history into the stretches that are drawn as one line. One ends where
// the value is unknown, or where no reading was taken because no browser was open.
func runs(history []sample, value func(sample) float64) (all [][]sample) {
	for i, s := range history {
		if !known(value(s)) {
			continue
		}
		if i == 0 || !known(value(history[i-1])) || s.at.Sub(history[i-1].at) > maxGap {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], s)
	}
	return all
}

// roundUp returns the least of 1, 2, 5, 10, 20, 50… that is not below v.
func roundUp(v float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(max(v, 1))))
	for _, step := range []float64{1, 2, 5} {
		if step*unit >= v {
			return step * unit
		}
	}
	return 10 * unit
}

// unknown stands for a value that was not measured. It is never drawn as zero.
var unknown = math.NaN()

func known(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// plus adds the values that are known.
func plus(a, b float64) float64 {
	switch {
	case !known(a):
		return b
	case !known(b):
		return a
	}
	return a + b
}

func rate(increase float64, elapsed time.Duration) float64 {
	if increase < 0 || elapsed <= 0 || elapsed > maxGap {
		return unknown
	}
	return increase / elapsed.Seconds()
}

// sample is one point of the charts. The last three values are per second.
type sample struct {
	at time.Time
	// estimated says that backlog is an estimate.
	estimated                    bool
	mark, backlog, lag           float64
	relayed, applied, duplicates float64
}
