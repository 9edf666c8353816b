package admin

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

const (
	// maxReprocessedKeys bounds memory.
	maxReprocessedKeys = 1_000_000
	// eventsPerLookup keeps each statement on the inbox short.
	eventsPerLookup = 2000
	// Events that are enqueued together may take their times and positions in different orders.
	timeSlack = time.Second
)

// reprocessor is one run of Reprocess.
type reprocessor struct {
	ReprocessOptions
	outbox outboxstore.Operator
	inbox  consumer
	report ReprocessReport

	// The chosen events lie above this position.
	before int64
	// misplaced has the positions of the copies whose originals have expired.
	misplaced map[int64]bool
	heads     map[inboxstore.Key]head
}

// head is the first event of a key that is to be applied again.
type head struct {
	position int64
	bytes    int
	hasLater bool
}

func (h head) event() outboxstore.Published {
	return outboxstore.Published{Position: h.position, Message: operatordb.Message{Bytes: h.bytes}}
}

func keyOf(e outboxstore.Published) inboxstore.Key { return inboxstore.Key{Topic: e.Topic, Key: e.Key} }

// chosen leaves the tenant, the topic and the key to the walk.
func (r *reprocessor) chosen(e outboxstore.Published) bool {
	return (r.Type == "" || e.Type == r.Type) && (r.BizID == "" || e.BizID == r.BizID) &&
		!e.Time.Before(r.Since) && (r.Until.IsZero() || e.Time.Before(r.Until))
}

// fate is what an event has come to in the consumer.
type fate int

const (
	wasApplied fate = iota
	isAside
	notReceived
	wasDiscarded
	wasDuplicate
	outOfOrder
)

// judge decides an event's fate. Where no claim names the event that was applied, that
// was the first of its identity, and seen remembers those.
func (r *reprocessor) judge(e outboxstore.Published, f inboxstore.Fate, seen map[identity.Parts]bool) fate {
	id := identity.Parts{Source: e.Source, Type: e.Type, BizID: e.BizID, Occurrence: e.Occurrence}
	unnamed := f.Claimant == nil && e.Time.Before(f.Horizon) || f.Claimant != nil && *f.Claimant == ""
	first := unnamed && !seen[id]
	if unnamed {
		seen[id] = true
	}
	switch {
	case f.Aside:
		return isAside
	case r.misplaced[e.Position]:
		return outOfOrder
	case f.Discarded && r.Discarded && r.chosen(e):
		return wasApplied
	case f.Discarded:
		return wasDiscarded
	case first || f.WasParked || f.Claimant != nil && *f.Claimant == identity.Stored(e.ID):
		return wasApplied
	case f.Claimant == nil && !unnamed:
		return notReceived
	}
	return wasDuplicate
}

// walk reads the log from the first chosen event to its end. It passes on, in order
// and with their fates, the events that are chosen or of a key with a chosen one.
func (r *reprocessor) walk(ctx context.Context, visit func([]outboxstore.Published, []fate) error) error {
	seen := map[identity.Parts]bool{}
	return r.outbox.WalkFrom(ctx, operatordb.Selector{Tenant: r.Tenant, Topic: r.Topic, Key: folded(r.Tenant, r.Key)}, r.before, func(w outboxstore.Window) error {
		events, err := w.Originals(ctx, r.inbox.Topics)
		if err != nil {
			return err
		}
		chosenKeys := map[inboxstore.Key]bool{}
		events = slices.DeleteFunc(events, func(e outboxstore.Published) bool {
			if !r.inbox.takes(e.Topic, e.Type) {
				return true
			}
			if r.chosen(e) {
				chosenKeys[keyOf(e)] = true
			}
			_, hasHead := r.heads[keyOf(e)]
			return !hasHead && !chosenKeys[keyOf(e)]
		})
		for some := range slices.Chunk(events, eventsPerLookup) {
			found, err := r.inbox.inboxes().Fates(ctx, r.inbox.Name, messagesOf(some))
			if err != nil {
				return err
			}
			fates := make([]fate, len(some))
			for i, e := range some {
				fates[i] = r.judge(e, found[i], seen)
			}
			if err := visit(some, fates); err != nil {
				return err
			}
		}
		if max(len(r.heads), len(seen)) > maxReprocessedKeys {
			return tooManyChosen()
		}
		return nil
	})
}

func tooManyChosen() error {
	return invalid("over %d keys or operations are chosen: reprocess a topic, a type or a shorter time at once", maxReprocessedKeys)
}

func (r *reprocessor) selector() operatordb.Selector {
	return operatordb.Selector{Topic: r.Topic, Type: r.Type, Key: folded(r.Tenant, r.Key), BizID: r.BizID, Tenant: r.Tenant}
}

