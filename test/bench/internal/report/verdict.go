package report

import (
	"fmt"
	"math"
	"slices"
)

// MinRounds is the fewest rounds that give a median an interval.
const MinRounds = 5

// Target is a bound on a reading, or on its ratio to another contestant's reading
// of the same round. Set AtLeast or Below.
type Target struct {
	Name    string  `json:"name"`
	Of      Ref     `json:"of"`
	Over    Ref     `json:"over,omitzero"`
	AtLeast float64 `json:"at_least,omitzero"`
	Below   float64 `json:"below,omitzero"`
	// InTen makes the bound a limit, which this many rounds in ten must keep.
	// Without it, the bound is on the median and is judged by the median's interval.
	InTen int `json:"in_ten,omitzero"`
}

// EveryRound is the InTen of a limit that no round may break.
const EveryRound = 10

// Outcome is what the rounds say of a target.
type Outcome string

// Unclear means that the interval holds the bound, or that there are too few rounds
// for an interval. Failed means that one of the target's contestants did not finish.
const (
	Met     Outcome = "met"
	Missed  Outcome = "missed"
	Unclear Outcome = "unclear"
	Failed  Outcome = "failed"
)

// Verdict is a target as measured.
type Verdict struct {
	Target
	// Values holds the reading, or the ratio, of each round.
	Values  []float64 `json:"values"`
	Outcome Outcome   `json:"outcome"`
}

// Judge adds a verdict for each target. A target that names a reading which nobody
// took, though nothing failed, is a mistake in the measure and is recorded as a failure.
func (r *Result) Judge(targets ...Target) {
	for _, t := range targets {
		v := Verdict{Target: t, Values: r.values(t), Outcome: Failed}
		switch {
		case r.failed(t.Of.Contestant) || r.failed(t.Over.Contestant):
		case len(v.Values) > 0:
			v.Outcome = v.outcome()
		case len(r.Failures) == 0:
			r.Fail("", fmt.Errorf("target %q has no readings", t.Name))
		}
		r.Verdicts = append(r.Verdicts, v)
	}
}

func (r *Result) values(t Target) []float64 {
	of, over := r.Rounds(t.Of), r.Rounds(t.Over)
	if !t.isRatio() {
		return of
	}
	ratios := make([]float64, min(len(of), len(over)))
	for round := range ratios {
		if over[round] <= 0 {
			return nil
		}
		ratios[round] = of[round] / over[round]
	}
	return ratios
}

func (v Verdict) outcome() Outcome {
	if v.InTen > 0 {
		if 10*v.roundsKept() >= v.InTen*len(v.Values) {
			return Met
		}
		return Missed
	}
	low, high, ok := medianInterval(v.Values)
	switch {
	case !ok || v.keptBy(low) != v.keptBy(high):
		return Unclear
	case v.keptBy(low):
		return Met
	}
	return Missed
}

func (v Verdict) roundsKept() (kept int) {
	for _, value := range v.Values {
		if v.keptBy(value) {
			kept++
		}
	}
	return kept
}

func (t Target) keptBy(value float64) bool {
	return value >= t.AtLeast && (t.Below == 0 || value < t.Below)
}

func (t Target) isRatio() bool { return t.Over != Ref{} }

// medianInterval returns the sign test's interval, which holds the true median at
// least 90% of the time whatever the distribution.
//
// Each value falls below the true median as a coin falls heads. So the k-th lowest
// value is above the median only if fewer than k of the coins fall heads, and the
// interval leaves out as many values at each end as keeps that chance within 5%.
func medianInterval(values []float64) (low, high float64, ok bool) {
	n, k := len(values), 0
	exactly := math.Pow(0.5, float64(n))
	for atMost := exactly; atMost <= 0.05 && k < n/2; atMost += exactly {
		exactly *= float64(n-k) / float64(k+1)
		k++
	}
	if k == 0 {
		return 0, 0, false
	}
	sorted := slices.Sorted(slices.Values(values))
	return sorted[k-1], sorted[n-k], true
}
