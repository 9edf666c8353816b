package inbox

import (
	"context"
	"slices"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// setPauses puts into force the pauses that a poll has read, if they have changed.
// They are types in their stored form, and an empty one for the whole consumer.
func (r *run) setPauses(ctx context.Context, paused []string) {
	if slices.Equal(paused, r.paused) {
		return
	}
	r.paused = paused
	all, types := slices.Contains(paused, ""), slices.DeleteFunc(slices.Clone(paused), func(typ string) bool { return typ == "" })
	r.dispatcher.setPauses(all, r.pauseGate(types))
	if len(paused) == 0 {
		r.in.report.log.InfoContext(ctx, "resumed by an operator")
	} else {
		r.in.report.log.WarnContext(ctx, "paused by an operator until `relay resume`", "whole_consumer", all, "types", types)
	}
}

// pauseGate returns the function that names the gate of a job whose type is paused.
// It is nil if no type is.
func (r *run) pauseGate(types []string) func(*job) string {
	if len(types) == 0 {
		return nil
	}
	byType, byRoute := map[string]string{}, map[*route]string{}
	for _, typ := range types {
		byType[typ] = inboxstore.PauseGate(typ)
	}
	// A handler also gets messages that are not of the type it was registered
	// for: tombstones, and those whose type is spelled another way.
	for typ, route := range r.routes {
		if gate := byType[identity.Stored(typ)]; gate != "" && route != ignored {
			byRoute[route] = gate
		}
	}
	return func(j *job) string {
		if gate := byType[j.Item.stored.Type]; gate != "" {
			return gate
		}
		return byRoute[j.Item.route]
	}
}
