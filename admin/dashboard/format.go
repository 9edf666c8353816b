package dashboard

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"html/template"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/safe"
)

const (
	maxBrief   = 160
	maxText    = 16 << 10
	maxPayload = 64 << 10
)

// functions are what the templates may call.
func functions() template.FuncMap {
	return template.FuncMap{
		"text": text, "lines": lines, "gist": gist, "payload": payload, "number": number, "count": count, "counted": counted, "age": age, "when": when,
		"href": href, "link": link, "holderLink": holderLink, "htmlID": htmlID,
		"atBackticks": func(s string) []string { return strings.Split(s, "`") },
		"odd":         func(i int) bool { return i%2 == 1 },
		"brief":       func(s string) string { return safe.Text(s, maxBrief) },
		"ago":         func(t time.Time) string { return age(math.Round(max(0, time.Since(t).Seconds()))) + " ago" },
		"cut":         func(b []byte) bool { return len(b) > maxPayload },
		"join":        func(items []string) string { return text(strings.Join(items, ", ")) },
	}
}

// lines gives an error back its lines. Errors are stored with line breaks and tabs
// escaped, but backslashes are not, so `C:\new` looks as if it had a break too. Only a
// stack trace is sure enough to lose the escapes. Other texts keep them, before each break.
func lines(s string) string {
	if s = text(s); strings.Contains(s, `\n\t`) {
		return strings.NewReplacer(`\n`, "\n", `\t`, "\t").Replace(s)
	}
	return strings.ReplaceAll(s, `\n`, `\n`+"\n")
}

// gist is the start of an error's first line, for a list.
func gist(s string) string {
	first, _, more := strings.Cut(s, `\n`)
	if first = safe.Text(first, maxBrief); more && !strings.HasSuffix(first, "…") {
		first += " …"
	}
	return first
}

func count(n int64) string { return number(float64(n)) }

// counted writes a count of a status, given its JSON name, and marks an estimate.
func counted(n int64, name string, estimated []string) string {
	if slices.Contains(estimated, name) {
		return "≈" + count(n)
	}
	return count(n)
}

// htmlID names an element after what it shows, so that a refresh can tell a row that
// has moved from one that has changed.
func htmlID(parts ...any) string { return "row-" + shortHash(parts...) }

func shortHash(parts ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%#v", parts))
	return hex.EncodeToString(sum[:8])
}

// text makes invisible characters visible, such as those that reverse what
// follows. Escaping for HTML is the template's job.
func text(s string) string { return safe.Text(s, maxText) }

// payload is text that keeps its lines.
func payload(b []byte) string {
	lines := strings.Split(string(b[:min(len(b), maxPayload)]), "\n")
	for i, line := range lines {
		lines[i] = safe.Text(line, math.MaxInt)
	}
	return strings.Join(lines, "\n")
}

func number(v float64) string {
	switch {
	case !known(v):
		return "–"
	case v > 0 && v < 0.1:
		return "<0.1"
	case v < 10 && v != math.Trunc(v):
		return strconv.FormatFloat(v, 'f', 1, 64)
	}
	digits := strconv.FormatFloat(v, 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func age(seconds float64) string {
	switch {
	case seconds < 120:
		return number(seconds) + " s"
	case seconds < 2*60*60:
		return number(math.Floor(seconds/60)) + " min"
	}
	return number(math.Floor(seconds/(60*60))) + " h"
}

func when(t time.Time) string {
	if t.IsZero() {
		return "–"
	}
	return t.UTC().Format(time.DateTime)
}
