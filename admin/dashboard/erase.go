package dashboard

import (
	"cmp"
	"context"
	"net/http"

	"github.com/pgonce/pgonce/admin"
)

type erasure struct {
	admin.EraseReport
	Done bool
}

// eraseDryRun shows the form, and once that is sent, what it would take. Only then
// does the page offer to do it.
func (d *dashboard) eraseDryRun(ctx context.Context, r *http.Request) (answer, error) {
	if !r.Form.Has("key") && !r.Form.Has("biz_id") {
		return answer{page: "erase"}, nil
	}
	report, err := d.admin.Erase(ctx, admin.EraseOptions{Key: r.Form.Get("key"), BizID: r.Form.Get("biz_id"), Tenant: r.Form.Get("tenant"), DryRun: true})
	if err != nil {
		return answer{page: "erase"}, err
	}
	return answer{page: "erase", data: erasure{EraseReport: report}}, nil
}

func (d *dashboard) erase(ctx context.Context, r *http.Request) (answer, error) {
	options := admin.EraseOptions{Key: r.Form.Get("key"), BizID: r.Form.Get("biz_id"), Tenant: r.Form.Get("tenant"), DryRun: true}
	if r.PostForm.Has("shown") {
		counted, err := d.admin.Erase(ctx, options)
		if err = cmp.Or(err, noMoreThanShown(r, counted.Undelivered())); err != nil {
			return answer{}, err
		}
	}
	options.By, options.Reason, options.Discard, options.DryRun = operator(r), r.PostForm.Get("reason"), r.PostForm.Get("discard") == "yes", false
	report, err := d.admin.Erase(ctx, options)
	if err != nil {
		return answer{}, err
	}
	d.record(r, "events erased", report.Events+report.Scheduled+report.Archived+report.Aside+report.Sagas)
	return answer{page: "erase", data: erasure{report, true}}, nil
}
