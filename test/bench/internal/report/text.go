package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// Text returns the result for a terminal.
func (r *Result) Text() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s (%.0f s)\n", r.heading(), r.Seconds)
	for _, rows := range [][][]string{r.seriesRows(), r.verdictRows()} {
		w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			_, _ = fmt.Fprintf(w, "  %s\n", strings.Join(row, "\t"))
		}
		_ = w.Flush()
		b.WriteString("\n")
	}
	return b.String()
}

func (r *Report) markdown() string {
	var b strings.Builder
	b.WriteString("\n## Results\n\nFigures are medians, and ratios compare medians of one run.\n\n")
	fmt.Fprintf(&b, "![The medians and their spread](%s.svg)\n", baseName)
	for _, result := range r.Results {
		fmt.Fprintf(&b, "\n### %s\n\n%s\n\n", result.heading(), result.Method)
		writeTable(&b, result.seriesRows())
		b.WriteString("\n")
		writeTable(&b, result.verdictRows())
		fmt.Fprintf(&b, "\n`make bench ARGS=\"--only %s\"`, measured on %s.\n", result.Name, result.Began.Format(time.DateOnly))
	}

	var settings []Setting
	names := map[Setting][]string{}
	for _, result := range r.Results {
		if !slices.Contains(settings, result.Setting) {
			settings = append(settings, result.Setting)
		}
		names[result.Setting] = append(names[result.Setting], result.Name)
	}
	b.WriteString("\n### Hardware and versions\n")
	for _, s := range settings {
		fmt.Fprintf(&b, "\nFor %s:\n\n- %s\n- %s\n- %s\n- Rounds: %d\n", strings.Join(names[s], ", "), s.Hardware, s.Versions, s.Servers, s.Rounds)
	}
	return b.String()
}

func writeTable(b *strings.Builder, rows [][]string) {
	for i, row := range rows {
		fmt.Fprintf(b, "| %s |\n", strings.Join(row, " | "))
		if i == 0 {
			b.WriteString(strings.Repeat("|---", len(row)) + "|\n")
		}
	}
}

// heading marks a scaled run, whose figures are not comparable with the targets.
func (r *Result) heading() string {
	if r.Setting.Scale != 1 {
		return fmt.Sprintf("%s [at scale %g]", r.Title, r.Setting.Scale)
	}
	return r.Title
}

func (r *Result) seriesRows() [][]string {
	rows := [][]string{{"Contestant", "Reading", "Median", "Lowest to highest"}}
	for _, s := range slices.Concat(r.byMetric()...) {
		rows = append(rows, []string{s.Contestant, s.Metric.Name, s.Metric.Format(s.Median), number(s.Min) + " to " + number(s.Max)})
	}
	return rows
}

func (r *Result) verdictRows() [][]string {
	rows := [][]string{{"Target", "Measured", "Wanted", "Verdict"}}
	for _, v := range r.Verdicts {
		unit := "x"
		if v.Over == (Ref{}) {
			unit = " " + v.Of.Metric.Unit
		}
		wanted, verdict := fmt.Sprintf("at least %g%s", v.AtLeast, unit), "missed"
		if v.Below != 0 {
			wanted = fmt.Sprintf("under %g%s", v.Below, unit)
		}
		if v.Met {
			verdict = "met"
		}
		rows = append(rows, []string{v.Name, number(v.Value) + unit, wanted, verdict})
	}
	return rows
}

// Format returns a value with its unit.
func (m Metric) Format(value float64) string { return number(value) + " " + m.Unit }

// number keeps three significant digits and groups thousands.
func number(value float64) string {
	if value < 0 {
		return "-" + number(-value)
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'e', 2, 64), 64)
	if rounded == 0 {
		return "0"
	}
	if rounded < 1000 {
		return strconv.FormatFloat(rounded, 'f', 2-int(math.Floor(math.Log10(rounded)+1e-9)), 64)
	}
	text := strconv.FormatFloat(rounded, 'f', 0, 64)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
