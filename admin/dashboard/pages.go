package dashboard

import (
	"bytes"
	"errors"
	"fmt"
	"html/template"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	maxText    = 16 << 10
	maxPayload = 64 << 10
)

// pages holds a template for each file in pages/, each inside the layout.
type pages map[string]*template.Template

func parsePages() (pages, error) {
	functions := template.FuncMap{
		"text": text, "payload": payload, "number": number, "age": age, "when": when, "link": link, "stepLink": stepLink,
		"byKind": byKind, "atBackticks": func(s string) []string { return strings.Split(s, "`") }, "odd": func(i int) bool { return i%2 == 1 },
		"brief": func(s string) string { return safe.Text(s, 160) },
		"count": func(n int64) string { return number(float64(n)) },
		"cut":   func(b []byte) bool { return len(b) > maxPayload },
		"join":  func(items []string) string { return text(strings.Join(items, ", ")) },
	}
	all := pages{}
	for _, name := range []string{"overview", "search", "message", "problem"} {
		page, err := template.New("layout.html").Funcs(functions).ParseFS(files, "pages/layout.html", "pages/"+name+".html")
		if err != nil {
			return nil, fmt.Errorf("dashboard: %w", err)
		}
		all[name] = page
	}
	return all, nil
}

func (p pages) show(w http.ResponseWriter, status int, name string, data any) {
	var page bytes.Buffer
	if err := p[name].Execute(&page, data); err != nil {
		http.Error(w, text(err.Error()), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = page.WriteTo(w)
}

// problem is an error with its own HTTP status.
type problem struct {
	status int
	text   string
}

func (p problem) Error() string { return p.text }

func (p pages) fail(w http.ResponseWriter, err error) {
	shown := problem{status: http.StatusServiceUnavailable}
	if !errors.As(err, &shown) && errors.Is(err, admin.ErrInvalid) {
		shown.status = http.StatusBadRequest
	}
	p.show(w, shown.status, "problem", err.Error())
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

// byKind keeps together the groups that share a next step.
func byKind(groups []admin.AnomalyGroup) map[string][]admin.AnomalyGroup {
	kinds := map[string][]admin.AnomalyGroup{}
	for _, g := range groups {
		kinds[g.Kind] = append(kinds[g.Kind], g)
	}
	return kinds
}

func link(path string, m admin.Message) string { return "./" + path + "?" + queryOf(m) }

// stepLink leads to the message of a step that has set it aside, and is otherwise empty.
func stepLink(bizID string, s admin.Step) string {
	if !slices.Contains([]string{"parked", "held", "retrying"}, s.What) {
		return ""
	}
	return link("message", admin.Message{Consumer: s.Consumer, ID: s.ID, BizID: bizID, Source: s.Source, Type: s.Type, Occurrence: s.Occurrence})
}
