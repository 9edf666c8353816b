package dashboard

import (
	"context"
	"net/http"
	"slices"

	"github.com/pgonce/pgonce/admin"
)

// consumer is the page with a consumer's pauses.
func (d *dashboard) consumer(ctx context.Context, r *http.Request) (answer, error) {
	current, overdue, err := d.monitor.read(ctx)
	if err != nil {
		return answer{}, err
	}
	all := current.Consumers()
	i := slices.IndexFunc(all, func(c admin.ConsumerStatus) bool { return c.Name == r.Form.Get("consumer") })
	if i < 0 {
		return answer{}, problem{http.StatusNotFound, "This consumer is in none of the databases that can be read. The overview lists those that are."}
	}
	return answer{page: "consumer", data: struct {
		admin.ConsumerStatus
		Overdue bool
	}{all[i], overdue}}, nil
}

func (d *dashboard) pause(ctx context.Context, r *http.Request) (answer, error) {
	changed, err := d.admin.Pause(ctx, r.Form.Get("consumer"), admin.PauseOptions{Type: r.Form.Get("type"), By: operator(r), Reason: r.PostForm.Get("reason")})
	var n int64
	if changed {
		n = 1
	}
	return d.done(r, "paused", n, err)
}

func (d *dashboard) resume(ctx context.Context, r *http.Request) (answer, error) {
	n, err := d.admin.Resume(ctx, r.Form.Get("consumer"), r.Form.Get("type"))
	return d.done(r, "resumed", n, err)
}

func (d *dashboard) runReprocess(ctx context.Context, r *http.Request, dryRun bool) (admin.ReprocessReport, error) {
	c, err := d.choose(r.Form)
	if err != nil {
		return admin.ReprocessReport{}, err
	}
	return c.Admin.Reprocess(ctx, admin.ReprocessOptions{
		Consumer: c.Consumer, Topic: c.Topic, Type: c.Type, Key: c.Key, BizID: c.BizID, Tenant: c.Tenant, Since: c.Since, Until: c.Until,
		All: r.Form.Get("all") == "yes", Discarded: r.Form.Get("discarded") == "yes",
		Later: r.PostForm.Get("later"), By: operator(r), DryRun: dryRun,
	})
}

// reprocessDryRun shows the form, and once that is sent, what it would take. Only
// then does the page offer to do it.
func (d *dashboard) reprocessDryRun(ctx context.Context, r *http.Request) (answer, error) {
	if !r.Form.Has("count") {
		return answer{page: "reprocess"}, nil
	}
	report, err := d.runReprocess(ctx, r, true)
	if err != nil {
		return answer{page: "reprocess"}, err
	}
	return answer{page: "reprocess", data: report}, nil
}

func (d *dashboard) reprocess(ctx context.Context, r *http.Request) (answer, error) {
	report, err := d.runReprocess(ctx, r, false)
	a, err := d.done(r, "queued", report.Queued, err)
	if report.Resumed {
		a.next = "./?finished"
	}
	return a, err
}
