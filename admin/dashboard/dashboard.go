// Package dashboard is a web page over package admin: live backlog, throughput
// and duplicates, the parked messages with retry and discard, and a search by
// biz ID. It loads nothing from other servers.
//
// Its cost does not grow with the number of browsers. They share one reading,
// taken only while somebody looks, and two searches or actions run at a time.
package dashboard

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/pgonce/pgonce/admin"
)

const (
	lookups       = 2
	lookupTimeout = 15 * time.Second
	maxForm       = 16 << 10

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
	// Logger records each retry and discard. The default is slog.Default().
	Logger *slog.Logger
}

type dashboard struct {
	admin   *admin.Admin
	access  access
	monitor *monitor
	pages   pages
	log     *slog.Logger
	slots   chan struct{}
	mux     *http.ServeMux
}

// New checks cfg and returns the dashboard. It starts no goroutine. Every link
// is relative, so [http.StripPrefix] mounts it under any path that ends in a slash.
func New(a *admin.Admin, cfg Config) (http.Handler, error) {
	if a == nil {
		return nil, errors.New("dashboard: the Admin is nil: pass one from admin.New")
	}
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
	d := &dashboard{
		admin: a, access: access, monitor: newMonitor(a, sources), pages: pages,
		log: cmp.Or(cfg.Logger, slog.Default()), slots: make(chan struct{}, lookups), mux: http.NewServeMux(),
	}
	d.mux.HandleFunc("GET /{$}", d.overview)
	d.mux.HandleFunc("GET /search", d.limited(d.search))
	d.mux.HandleFunc("GET /message", d.limited(d.message))
	d.mux.HandleFunc("POST /retry", d.limited(d.retry))
	d.mux.HandleFunc("POST /retry-all", d.limited(d.retryAll))
	d.mux.HandleFunc("POST /discard", d.limited(d.discard))
	d.mux.HandleFunc("GET /assets/{name}", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(w, r, files, "assets/"+r.PathValue("name"))
	})
	return d, nil
}

func (d *dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", policy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
	// With no-referrer, a browser would send our own forms with the origin "null".
	header.Set("Referrer-Policy", "same-origin")
	if !d.access.admit(w, r) {
		return
	}
	r = r.Clone(r.Context())
	// The prefix may have been stripped with its last slash.
	r.URL.Path, r.URL.RawPath = "/"+strings.TrimPrefix(r.URL.Path, "/"), ""
	r.Body = http.MaxBytesReader(w, r.Body, maxForm)
	d.mux.ServeHTTP(w, r)
}

// answer is a page to show, or with only next set, a relative URL to go to.
type answer struct {
	page string
	data any
	next string
}

// limited lets only a few handlers query the databases at a time. The request is read
// before the wait and the page written after it, so a slow client keeps nobody waiting.
func (d *dashboard) limited(handle func(context.Context, *http.Request) (answer, error)) http.HandlerFunc {
	run := func(r *http.Request) (answer, error) {
		if err := r.ParseForm(); err != nil {
			return answer{}, problem{http.StatusBadRequest, "The request is malformed or too long. Go back and try again."}
		}
		ctx, cancel := context.WithTimeout(r.Context(), lookupTimeout)
		defer cancel()
		select {
		case d.slots <- struct{}{}:
			defer func() { <-d.slots }()
			return handle(ctx, r)
		case <-ctx.Done():
			return answer{}, problem{http.StatusServiceUnavailable, "Other searches are still running. Try again in a moment."}
		}
	}
	return func(w http.ResponseWriter, r *http.Request) {
		switch a, err := run(r); {
		case err != nil:
			d.pages.fail(w, err)
		case a.next != "":
			// http.Redirect would make the URL absolute, without the prefix.
			w.Header().Set("Location", a.next)
			w.WriteHeader(http.StatusSeeOther)
		default:
			d.pages.show(w, http.StatusOK, a.page, a.data)
		}
	}
}
