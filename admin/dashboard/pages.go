package dashboard

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"

	"github.com/pgonce/pgonce/admin"
)

// pages holds a template for each page, inside the layout and with the parts that pages share.
type pages map[string]*template.Template

func parsePages() (pages, error) {
	all := pages{}
	for _, name := range []string{
		"overview", "counts", "failures", "parked", "confirm", "message", "search", "scheduled", "consumer", "reprocess", "erase", "problem",
		"sagas", "saga",
	} {
		page, err := template.New("layout.html").Funcs(functions()).ParseFS(files, "pages/layout.html", "pages/parts.html", "pages/"+name+".html")
		if err != nil {
			return nil, fmt.Errorf("dashboard: %w", err)
		}
		all[name] = page
	}
	return all, nil
}

// view is what a template gets.
type view struct {
	Page string
	// Data is nil where Problem kept the page from having any.
	Data    any
	Problem string
	// Form is what was asked for and typed, with which the page fills its fields again.
	Form url.Values
	// Outboxes has the dashboard's own first.
	Outboxes []outbox
	// InFleet says that there is a list of all outboxes.
	InFleet bool
	// Once goes into each form that acts: see repeats.
	Once string
}

// Link leads to path with the present choice of messages, changed by pairs of a name and a value.
func (v view) Link(path string, pairs ...string) string {
	return href(path, append(pairsOf(v.Form), pairs...)...)
}

// field is a parameter of the request, for an input that keeps what was typed.
type field struct{ Name, Label, Value string }

// Field returns the named parameter.
func (v view) Field(name, label string) field { return field{name, label, v.Form.Get(name)} }

// Filters returns the parameters that narrow the choice within an outbox or an inbox.
func (v view) Filters() (set []field) {
	for _, name := range choiceFields {
		if f := v.Field(name, ""); f.Value != "" && name != "outbox" && name != "consumer" {
			set = append(set, f)
		}
	}
	return set
}

// problem is an error with its own HTTP status.
type problem struct {
	status int
	text   string
}

func (p problem) Error() string { return p.text }

func statusOf(err error) int {
	if p, ok := errors.AsType[problem](err); ok {
		return p.status
	}
	if errors.Is(err, admin.ErrInvalid) {
		return http.StatusBadRequest
	}
	return http.StatusServiceUnavailable
}

// show writes an answer, with any error at the top of its page.
func (d *dashboard) show(w http.ResponseWriter, r *http.Request, a answer, err error) {
	if err == nil && a.next != "" {
		// http.Redirect would make the URL absolute, without the prefix.
		w.Header().Set("Location", a.next)
		w.WriteHeader(http.StatusSeeOther)
		return
	}
	v, status := view{Page: a.page, Data: a.data, Form: r.Form, Outboxes: d.outboxes, InFleet: d.inFleet, Once: rand.Text()}, http.StatusOK
	if v.Page == "" {
		v.Page = "problem"
	}
	if err != nil {
		v.Problem = err.Error()
		if !errors.Is(err, admin.ErrPartial) {
			status = statusOf(err)
		}
	}
	var page bytes.Buffer
	if err := d.pages[v.Page].Execute(&page, v); err != nil {
		http.Error(w, text(err.Error()), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = page.WriteTo(w)
}
