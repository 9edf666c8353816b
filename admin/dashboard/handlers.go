package dashboard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/safe"
)

var errGone = problem{http.StatusNotFound,
	"This message is no longer set aside, or is in another relay's outbox. Search for its biz ID to see which."}

func (d *dashboard) overview(w http.ResponseWriter, r *http.Request) {
	current, err := d.monitor.read(r.Context())
	if err != nil {
		d.pages.fail(w, err)
		return
	}
	// The notice is made from a number in the URL, never from text there, so that
	// a forged link cannot put its own words on the page.
	var done string
	if n, err := strconv.ParseUint(r.FormValue("retried"), 10, 63); err == nil {
		done = fmt.Sprintf("Marked %d for retry. The active relay or a running consumer takes it from here.", n)
	} else if n, err := strconv.ParseUint(r.FormValue("discarded"), 10, 63); err == nil {
		done = fmt.Sprintf("Discarded %d. Anything that was held behind goes ahead.", n)
	}
	d.pages.show(w, http.StatusOK, "overview", struct {
		*reading
		Done string
	}{current, done})
}

func (d *dashboard) search(ctx context.Context, r *http.Request) (answer, error) {
	bizID := r.Form.Get("biz_id")
	trimmed := strings.TrimSpace(bizID)
	if trimmed == "" {
		return answer{next: "./"}, nil
	}
	steps, err := d.admin.Trace(ctx, bizID)
	if (err == nil || errors.Is(err, admin.ErrPartial)) && len(steps) == 0 && trimmed != bizID { // Pasting often adds spaces.
		bizID = trimmed
		steps, err = d.admin.Trace(ctx, bizID)
	}
	var leftOut error
	if errors.Is(err, admin.ErrPartial) {
		leftOut, err = err, nil
	}
	return answer{page: "search", data: struct {
		BizID   string
		Steps   []admin.Step
		LeftOut error
	}{bizID, steps, leftOut}}, err
}

func (d *dashboard) message(ctx context.Context, r *http.Request) (answer, error) {
	m, found, err := d.admin.Show(ctx, selectorOf(r.Form))
	if err == nil && !found {
		err = errGone
	}
	return answer{page: "message", data: m}, err
}

func (d *dashboard) retry(ctx context.Context, r *http.Request) (answer, error) {
	m, sel, err := d.parked(ctx, r)
	if err != nil {
		return answer{}, err
	}
	force := r.PostForm.Get("force") == "yes"
	if m.Unprovable && !force {
		return answer{}, problem{http.StatusConflict, "This message may have been applied before. Confirm that it was not, then retry."}
	}
	n, err := d.admin.Retry(ctx, sel, admin.RetryOptions{Force: force})
	return d.done(r, "retried", sel, n, err)
}

func (d *dashboard) retryAll(ctx context.Context, r *http.Request) (answer, error) {
	sel := admin.Selector{Consumer: r.Form.Get("consumer"), All: true}
	n, err := d.admin.Retry(ctx, sel, admin.RetryOptions{})
	return d.done(r, "retried", sel, n, err)
}

func (d *dashboard) discard(ctx context.Context, r *http.Request) (answer, error) {
	_, sel, err := d.parked(ctx, r)
	if err != nil {
		return answer{}, err
	}
	n, err := d.admin.Discard(ctx, sel, admin.DiscardOptions{By: operator(r), Reason: r.PostForm.Get("reason")})
	return d.done(r, "discarded", sel, n, err)
}

// parked finds the one message that an action names, and checks that it is
// still parked: the page that offered the action may be old.
func (d *dashboard) parked(ctx context.Context, r *http.Request) (m admin.Message, sel admin.Selector, err error) {
	sel = selectorOf(r.Form)
	if sel.ID == "" && sel.BizID == "" {
		return m, sel, problem{http.StatusBadRequest, "No message is named. Give its id or biz_id."}
	}
	matches, err := d.admin.Parked(ctx, sel, listed)
	switch {
	case err != nil:
		return m, sel, err
	case len(matches) == 0:
		return m, sel, errGone
	case slices.ContainsFunc(matches, func(other admin.Message) bool { return queryOf(other) != queryOf(matches[0]) }):
		return m, sel, problem{http.StatusConflict, "Several messages match, so nothing has changed. Choose among them with relay parked."}
	case matches[0].State != "parked":
		return m, sel, problem{http.StatusConflict, "This message is " + matches[0].State + ", not parked, so nothing has changed."}
	}
	sel.Seq = matches[0].Seq // Another of the same name may be parked meanwhile.
	return matches[0], sel, nil
}

func (d *dashboard) done(r *http.Request, what string, sel admin.Selector, n int64, err error) (answer, error) {
	if err != nil {
		return answer{}, err
	}
	if n > 0 {
		d.monitor.changed.Store(true)
	}
	d.log.InfoContext(r.Context(), "parked messages "+what, "by", operator(r), "count", n,
		"consumer", text(sel.Consumer), "message_id", text(sel.ID), "biz_id", text(sel.BizID))
	return answer{next: fmt.Sprintf("./?%s=%d", what, n)}, nil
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

func selectorOf(q url.Values) admin.Selector {
	seq, err := strconv.ParseInt(cmp.Or(q.Get("seq"), "0"), 10, 64)
	if err != nil {
		seq = -1 // The Admin refuses this, where 0 would widen the choice.
	}
	return admin.Selector{
		Seq: seq, Consumer: q.Get("consumer"), ID: q.Get("id"), BizID: q.Get("biz_id"),
		Source: q.Get("source"), Type: q.Get("type"), Occurrence: q.Get("occurrence"),
	}
}

// queryOf is the inverse of selectorOf. Names travel in URLs, because a browser
// changes the line ends in a form's fields.
func queryOf(m admin.Message) string {
	q := url.Values{}
	for name, value := range map[string]string{
		"consumer": m.Consumer, "id": m.ID, "biz_id": m.BizID, "source": m.Source, "type": m.Type, "occurrence": m.Occurrence,
	} {
		if value != "" {
			q.Set(name, value)
		}
	}
	if m.Seq != 0 {
		q.Set("seq", strconv.FormatInt(m.Seq, 10))
	}
	return q.Encode()
}
