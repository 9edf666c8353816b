package inbox

import (
	"cmp"
	"context"
	"slices"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// pauses is what an operator had paused at one poll. It does not change.
type pauses struct {
	stored []string // as the poll read them
	all    bool
	types  []string
	// These have the gates of the paused types.
	byType  map[string]string
	byRoute map[*route]string
}

// setPauses puts into force the pauses that a poll has read, if they have changed.
// They are types in their stored form, and an empty one for the whole consumer.
func (r *run) setPauses(ctx context.Context, stored []string) {
	if slices.Equal(stored, r.pauses.Load().stored) {
		return
	}
	p := &pauses{stored: stored, byType: map[string]string{}, byRoute: map[*route]string{}}
	for _, typ := range stored {
		if typ == "" {
			p.all = true
		} else {
			p.types, p.byType[typ] = append(p.types, typ), inboxstore.PauseGate(typ)
		}
	}
	// A handler also gets messages that are not of the type it was registered
	// for: tombstones, and those whose type is spelled another way.
	for typ, route := range r.routes {
		if gate := p.byType[identity.Stored(typ)]; gate != "" && route != ignored {
			p.byRoute[route] = gate
		}
	}
	r.enforce(p)
	if len(stored) == 0 {
		r.in.report.log.InfoContext(ctx, "resumed by an operator")
	} else {
		r.in.report.log.WarnContext(ctx, "paused by an operator until `relay resume`", "whole_consumer", p.all, "types", p.types)
	}
}

func (r *run) enforce(p *pauses) {
	r.pauses.Store(p)
	if len(p.types) == 0 && r.gatekeeper == nil {
		r.dispatcher.setPauses(p.all, nil) // No job has a gate, so none need be asked about.
	} else {
		r.dispatcher.setPauses(p.all, p.gateOf)
	}
}

// gateOf names the gate at which a job must wait before it runs, if there is one.
func (p *pauses) gateOf(j *job) string {
	return cmp.Or(p.byType[j.Item.stored.Type], p.byRoute[j.Item.route], j.Item.ownGate)
}
