// Package report turns a benchmark's readings into medians, intervals and verdicts, and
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

// Setting says where and how a run was made.
type Setting struct {
	Began    time.Time `json:"began"`
	Hardware string    `json:"hardware"`
	Versions string    `json:"versions"`
	Servers  string    `json:"servers"`
	Scale    float64   `json:"scale"`
}

// Failure says why a contestant did not finish or, without one, why the measure did not.
type Failure struct {
	Contestant string `json:"contestant,omitzero"`
	Reason     string `json:"reason"`
}

// Table is a table that a measure derives from its readings. Its first row is the header.
type Table struct {
	Title   string     `json:"title"`
	Caption string     `json:"caption"`
	Rows    [][]string `json:"rows"`
}

// Result is one measure's outcome.
type Result struct {
	Name     string    `json:"name"`
	Title    string    `json:"title"`
	Method   string    `json:"method"`
	Seconds  float64   `json:"seconds"`
	Series   []Series  `json:"series"`
	Verdicts []Verdict `json:"verdicts"`
	Derived  *Table    `json:"derived,omitzero"`
	Failures []Failure `json:"failures,omitzero"`
}

// Fail records why a contestant did not finish. With no contestant, it is the measure that did not.
func (r *Result) Fail(contestant string, reason error) {
	r.Failures = append(r.Failures, Failure{Contestant: contestant, Reason: reason.Error()})
}

func (r *Result) failed(contestant string) bool {
	return contestant != "" && slices.ContainsFunc(r.Failures, func(f Failure) bool { return f.Contestant == contestant })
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

// Rounds returns a contestant's readings of one metric, in the order of the rounds.
func (r *Result) Rounds(ref Ref) []float64 {
	if s := r.find(ref); s != nil {
		return s.Rounds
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
