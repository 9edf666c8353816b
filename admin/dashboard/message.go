package dashboard

import (
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/pgonce/pgonce/admin"
)

var errGone = problem{http.StatusNotFound, "This message is no longer set aside. Its timeline says what became of it."}

// message looks in every outbox for an event whose link names none, as a timeline's does.
func (d *dashboard) message(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return answer{}, err
	}
	m, found, err := c.Admin.Show(ctx, c.Selector)
	if c.Consumer == "" && r.Form.Get("outbox") == "" {
		for i := 1; i < len(d.outboxes) && !found; i++ {
			c.outbox = d.outboxes[i]
			ctx, cancel := context.WithTimeout(ctx, otherOutboxTimeout)
			var otherErr error
			m, found, otherErr = c.Admin.Show(ctx, c.Selector)
			cancel()
			err = errors.Join(err, otherErr)
		}
	}
	switch {
	case found:
		return answer{page: "message", data: struct {
			admin.Message
			Outbox string
		}{m, c.Name}}, nil
	case err != nil:
		return answer{}, err
	}
	return answer{}, errGone
}

func (d *dashboard) retry(ctx context.Context, r *http.Request) (answer, error) {
	states := []string{"parked"}
	release := r.PostForm.Get("release") == "yes"
	if release {
		states = append(states, "intercepted")
	}
	m, c, err := d.oneMessage(ctx, r, states...)
	if err != nil {
		return answer{}, err
	}
	if m.Intercepted && !release {
		return answer{}, problem{http.StatusConflict, "This message was intercepted, and may crash its consumer again. Confirm that the cause is mended, then retry."}
	}
	force := r.PostForm.Get("force") == "yes"
	if m.Unprovable && !force {
		return answer{}, problem{http.StatusConflict, "This message may have been applied before. Confirm that it was not, then retry."}
	}
	n, err := c.Admin.Retry(ctx, c.Selector, admin.RetryOptions{Force: force, By: operator(r)})
	return d.done(r, "retried", n, err)
}

func (d *dashboard) discard(ctx context.Context, r *http.Request) (answer, error) {
	_, c, err := d.oneMessage(ctx, r, "parked")
	if err != nil {
		return answer{}, err
	}
	n, err := c.Admin.Discard(ctx, c.Selector, admin.DiscardOptions{By: operator(r), Reason: r.PostForm.Get("reason")})
	return d.done(r, "discarded", n, err)
}

// oneMessage finds the message that an action names, and checks that it is still
// in one of the states: the page that offered the action may be old.
func (d *dashboard) oneMessage(ctx context.Context, r *http.Request, states ...string) (m admin.Message, c choice, err error) {
	if c, err = d.choose(r.Form); err != nil {
		return m, c, err
	}
	if c.ID == "" && c.BizID == "" {
		return m, c, problem{http.StatusBadRequest, "No message is named. Give its id or biz_id."}
	}
	matches, err := c.Admin.Parked(ctx, c.Selector, listed)
	switch {
	case err != nil:
		return m, c, err
	case len(matches) == 0:
		return m, c, errGone
	case slices.ContainsFunc(matches, func(other admin.Message) bool { return link("", "", other) != link("", "", matches[0]) }):
		return m, c, problem{http.StatusConflict, "Several messages match, so nothing has changed. Choose among them in the list."}
	case !slices.Contains(states, matches[0].State):
		return m, c, problem{http.StatusConflict, "This message is " + matches[0].State + ", not parked, so nothing has changed."}
	}
	c.Seq = matches[0].Seq // Another of the same name may be parked meanwhile.
	return matches[0], c, nil
}
