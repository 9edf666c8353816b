package dashboard

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/pgonce/pgonce/admin"
)

const (
	listed = 50
	// A confirmation counts this many scheduled events or interceptions, and says if there are more.
	countedToConfirm = 1000
)

// list is one page of the messages of an outbox or an inbox.
type list struct {
	Messages []admin.Message
	// Next is where the list goes on, and is empty at its end.
	Next, Outbox string
}

func (d *dashboard) parkedList(ctx context.Context, r *http.Request) (answer, error) {
	return d.list(ctx, r, "parked", (*admin.Admin).ParkedPage)
}

func (d *dashboard) scheduled(ctx context.Context, r *http.Request) (answer, error) {
	return d.list(ctx, r, "scheduled", (*admin.Admin).Scheduled)
}

type lister func(a *admin.Admin, ctx context.Context, sel admin.Selector, after string, limit int) ([]admin.Message, string, error)

func (d *dashboard) list(ctx context.Context, r *http.Request, page string, read lister) (answer, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return answer{page: page}, err
	}
	found, next, err := read(c.Admin, ctx, c.Selector, r.Form.Get("after"), listed)
	if err != nil {
		return answer{page: page}, err
	}
	return answer{page: page, data: list{found, next, c.Name}}, nil
}

// confirmation is what an action on many messages would take.
type confirmation struct {
	// Action is the route that the form posts to.
	Action, Outbox string
	// Count is of parked messages or scheduled events. More says that there may be others.
	Count, Retrying int64
	More            bool
	// Held counts the chosen messages that are, up to countedToConfirm.
	Held     int
	Failures failures
	// SeenUntil is just after the last of the failures.
	SeenUntil string
	// Intercepted counts the chosen messages that are. Released says that a retry takes them.
	Intercepted int
	Released    bool
}

func (d *dashboard) confirm(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return answer{}, err
	}
	ask := confirmation{Action: r.Form.Get("action"), Outbox: c.Name}
	switch ask.Action {
	case "retry-all", "discard-all":
		err = ask.countFailures(ctx, c)
	case "cancel":
		var found []admin.Message
		var next string
		found, next, err = c.Admin.Scheduled(ctx, c.Selector, "", countedToConfirm)
		ask.Count, ask.More = int64(len(found)), next != ""
	default:
		err = errMalformed
	}
	if err != nil {
		return answer{}, err
	}
	return answer{page: "confirm", data: ask}, nil
}

func (ask *confirmation) countFailures(ctx context.Context, c choice) error {
	ask.Failures = groupsOf(ctx, c.outbox, c.Selector, admin.ParkedGroupOptions{MaxMessages: groupedOnRequest})
	var last time.Time
	for _, g := range ask.Failures.Groups {
		ask.Count, ask.Retrying, ask.More = ask.Count+g.Count, ask.Retrying+g.Retrying, ask.More || g.More
		if g.Last.After(last) {
			last = g.Last
		}
	}
	if !last.IsZero() {
		ask.SeenUntil = last.Add(time.Microsecond).Format(time.RFC3339Nano)
	}
	if ask.Failures.Err != nil {
		return ask.Failures.Err
	}
	if ask.Action == "discard-all" && ask.Retrying > 0 {
		chosen, err := c.Admin.Parked(ctx, c.Selector, countedToConfirm)
		if err != nil {
			return err
		}
		ask.More = ask.More || len(chosen) == countedToConfirm
		ask.Held = len(slices.DeleteFunc(chosen, func(m admin.Message) bool { return m.State != "held" }))
	}
	found, err := c.intercepted(ctx, countedToConfirm)
	ask.Intercepted, ask.Released = len(found), c.Intercepted || c.ID != "" || c.BizID != "" || c.Seq != 0 // As admin.Retry has it.
	return err
}

func (c choice) intercepted(ctx context.Context, limit int) ([]admin.Message, error) {
	if c.Consumer == "" {
		return nil, nil
	}
	c.Intercepted = true
	return c.Admin.Parked(ctx, c.Selector, limit)
}

// chooseForGood is choose for an action that cannot be undone. Without a filter the form
// must ask for all, so that an empty parameter cannot choose everything.
func (d *dashboard) chooseForGood(r *http.Request) (choice, error) {
	c, err := d.choose(r.Form)
	c.All = r.PostForm.Get("all") == "yes"
	return c, err
}

// noMoreThanShown refuses an action that would now take more than its form has
// counted, in the field "shown". The rest were no part of the operator's decision.
func noMoreThanShown(r *http.Request, now int64) error {
	if shown, _ := strconv.ParseInt(r.PostForm.Get("shown"), 10, 64); now > shown {
		return problem{http.StatusConflict, "More match now than were counted, so nothing has changed. Check the new count, then confirm again."}
	}
	return nil
}

func (d *dashboard) retryAll(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return answer{}, err
	}
	c.All = true
	n, err := c.Admin.Retry(ctx, c.Selector, admin.RetryOptions{By: operator(r)})
	a, err := d.done(r, "retried", n, err)
	if err != nil {
		return a, err
	}
	// The retry has succeeded, so an error here only costs the remark.
	first, _ := c.Admin.Parked(ctx, c.Selector, 1)
	if intercepted, _ := c.intercepted(ctx, 1); len(intercepted) > 0 || len(first) > 0 && first[0].Unprovable {
		a.next += "&left"
	}
	return a, nil
}

func (d *dashboard) discardAll(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.chooseForGood(r)
	if err != nil {
		return answer{}, err
	}
	options := admin.DiscardOptions{By: operator(r), Reason: r.PostForm.Get("reason"), Waiting: r.PostForm.Get("waiting") == "yes"}
	// What was parked while the operator read the confirmation is no part of their decision.
	seen, err := timeOf(r.PostForm, "seen_until")
	if err != nil {
		return answer{}, err
	}
	if !seen.IsZero() && !options.Waiting && (c.Until.IsZero() || seen.Before(c.Until)) {
		c.Until = seen
	}
	n, err := c.Admin.Discard(ctx, c.Selector, options)
	return d.done(r, "discarded", n, err)
}

func (d *dashboard) cancel(ctx context.Context, r *http.Request) (answer, error) {
	c, err := d.chooseForGood(r)
	if err != nil {
		return answer{}, err
	}
	if r.PostForm.Has("shown") {
		found, _, err := c.Admin.Scheduled(ctx, c.Selector, "", countedToConfirm)
		if err = cmp.Or(err, noMoreThanShown(r, int64(len(found)))); err != nil {
			return answer{}, err
		}
	}
	n, err := c.Admin.CancelScheduled(ctx, c.Selector)
	return d.done(r, "cancelled", n, err)
}
