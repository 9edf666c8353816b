// Package dashboard is a web page over package admin: whether anything needs a
// person, the failures by cause, one message's timeline, and the operations that end
// an incident. Package admin decides and acts; this one only shows and asks. It loads
// nothing from other servers.
//
// Its cost does not grow with the number of browsers. They share one reading, taken
// only while somebody looks, and two searches and two actions run at a time.
package dashboard

import (
	"cmp"
	"embed"
	"errors"
	"log/slog"
	"net/http"
	"strings"

	"github.com/pgonce/pgonce/admin"
)

const (
	maxForm = 16 << 10

	policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

//go:embed assets pages
var files embed.FS

// Config configures the dashboard. Its zero value serves this machine only.
type Config struct {
	// Token, of 16 characters or more, is then required of every request: as a
	// bearer token, or as the password that a browser asks for. Without one,
	// only direct requests from loopback to loopback are served.
	Token string
	// Hosts are the names under which the dashboard is reached, besides
	// localhost and IP addresses. They need a Token.
	Hosts []string
	// ConsumerMetrics are the URLs of the consumers' Prometheus metrics, one for
	// each process. Only consumers can count duplicates and applied messages, so
	// without these the dashboard shows neither.
	ConsumerMetrics []string
	// Logger records each action. The default is slog.Default().
	Logger *slog.Logger
}

// common is what the dashboards of a fleet's outboxes share.
type common struct {
	access           access
	sources          []*source
	pages            pages
	log              *slog.Logger
	lookups, actions slots
}

// outbox is the outbox of one of the databases given.
type outbox struct {
	Name  string
	Admin *admin.Admin
}

type dashboard struct {
	common
	admin *admin.Admin
	// outboxes has that of admin first.
	outboxes []outbox
	// inFleet says that the list of all outboxes is three levels up.
	inFleet bool
	monitor *monitor
	repeats *repeats
	mux     *http.ServeMux
}

// New checks cfg and returns the dashboard. It starts no goroutine. Every link
// is relative, so [http.StripPrefix] mounts it under any path that ends in a slash.
func New(a *admin.Admin, cfg Config) (http.Handler, error) {
	if a == nil {
		return nil, errors.New("dashboard: the Admin is nil: pass one from admin.New")
	}
	shared, err := newCommon(cfg)
	if err != nil {
		return nil, err
	}
	return shared.guard(shared.dashboardOf(a).mux), nil
}

func newCommon(cfg Config) (*common, error) {
	access, err := newAccess(cfg.Token, cfg.Hosts)
	if err != nil {
		return nil, err
	}
	sources, err := newSources(cfg.ConsumerMetrics)
	if err != nil {
		return nil, err
	}
	pages, err := parsePages()
	if err != nil {
		return nil, err
	}
	return &common{access, sources, pages, cmp.Or(cfg.Logger, slog.Default()), make(slots, atOnce), make(slots, atOnce)}, nil
}

func (c *common) dashboardOf(a *admin.Admin) *dashboard {
	var outboxes []outbox
	for name, of := range a.Outboxes() {
		outboxes = append(outboxes, outbox{name, of})
	}
	d := &dashboard{common: *c, admin: a, outboxes: outboxes, monitor: &monitor{outboxes: outboxes}, repeats: newRepeats(), mux: http.NewServeMux()}
	for _, s := range c.sources { // Each monitor keeps its own last counts.
		d.monitor.sources = append(d.monitor.sources, new(*s))
	}
	d.mux.HandleFunc("GET /{$}", d.overview)
	d.page("counts", d.exactCounts)
	d.page("failures", d.failures)
	d.page("parked", d.parkedList)
	d.page("confirm", d.confirm)
	d.page("message", d.message)
	d.page("search", d.search)
	d.page("scheduled", d.scheduled)
	d.page("consumer", d.consumer)
	d.page("reprocess", d.reprocessDryRun)
	d.page("sagas", d.sagas)
	d.page("saga", d.saga)
	d.page("erase", d.eraseDryRun)
	d.action("retry", d.retry, d.message)
	d.action("discard", d.discard, d.message)
	d.action("retry-all", d.retryAll, d.confirm)
	d.action("discard-all", d.discardAll, d.confirm)
	d.action("cancel", d.cancel, d.confirm)
	d.action("pause", d.pause, d.consumer)
	d.action("resume", d.resume, d.consumer)
	d.action("reprocess", d.reprocess, d.reprocessDryRun)
	d.action("erase", d.erase, d.eraseDryRun)
	d.mux.HandleFunc("GET /assets/{name}", serveAsset)
	return d
}

func serveAsset(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, files, "assets/"+r.PathValue("name"))
}

// guard passes the requests that are admitted on to routes.
func (c *common) guard(routes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { c.serve(routes, w, r) })
}

func (c *common) serve(routes http.Handler, w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", policy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
	// With no-referrer, a browser would send our own forms with the origin "null".
	header.Set("Referrer-Policy", "same-origin")
	if !c.access.admit(w, r) {
		return
	}
	r = r.Clone(r.Context())
	// The prefix may have been stripped with its last slash.
	r.URL.Path, r.URL.RawPath = "/"+strings.TrimPrefix(r.URL.Path, "/"), ""
	r.Body = http.MaxBytesReader(w, r.Body, maxForm)
	routes.ServeHTTP(w, r)
}
