package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/wire"
)

// deliver turns a source's records into jobs. It never calls Done itself: the
// source may hold a lock that Done takes.
func (r *run) deliver(delivery context.Context, records []Record) {
	epoch, hasEpoch := place.Epoch(delivery)
	jobs, wanted := make([]job, len(records)), make([]*job, 0, len(records))
	var unwanted []*job
	for i, rec := range records {
		m, err := read(rec, r.in.cfg.Identify)
		j := &jobs[i]
		j.Delivery, j.Bytes, j.Tenant = delivery, len(rec.Payload), m.Tenant
		j.Item = item{Message: m, stored: m.stored(), origin: rec.Origin, route: r.routes.ofMessage(&m), done: rec.Done, epoch: epoch, hasEpoch: hasEpoch}
		if err != nil {
			j.Item.route = r.routeWithoutIdentity(rec, &m)
		}
		if j.Item.route == ignored {
			j.Progress, unwanted = state.Next(j.Progress, state.Unwanted{}, nil), append(unwanted, j)
			continue
		}
		if err != nil {
			j.Progress = state.Next(j.Progress, state.Unusable{Reason: describe(err)}, nil)
		}
		followPolicy(j)
		j.Class, wanted = r.classes[j.Item.route], append(wanted, j)
	}
	if len(unwanted) > 0 {
		go func() {
			r.in.report.batch(delivery, unwanted, time.Now())
			answer(unwanted)
		}()
	}
	add := r.dispatcher.add
	if r.screen != nil {
		add = r.screen.add
	}
	if !add(wanted) {
		go answer(wanted)
	}
}

// routeWithoutIdentity lets a record that is ignored anyway do without an identity.
func (r *run) routeWithoutIdentity(rec Record, m *Message) *route {
	typ := rec.Headers[wire.Type]
	if typ != "" && r.in.cfg.Identify == nil && r.routes.of(typ) == ignored || m.Payload == nil && r.routes[Tombstone] == ignored {
		return ignored
	}
	return unhandled
}
