package report

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// The chart's layout, in pixels.
const (
	chartWidth = 860
	margin     = 16
	barLeft    = 290
	barRoom    = 410
	rowHeight  = 22
)

// chart draws a panel of bars for each metric that a ratio compares. A
// bar is a median, from zero, and its whisker spans the rounds.
func (r *Report) chart() string {
	var b strings.Builder
	y := margin
	text := func(x float64, attributes, content string) {
		fmt.Fprintf(&b, `<text x="%.1f" y="%d" %s>%s</text>`+"\n", x, y+15, attributes, html.EscapeString(content))
	}
	for _, result := range r.Results {
		titled := false
		for _, group := range result.byMetric() {
			longest := 0.0
			for _, s := range group {
				longest = max(longest, s.Max)
			}
			judged := slices.ContainsFunc(result.Verdicts, func(v Verdict) bool { return v.isRatio() && v.Of.Metric == group[0].Metric })
			if !judged || len(group) < 2 || longest == 0 {
				continue
			}
			if !titled {
				text(margin, `font-size="15" font-weight="bold"`, result.Title)
				y, titled = y+rowHeight, true
			}
			text(barLeft, `fill="#57606a" font-size="12"`, group[0].Metric.Name)
			y += rowHeight
			width := func(value float64) float64 { return barRoom * max(value, 0) / longest }
			for _, s := range group {
				colour := "#afb8c1"
				if s.Ours {
					colour = "#2f81f7"
				}
				text(barLeft-8, `text-anchor="end"`, s.Contestant)
				fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%.1f" height="16" fill="%s"/>`+"\n", barLeft, y+3, width(s.Median), colour)
				fmt.Fprintf(&b, `<path d="M%.1f %dv8m0 -4H%.1fm0 -4v8" stroke="#1f2328" fill="none"/>`+"\n", barLeft+width(s.Min), y+7, barLeft+width(s.Max))
				text(barLeft+width(s.Max)+8, `text-anchor="start"`, s.Metric.Format(s.Median))
				y += rowHeight
			}
			y += rowHeight / 2
		}
	}
	text(margin, `fill="#57606a" font-size="12"`, "Bars are medians, pgonce's in blue. Whiskers run from the lowest round to the highest.")
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">
<title>Benchmark results</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%[3]s</svg>
`, chartWidth, y+rowHeight+margin, b.String())
}
