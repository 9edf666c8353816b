package dashboard

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/pgonce/pgonce/admin"
)

type sagaOverview struct {
	Counts []admin.SagaCount
	Listed []admin.Saga
	// Chosen says that the request has narrowed the list. Otherwise it has the stuck ones.
	Chosen, More bool
}

func sagaSelector(r *http.Request) admin.SagaSelector {
	q := r.Form
	return admin.SagaSelector{
		ID: q.Get("id"), Name: q.Get("name"), Consumer: q.Get("consumer"), Tenant: q.Get("tenant"), Status: q.Get("status"), Step: q.Get("step"),
	}
}

func (d *dashboard) sagas(ctx context.Context, r *http.Request) (answer, error) {
	sel := sagaSelector(r)
	minutes, err := strconv.ParseUint(cmp.Or(strings.TrimSpace(r.Form.Get("minutes")), "0"), 10, 24)
	if err != nil {
		return answer{page: "sagas"}, problem{http.StatusBadRequest, "The minutes are not a whole number. Give one such as 15."}
	}
	sel.IdleFor = time.Duration(minutes) * time.Minute
	sel.Stuck = sel == admin.SagaSelector{} && r.Form.Get("minutes") == ""
	o := sagaOverview{Chosen: !sel.Stuck}
	if o.Counts, err = d.admin.CountSagas(ctx); !failed(err) {
		o.Listed, err = d.admin.Sagas(ctx, sel, listed+1)
	}
	if failed(err) {
		return answer{page: "sagas"}, err
	}
	o.Listed, o.More = o.Listed[:min(len(o.Listed), listed)], len(o.Listed) > listed
	return answer{page: "sagas", data: o}, err
}

func (d *dashboard) saga(ctx context.Context, r *http.Request) (answer, error) {
	sel := sagaSelector(r)
	if sel.ID == "" {
		return answer{}, errMalformed
	}
	found, err := d.admin.Sagas(ctx, sel, listed)
	if err == nil && len(found) == 0 {
		err = problem{http.StatusNotFound, "No saga has that ID. It never started, is past retention, or is in another database."}
	}
	if failed(err) {
		return answer{}, err
	}
	return answer{page: "saga", data: found}, err
}
