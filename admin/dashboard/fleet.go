package dashboard

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/admin"
)

// fleetProblems is how many problems the list of outboxes spells out.
const fleetProblems = 20

// fleet is the list of all outboxes, with a dashboard for each below it.
type fleet struct {
	*common
	admin *admin.Fleet
	page  *template.Template

	mu sync.Mutex
	// opened has the dashboards that have been visited, by path.
	opened map[string]*dashboard
}

// NewFleet is [New] for many outboxes. Its first page has the problems and the numbers
// of them all, and leads to each one's own dashboard.
func NewFleet(f *admin.Fleet, cfg Config) (http.Handler, error) {
	if f == nil {
		return nil, errors.New("dashboard: the Fleet is nil: pass one from admin.NewFleet")
	}
	shared, err := newCommon(cfg)
	if err != nil {
		return nil, err
	}
	page, err := template.New("fleet.html").Funcs(functions()).Funcs(template.FuncMap{"outboxPath": outboxPath}).ParseFS(files, "pages/fleet.html", "pages/parts.html")
	if err != nil {
		return nil, fmt.Errorf("dashboard: %w", err)
	}
	all, mux := &fleet{common: shared, admin: f, page: page, opened: map[string]*dashboard{}}, http.NewServeMux()
	mux.HandleFunc("GET /{$}", all.list)
	mux.HandleFunc("GET /assets/{name}", serveAsset)
	mux.HandleFunc("/outboxes/{database}/{schema}/", all.serveOutbox)
	return shared.guard(mux), nil
}

// outboxPath hashes the database's name, which may hold slashes that a proxy would not leave escaped.
func outboxPath(database, schema string) string {
	return "outboxes/" + shortHash(database) + "/" + schema + "/"
}

func (f *fleet) list(w http.ResponseWriter, r *http.Request) {
	s := f.admin.CachedStatus(r.Context())
	problems := s.Verdict.Problems
	var page bytes.Buffer
	err := f.page.Execute(&page, struct {
		admin.FleetStatus
		At       time.Time
		Problems []admin.Problem
		Omitted  int
		// Rows has the outboxes that need a person first.
		Rows []admin.Status
	}{
		s, time.Now(), problems[:min(len(problems), fleetProblems)], max(len(problems)-fleetProblems, 0),
		slices.SortedStableFunc(slices.Values(s.Outboxes), func(a, b admin.Status) int {
			return cmp.Compare(min(len(b.Verdict.Problems), 1), min(len(a.Verdict.Problems), 1))
		}),
	})
	if err != nil {
		http.Error(w, text(err.Error()), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	_, _ = page.WriteTo(w)
}

func (f *fleet) serveOutbox(w http.ResponseWriter, r *http.Request) {
	path := "outboxes/" + r.PathValue("database") + "/" + r.PathValue("schema")
	d, err := f.open(r, path+"/")
	if err != nil {
		http.Error(w, text(err.Error()), http.StatusNotFound)
		return
	}
	http.StripPrefix("/"+path, d.mux).ServeHTTP(w, r)
}

// open returns the dashboard at a path. It keeps only those of outboxes that exist.
func (f *fleet) open(r *http.Request, path string) (*dashboard, error) {
	f.mu.Lock()
	d := f.opened[path]
	f.mu.Unlock()
	if d != nil {
		return d, nil
	}
	outboxes := f.admin.CachedStatus(r.Context()).Outboxes
	f.mu.Lock()
	defer f.mu.Unlock()
	kept := map[string]*dashboard{}
	for _, o := range outboxes {
		at := outboxPath(o.Database, o.Schema)
		if f.opened[at] != nil {
			kept[at] = f.opened[at]
		} else if at == path {
			a, err := f.admin.Outbox(o.Database, o.Schema)
			if err != nil {
				return nil, err
			}
			kept[at] = f.dashboardOf(a)
			kept[at].inFleet, kept[at].log = true, f.log.With("database", o.Database, "schema", o.Schema)
		}
	}
	if f.opened = kept; kept[path] == nil {
		return nil, problem{http.StatusNotFound, "There is no such outbox, or its database cannot be read. The first page lists them all."}
	}
	return kept[path], nil
}