// findMisplaced finds, for the chosen keys, the replay copies whose originals have expired.
// Nothing marks such a copy, but it has its original's time. So it is older than the first
// row that retention has kept or, since that may be a copy too, than an earlier row of its key.
// That row may lie before all the chosen ones, so the whole log is read.
func (r *reprocessor) findMisplaced(ctx context.Context) error {
	firstKept, keptSince, err := r.outbox.FirstKept(ctx)
	if err != nil || firstKept == 1 {
		return err
	}
	r.misplaced = map[int64]bool{}
	newest := map[inboxstore.Key]time.Time{}
	each := func(visit func(outboxstore.Published)) func(outboxstore.Window) error {
		return func(w outboxstore.Window) error {
			events, err := w.Originals(ctx, r.inbox.Topics)
			for _, e := range events {
				visit(e)
			}
			if max(len(newest), len(r.misplaced)) > maxReprocessedKeys {
				return tooManyChosen()
			}
			return err
		}
	}
	err = r.outbox.Walk(ctx, r.selector(), r.Since, r.Until, each(func(e outboxstore.Published) { newest[keyOf(e)] = time.Time{} }))
	if err != nil {
		return err
	}
	return r.outbox.WalkFrom(ctx, operatordb.Selector{Tenant: r.Tenant, Topic: r.Topic, Key: folded(r.Tenant, r.Key)}, 0, each(func(e outboxstore.Published) {
		latest, chosen := newest[keyOf(e)]
		switch at := e.Time.Add(timeSlack); {
		case !chosen:
		case at.Before(latest) || e.Position > firstKept && at.Before(keptSince):
			r.misplaced[e.Position] = true
		case e.Time.After(latest):
			newest[keyOf(e)] = e.Time
		}
	}))
}

// count finds the heads and fills in the report. It changes nothing.
func (r *reprocessor) count(ctx context.Context) (err error) {
	var last int64
	r.before, last, err = r.outbox.Bounds(ctx, r.selector(), r.Since, r.Until)
	if err != nil || last == 0 {
		return err
	}
	if err := r.findMisplaced(ctx); err != nil {
		return err
	}

	leftOut := map[fate]*int64{
		notReceived: &r.report.NotReceived, wasDiscarded: &r.report.Discarded, wasDuplicate: &r.report.Duplicates, outOfOrder: &r.report.OutOfOrder,
	}
	err = r.walk(ctx, func(events []outboxstore.Published, fates []fate) error {
		for i, e := range events {
			h, hasHead := r.heads[keyOf(e)]
			switch {
			case !r.chosen(e):
				if hasHead && fates[i] == wasApplied {
					r.countLater(keyOf(e), h)
				} else if hasHead && fates[i] == outOfOrder {
					r.report.OutOfOrder++
				}
			case leftOut[fates[i]] != nil:
				*leftOut[fates[i]]++
			default: // If it is aside, its key is refused below.
				if r.report.Events++; !hasHead {
					r.heads[keyOf(e)] = head{position: e.Position, bytes: e.Bytes}
				}
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	r.report.Keys = int64(len(r.heads))
	for keys := range slices.Chunk(slices.Collect(maps.Keys(r.heads)), eventsPerLookup) {
		aside, err := r.inbox.inboxes().KeysAside(ctx, r.inbox.Name, keys)
		if err != nil {
			return err
		}
		r.report.KeysAside += int64(len(aside))
		r.report.SomeKeysAside = append(r.report.SomeKeysAside, aside[:min(len(aside), 10-len(r.report.SomeKeysAside))]...)
	}
	slices.Sort(r.report.SomeKeysAside)
	return nil
}

func (r *reprocessor) countLater(key inboxstore.Key, h head) {
	if r.report.Later++; !h.hasLater {
		r.heads[key] = head{h.position, h.bytes, true}
		r.report.KeysWithLater++
	}
}

// eachAfterHeads passes on the events that are to be applied after their keys' heads.
func (r *reprocessor) eachAfterHeads(ctx context.Context, visit func([]outboxstore.Published) error) error {
	return r.walk(ctx, func(events []outboxstore.Published, fates []fate) error {
		var again []outboxstore.Published
		for i, e := range events {
			h, hasHead := r.heads[keyOf(e)]
			switch {
			case !hasHead || e.Position <= h.position || fates[i] != wasApplied:
			case r.chosen(e) || r.Later == laterFollow:
				again = append(again, e)
			case r.Later == "": // It was applied after the count.
				r.countLater(keyOf(e), h)
				return r.undecided()
			}
		}
		return visit(again)
	})
}
