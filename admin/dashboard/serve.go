package dashboard

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	atOnce = 2
	// An action and the page that reports its failure fit in the minute that the relay gives a request.
	lookupTimeout = 20 * time.Second
	actionTimeout = 35 * time.Second
)

var errMalformed = problem{http.StatusBadRequest, "The request is malformed or too long. Go back and try again."}

// answer is a page to show, or with only next set, a relative URL to go to.
type answer struct {
	page string
	data any
	next string
}

// handler may return a page along with an error, so that its form is not lost.
type handler func(context.Context, *http.Request) (answer, error)

// failed reports whether err leaves no result.
func failed(err error) bool { return err != nil && !errors.Is(err, admin.ErrPartial) }

// slots lets only a few handlers query the databases at a time. The request is read
// before the wait and the page written after it, so a slow client keeps nobody waiting.
type slots chan struct{}

func (s slots) run(ctx context.Context, timeout time.Duration, handle handler, r *http.Request) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	select {
	case s <- struct{}{}:
		defer func() { <-s }()
	case <-ctx.Done():
		return answer{}, problem{http.StatusServiceUnavailable, "Other requests are still running. Try again in a moment."}
	}
	a, err := handle(ctx, r)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("the dashboard gives up after %s; narrow the choice, or use the relay command, which has no such limit: %w", timeout, err)
	}
	return a, err
}

// page adds a route that only reads.
func (d *dashboard) page(path string, handle handler) {
	d.mux.HandleFunc("GET /"+path, func(w http.ResponseWriter, r *http.Request) {
		if r.ParseForm() != nil {
			d.show(w, r, answer{}, errMalformed)
			return
		}
		a, err := d.lookups.run(r.Context(), lookupTimeout, handle, r)
		d.show(w, r, a, err)
	})
}

// action adds a route that changes things. If it fails, the page that had its form is
// shown again, with the error and with what was typed.
func (d *dashboard) action(path string, act, form handler) {
	d.mux.HandleFunc("POST /"+path, func(w http.ResponseWriter, r *http.Request) {
		if r.ParseForm() != nil {
			d.show(w, r, answer{}, errMalformed)
			return
		}
		a, err := d.repeats.do(r, func() (answer, error) {
			defer d.monitor.expire()
			// On a second click the browser hangs up on the first request, whose answer the second then waits for.
			return d.actions.run(context.WithoutCancel(r.Context()), actionTimeout, act, r)
		})
		if err != nil {
			a, _ = d.lookups.run(r.Context(), lookupTimeout, form, r)
		}
		d.show(w, r, a, err)
	})
}

// done logs an action that took n messages, and leads to the overview, which announces it.
// outcome is a key of outcomes.
func (d *dashboard) done(r *http.Request, outcome string, n int64, err error) (answer, error) {
	if n > 0 || err == nil {
		d.record(r, outcomes[outcome].log, n)
	}
	if n > 0 && err != nil {
		err = fmt.Errorf("%d were %s, and sending this again takes the rest: %w", n, outcome, err)
	}
	return answer{next: fmt.Sprintf("./?%s=%d", outcome, n)}, err
}

func (d *dashboard) record(r *http.Request, what string, n int64) {
	attributes := []any{"by", operator(r), "count", n}
	for _, name := range choiceFields {
		if value := r.Form.Get(name); value != "" {
			if name == "id" {
				name = "message_id"
			}
			attributes = append(attributes, name, text(value))
		}
	}
	d.log.InfoContext(r.Context(), what, attributes...)
}

// operator says who acts. The user name is whatever they typed: only the token is checked.
func operator(r *http.Request) string {
	who := "dashboard at " + hostName(r.RemoteAddr)
	// Some people paste the token into both fields.
	if user, password, _ := r.BasicAuth(); user != "" && !strings.Contains(user, strings.TrimSpace(password)) {
		who = safe.Text(user, 100) + ", " + who
	}
	return who
}
