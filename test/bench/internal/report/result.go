// Package report turns a benchmark's readings into medians and verdicts, and
// writes them as JSON, Markdown and a chart.
package report

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// Metric is a quantity that a run reads.
type Metric struct {
	Name string `json:"name"`
	Unit string `json:"unit"`
}

// Ref names one contestant's readings of one metric.
type Ref struct {
	Contestant string `json:"contestant"`
	Metric     Metric `json:"metric"`
}

// Of refers to a contestant's readings of m.
func (m Metric) Of(contestant string) Ref { return Ref{Contestant: contestant, Metric: m} }

// Series holds a reading for each round.
type Series struct {
	Ref
	// Ours tells pgonce from the peers and baselines.
	Ours   bool      `json:"ours"`
	Rounds []float64 `json:"rounds"`
	Median float64   `json:"median"`
	Min    float64   `json:"min"`
	Max    float64   `json:"max"`
}

// Target is a bound on a median, or on the ratio of two. Set AtLeast or Below.
type Target struct {
	Name    string  `json:"name"`
	Of      Ref     `json:"of"`
	Over    Ref     `json:"over,omitzero"`
	AtLeast float64 `json:"at_least,omitzero"`
	Below   float64 `json:"below,omitzero"`
	// Highest judges Of by its highest round instead of its median.
	Highest bool `json:"highest,omitzero"`
}

// Verdict is a target as measured.
type Verdict struct {
	Target
	Value float64 `json:"value"`
	Met   bool    `json:"met"`
}

// Setting says where and how a measure ran.
type Setting struct {
	Hardware string  `json:"hardware"`
	Versions string  `json:"versions"`
	Servers  string  `json:"servers"`
	Scale    float64 `json:"scale"`
	Rounds   int     `json:"rounds"`
}

// Result is one measure's outcome. Its verdicts rest on its own series alone, so
// results of different runs can share a report.
type Result struct {
	Name     string    `json:"name"`
	Title    string    `json:"title"`
	Method   string    `json:"method"`
	Began    time.Time `json:"began"`
	Seconds  float64   `json:"seconds"`
	Setting  Setting   `json:"setting"`
	Series   []Series  `json:"series"`
	Verdicts []Verdict `json:"verdicts"`
}

// Add records one round's reading.
func (r *Result) Add(ref Ref, ours bool, value float64) error {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		return fmt.Errorf("the %s of %s is %v: raise --scale", ref.Metric.Name, ref.Contestant, value)
	}
	s := r.find(ref)
	if s == nil {
		r.Series = append(r.Series, Series{Ref: ref, Ours: ours})
		s = &r.Series[len(r.Series)-1]
	}
	s.Rounds = append(s.Rounds, value)
	s.Median, s.Min, s.Max = Quantile(s.Rounds, 0.5), slices.Min(s.Rounds), slices.Max(s.Rounds)
	return nil
}

// Judge adds a verdict for each target.
func (r *Result) Judge(targets ...Target) error {
	for _, t := range targets {
		of := r.find(t.Of)
		if of == nil {
			return fmt.Errorf("target %q: %s has no %s", t.Name, t.Of.Contestant, t.Of.Metric.Name)
		}
		value := of.Median
		if t.Highest {
			value = of.Max
		}
		if t.Over != (Ref{}) {
			over := r.find(t.Over)
			if over == nil || over.Median <= 0 {
				return fmt.Errorf("target %q: %s has no %s", t.Name, t.Over.Contestant, t.Over.Metric.Name)
			}
			value /= over.Median
		}
		met := value >= t.AtLeast && (t.Below == 0 || value < t.Below)
		r.Verdicts = append(r.Verdicts, Verdict{Target: t, Value: value, Met: met})
	}
	return nil
}

func (r *Result) find(ref Ref) *Series {
	if i := slices.IndexFunc(r.Series, func(s Series) bool { return s.Ref == ref }); i >= 0 {
		return &r.Series[i]
	}
	return nil
}

// byMetric groups the series, in order of first appearance.
func (r *Result) byMetric() [][]Series {
	var groups [][]Series
	for _, s := range r.Series {
		i := slices.IndexFunc(groups, func(group []Series) bool { return group[0].Metric == s.Metric })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], s)
	}
	return groups
}

// Quantile returns the q-th quantile, from 0 to 1, interpolating between
// neighbours. It is NaN for no values.
func Quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	low := int(whole)
	return sorted[low] + fraction*(sorted[min(low+1, len(sorted)-1)]-sorted[low])
}
