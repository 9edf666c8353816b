package dashboard

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/pgonce/pgonce/admin"
)

type step struct {
	admin.Step
	// Link leads to the message, if it is still set aside.
	Link string
}

// search takes a key, an event's ID or a correlation too, though its parameter is named biz_id.
func (d *dashboard) search(ctx context.Context, r *http.Request) (answer, error) {
	name := r.Form.Get("biz_id")
	trimmed := strings.TrimSpace(name)
	if trimmed == "" {
		return answer{next: "./"}, nil
	}
	options := admin.TraceOptions{Tenant: r.Form.Get("tenant"), Search: r.Form.Get("all") == "yes", Archives: r.Form.Get("archives") == "yes"}
	steps, err := d.admin.TraceWith(ctx, name, options)
	if !failed(err) && len(steps) == 0 && trimmed != name { // Pasting often adds spaces.
		name = trimmed
		steps, err = d.admin.TraceWith(ctx, name, options)
	}
	if failed(err) {
		return answer{page: "search"}, err
	}
	return answer{page: "search", data: struct{ Steps []step }{withLinks(steps, name)}}, err
}

// withLinks links the steps that have set a message aside, unless a later one has ended that.
func withLinks(steps []admin.Step, name string) []step {
	all, settled := make([]step, len(steps)), map[string]bool{}
	for i, s := range slices.Backward(steps) {
		all[i].Step = s
		target := link("message", "", admin.Message{
			Consumer: s.Consumer, ID: s.ID, BizID: cmp.Or(s.BizID, name), Source: s.Source, Type: s.Type, Occurrence: s.Occurrence, Tenant: s.Tenant,
		})
		switch s.What {
		case "parked", "held", "retrying", "intercepted":
			if !settled[target] {
				all[i].Link = target
			}
			settled[target] = true
		case "retried", "applied", "published", "discarded", "erased":
			settled[target] = true
		}
	}
	return all
}
