package main

import (
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// containedMeasures each make one kind of trouble, at one size and at ten times that,
// and time what should not suffer from it.
func containedMeasures() []measure {
	return []measure{
		cutOffMeasure(), sickBrokerMeasure(), hugeBacklogMeasure(), oversizedMeasure(), topicsMeasure(),
		hotKeyMeasure(), settingAsideMeasure(), besideParkedMeasure(), retryMeasure(), onceMeasure(),
	}
}

// trouble is a contestant of such a measure: one kind of trouble at one size.
type trouble struct {
	name string
	size int
}

// tenfold returns the trouble at a tenth of size, and at size.
func tenfold(size int, what string) []trouble {
	name := func(size int) string { return report.Count(size) + " " + what }
	return []trouble{{name(size / 10), size / 10}, {name(size), size}}
}

func contestantsOf(troubles []trouble, run func(size int) round) (contestants []contestant) {
	for _, t := range troubles {
		contestants = append(contestants, contestant{name: t.name, ours: true, run: run(t.size)})
	}
	return contestants
}

// limitsOn returns targets that a reading stays below a limit in each of the troubles.
func limitsOn(troubles []trouble, metric report.Metric, below float64) (targets []report.Target) {
	for _, t := range troubles {
		targets = append(targets, report.Target{Name: t.name + ": " + metric.Name, Of: metric.Of(t.name), Below: below, InTen: report.EveryRound})
	}
	return targets
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
