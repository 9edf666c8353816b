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
	fmt.Fprintf(&b, "%s (%.0f s)\n", r.Title, r.Seconds)
	for _, rows := range [][][]string{r.seriesRows(), r.verdictRows()} {
		if len(rows) < 2 {
			continue
		}
		w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			_, _ = fmt.Fprintf(w, "  %s\n", strings.Join(row, "\t"))
		}
		_ = w.Flush()
		b.WriteString("\n")
	}
	for _, f := range r.Failures {
		fmt.Fprintf(&b, "  FAILED: %s\n\n", f.Reason)
	}
	return b.String()
}

func (r *Report) markdown() string {
	var b strings.Builder
	b.WriteString("\n## Results\n\n")
	if !r.Whole {
		fmt.Fprintf(&b, "This is part of a run, at scale %g, and cannot be published.\n\n", r.Setting.Scale)
	}
	fmt.Fprintf(&b, "![The medians and their spread](%s.svg)\n", baseName)
	for _, result := range r.Results {
		fmt.Fprintf(&b, "\n### %s\n\n`%s`: %s\n", result.Title, result.Name, result.Method)
		writeTable(&b, result.seriesRows())
		writeTable(&b, result.verdictRows())
		for _, f := range result.Failures {
			// Later lines quote logs. They stay in the JSON file.
			reason, _, _ := strings.Cut(f.Reason, "\n")
			fmt.Fprintf(&b, "\n**Failed:** `%s`\n", strings.ReplaceAll(reason, "`", "'"))
		}
		if t := result.Derived; t != nil {
			fmt.Fprintf(&b, "\n### %s\n\n%s\n", t.Title, t.Caption)
			writeTable(&b, t.Rows)
		}
	}
	s := r.Setting
	fmt.Fprintf(&b, "\n### Hardware and versions\n\nOne run of `make bench`, on %s.\n\n- %s\n- %s\n- %s\n", s.Began.Format(time.DateOnly), s.Hardware, s.Versions, s.Servers)
	return b.String()
}

// writeTable writes nothing for a header alone.
func writeTable(b *strings.Builder, rows [][]string) {
	if len(rows) < 2 {
		return
	}
	fmt.Fprintf(b, "\n| %s |\n%s|\n", strings.Join(rows[0], " | "), strings.Repeat("|---", len(rows[0])))
	for _, row := range rows[1:] {
		fmt.Fprintf(b, "| %s |\n", strings.Join(row, " | "))
	}
}

// seriesRows leaves out the readings that verdictRows shows, so that each figure stands once.
func (r *Result) seriesRows() [][]string {
	rows := [][]string{{"Contestant", "Reading", "Median", "Spread"}}
	for _, s := range slices.Concat(r.byMetric()...) {
		if !slices.ContainsFunc(r.Verdicts, func(v Verdict) bool { return v.Of == s.Ref && !v.isRatio() }) {
			rows = append(rows, []string{s.Contestant, s.Metric.Name, s.Metric.Format(s.Median), spread(s.Rounds)})
		}
	}
	return rows
}

func (r *Result) verdictRows() [][]string {
	rows := [][]string{{"Target", "Median", "Spread", "Wanted", "Verdict"}}
	for _, v := range r.Verdicts {
		unit := " " + v.Of.Metric.Unit
		if v.isRatio() {
			unit = "x"
		}
		median, verdict := "", string(v.Outcome)
		if len(v.Values) > 0 {
			median = number(Quantile(v.Values, 0.5)) + unit
		}
		if v.InTen > 0 && len(v.Values) > 1 && v.Outcome != Failed {
			verdict += fmt.Sprintf(": kept in %d", v.roundsKept())
		}
		rows = append(rows, []string{v.Name, median, v.spread(), v.wanted(unit), verdict})
	}
	return rows
}

func (v Verdict) wanted(unit string) string {
	text := fmt.Sprintf("at least %g%s", v.AtLeast, unit)
	if v.Below != 0 {
		text = fmt.Sprintf("under %g%s", v.Below, unit)
	}
	switch {
	case v.InTen == 0 || len(v.Values) < 2:
		return text
	case v.InTen == EveryRound:
		return text + " in every round"
	}
	return fmt.Sprintf("%s in %d rounds of 10", text, v.InTen)
}

func (v Verdict) spread() string {
	if low, high, ok := medianInterval(v.Values); ok && v.InTen == 0 {
		return fmt.Sprintf("interval %s to %s, from %d rounds", number(low), number(high), len(v.Values))
	}
	return spread(v.Values)
}

func spread(rounds []float64) string {
	switch len(rounds) {
	case 0:
		return ""
	case 1:
		return "one round"
	}
	return fmt.Sprintf("%s to %s in %d rounds", number(slices.Min(rounds)), number(slices.Max(rounds)), len(rounds))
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
	return Count(int(rounded))
}

// Count writes a number that is not negative with its thousands grouped.
func Count(n int) string {
	text := strconv.Itoa(n)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
