package report

import (
	"encoding/xml"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var speed = Metric{Name: "rate", Unit: "events/s"}

func resultOf(t *testing.T, name string, ours, theirs []float64) Result {
	t.Helper()
	r := Result{Name: name, Title: "Title of " + name}
	for i := range ours {
		require.NoError(t, r.Add(speed.Of("ours"), true, ours[i]))
		require.NoError(t, r.Add(speed.Of("<theirs>"), false, theirs[i]))
	}
	return r
}

func TestQuantile(t *testing.T) {
	t.Parallel()
	values := []float64{40, 10, 30, 20}
	for q, want := range map[float64]float64{0: 10, 0.5: 25, 0.99: 39.7, 1: 40} {
		require.InDelta(t, want, Quantile(values, q), 1e-9)
	}
	require.Equal(t, []float64{40, 10, 30, 20}, values)
	require.Equal(t, 7.0, Quantile([]float64{7}, 0.99))
	require.True(t, math.IsNaN(Quantile(nil, 0.5)))
}

// The ranks are those of the published tables for the sign test, at 5% on each side.
func TestIntervalOfTheMedian(t *testing.T) {
	t.Parallel()
	for n, rank := range map[int]int{0: 0, 1: 0, MinRounds - 1: 0, MinRounds: 1, 7: 1, 8: 2, 10: 2, 11: 3, 13: 4, 20: 6, 30: 11} {
		values := make([]float64, n)
		for i := range values {
			values[i] = float64(n - i)
		}
		low, high, ok := medianInterval(values)
		require.Equal(t, rank > 0, ok, "%d values", n)
		if ok {
			require.Equal(t, []float64{float64(rank), float64(n + 1 - rank)}, []float64{low, high}, "%d values", n)
		}
	}
}

func TestVerdictNeedsTheWholeIntervalOnOneSide(t *testing.T) {
	t.Parallel()
	ours, theirs := speed.Of("ours"), speed.Of("<theirs>")
	for _, c := range []struct {
		target Target
		want   Outcome
	}{
		{Target{Of: ours, Over: theirs, AtLeast: 2}, Met},
		{Target{Of: ours, Over: theirs, AtLeast: 2.1}, Unclear},
		{Target{Of: ours, Over: theirs, AtLeast: 3}, Unclear},
		{Target{Of: ours, Over: theirs, AtLeast: 3.1}, Missed},
		{Target{Of: ours, Over: theirs, Below: 3.1}, Met},
		{Target{Of: ours, Over: theirs, Below: 2}, Missed},
		{Target{Of: ours, Below: 100}, Unclear},
		{Target{Of: ours, Below: 301, InTen: 9}, Met},
		{Target{Of: ours, Below: 300, InTen: 9}, Missed},
		{Target{Of: ours, Below: 301, InTen: EveryRound}, Missed},
	} {
		// The machine's speed varies tenfold, which the pairs cancel. But for one low and one high, they lie from 2 to 3.
		r := resultOf(t, "a", []float64{1, 20, 200, 25, 250, 25, 250, 30, 300, 900}, []float64{10, 10, 100, 10, 100, 10, 100, 10, 100, 10})
		r.Judge(c.target)
		require.Equal(t, c.want, r.Verdicts[0].Outcome, "%+v", c.target)
	}

	few := resultOf(t, "a", []float64{90, 90, 90, 90}, []float64{1, 1, 1, 1})
	few.Judge(Target{Of: ours, Over: theirs, AtLeast: 2})
	require.Equal(t, Unclear, few.Verdicts[0].Outcome)
}

func TestMissingOrImpossibleReadingIsAFailure(t *testing.T) {
	t.Parallel()
	for _, target := range []Target{{Of: speed.Of("nobody"), Below: 1}, {Of: speed.Of("ours"), Over: speed.Of("<theirs>"), AtLeast: 1}} {
		r := resultOf(t, "a", []float64{1}, []float64{0})
		r.Judge(target)
		require.Equal(t, Failed, r.Verdicts[0].Outcome)
		require.Len(t, r.Failures, 1)
		require.Error(t, r.Add(speed.Of("ours"), true, math.Inf(1)))
	}
}

func TestOnlyAWholeRunIsPublished(t *testing.T) {
	t.Parallel()
	results, docs := filepath.Join(t.TempDir(), "new"), t.TempDir()
	page := func() string {
		text, err := os.ReadFile(filepath.Join(docs, "performance.md"))
		require.NoError(t, err)
		return string(text)
	}
	require.NoError(t, os.WriteFile(filepath.Join(docs, "performance.md"), []byte("Advice\n"+marker+"stale"), 0o600))
	require.ErrorContains(t, Publish(results, docs), "no run to publish")

	lead := Target{Name: "lead", Of: speed.Of("ours"), Over: speed.Of("<theirs>"), AtLeast: 3}
	a := resultOf(t, "a", []float64{100_000, 110_000, 123_456, 130_000, 140_000}, []float64{1000, 1000, 1000, 1000, 1000})
	a.Judge(lead, Target{Name: "limit", Of: lead.Over, Below: 5, InTen: 9})
	b := resultOf(t, "b", []float64{9}, []float64{1})
	b.Fail("<theirs>", errors.New("it broke\nand logged"))
	b.Judge(lead)
	r := Report{Results: []Result{a, b}}
	require.NoError(t, r.Save(results))
	require.ErrorContains(t, Publish(results, docs), "not of a whole run")
	require.Contains(t, page(), "stale")

	r.Whole = true
	require.NoError(t, r.Save(results))
	require.NoError(t, Publish(results, docs))
	require.Regexp(t, "^Advice\n"+marker+"\n## Results", page())
	require.NotContains(t, page(), "stale")
	require.Contains(t, page(), "| lead | 123x | interval 100 to 140, from 5 rounds | at least 3x | met |")
	require.Contains(t, page(), "| under 5 events/s in 9 rounds of 10 | missed: kept in 0 |")
	require.Equal(t, 1, strings.Count(page(), "| 1,000 events/s |"))
	require.Contains(t, page(), "| lead | 9.00x | one round | at least 3x | failed |\n\n**Failed:** `it broke`\n")

	svg, err := os.ReadFile(filepath.Join(docs, "performance.svg"))
	require.NoError(t, err)
	var chart struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(svg, &chart))
	require.Subset(t, chart.Texts, []string{"<theirs>", "123,000 events/s"})
}

func TestNumbersKeepThreeDigits(t *testing.T) {
	t.Parallel()
	for value, want := range map[float64]string{0: "0", 0.0456: "0.0456", 0.1: "0.100", 9.999: "10.0", 999.9: "1,000", 1234567: "1,230,000"} {
		require.Equal(t, want, number(value))
	}
}
