package report

import (
	"encoding/xml"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

var speed = Metric{Name: "rate", Unit: "events/s"}

func resultOf(t *testing.T, name string, ours, theirs []float64) Result {
	t.Helper()
	r := Result{Name: name, Title: "Title of " + name, Setting: Setting{Scale: 1}}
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

func TestVerdictsRestOnMedians(t *testing.T) {
	t.Parallel()
	ours, theirs := speed.Of("ours"), speed.Of("<theirs>")
	for _, c := range []struct {
		target Target
		value  float64
		met    bool
	}{
		{Target{Of: ours, Over: theirs, AtLeast: 3}, 3, true},
		{Target{Of: ours, Over: theirs, AtLeast: 3.01}, 3, false},
		{Target{Of: ours, Below: 31}, 30, true},
		{Target{Of: ours, Below: 30}, 30, false},
		{Target{Of: ours, Below: 31, Highest: true}, 900, false},
	} {
		r := resultOf(t, "a", []float64{900, 20, 30}, []float64{10, 11, 1})
		require.NoError(t, r.Judge(c.target))
		require.Equal(t, []Verdict{{Target: c.target, Value: c.value, Met: c.met}}, r.Verdicts)
	}
}

func TestMissingOrImpossibleReadingIsAnError(t *testing.T) {
	t.Parallel()
	r := resultOf(t, "a", []float64{1}, []float64{0})
	require.Error(t, r.Judge(Target{Of: speed.Of("nobody"), Below: 1}))
	require.Error(t, r.Judge(Target{Of: speed.Of("ours"), Over: speed.Of("<theirs>"), AtLeast: 1}))
	require.Error(t, r.Add(speed.Of("ours"), true, math.Inf(1)))
}

func TestPartialRunMergesIntoTheSavedReport(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "new")
	save := func(name string, ours float64) Result {
		result := resultOf(t, name, []float64{ours}, []float64{1000})
		require.NoError(t, result.Judge(Target{Name: "lead", Of: speed.Of("ours"), Over: speed.Of("<theirs>"), AtLeast: 3}))
		r, err := Open(dir)
		require.NoError(t, err)
		r.Put(result, []string{"a", "b"})
		require.NoError(t, r.Save(dir))
		return result
	}
	b := save("b", 2000)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "performance.md"), []byte("Advice\n"+marker+"stale"), 0o600))
	save("a", 1000)
	a := save("a", 123456)

	r, err := Open(dir)
	require.NoError(t, err)
	require.Equal(t, []Result{a, b}, r.Results)

	page, err := os.ReadFile(filepath.Join(dir, "performance.md"))
	require.NoError(t, err)
	require.Regexp(t, "^Advice\n"+marker+"\n## Results", string(page))
	require.NotContains(t, string(page), "stale")
	require.Contains(t, string(page), "| lead | 123x | at least 3x | met |")
	require.Contains(t, string(page), "| lead | 2.00x | at least 3x | missed |")

	svg, err := os.ReadFile(filepath.Join(dir, "performance.svg"))
	require.NoError(t, err)
	var chart struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(svg, &chart))
	require.Subset(t, chart.Texts, []string{"<theirs>", "123,000 events/s"})
}

func TestForeignFileIsNotOverwritten(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "performance.json"), []byte("notes"), 0o600))
	_, err := Open(dir)
	require.ErrorContains(t, err, "is not a report")
}

func TestNumbersKeepThreeDigits(t *testing.T) {
	t.Parallel()
	for value, want := range map[float64]string{0: "0", 0.0456: "0.0456", 0.1: "0.100", 9.999: "10.0", 999.9: "1,000", 1234567: "1,230,000"} {
		require.Equal(t, want, number(value))
	}
}
