package admin

import (
	"context"
	"slices"

	"github.com/pgonce/pgonce/admin/internal/cause"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// batchSize is how many messages one statement reads or changes.
const batchSize = 1000

// asideTable is what the outbox and the inboxes both do with the messages that they
// have set aside. Each change returns how many it took.
type asideTable interface {
	Entries(ctx context.Context, sel operatordb.Selector, span operatordb.Span) ([]operatordb.Entry, error)
	List(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, bodies bool) ([]operatordb.Message, error)
	Retry(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by string, force bool) (int64, error)
	Discard(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by, reason string) (int64, error)
	Park(ctx context.Context, sel operatordb.Selector, reason string) (int64, error)
}

// aside is the chosen messages that the outbox, or one inbox, has set aside.
type aside struct {
	db     store
	table  asideTable
	chosen operatordb.Selector
}

func (s store) aside(consumer string, chosen operatordb.Selector) aside {
	if chosen.Consumer = consumer; consumer == "" {
		return aside{s, s.outbox(), chosen}
	}
	return aside{s, s.inboxes(), chosen}
}

// locate finds the outbox or the inbox that sel is about.
func (a *Admin) locate(ctx context.Context, sel Selector) (aside, error) {
	chosen, err := sel.storedForAside()
	if err != nil || sel.Consumer == "" {
		return a.own.aside("", chosen), err
	}
	c, err := a.consumer(ctx, sel.Consumer)
	return c.aside(c.Name, chosen), err
}

// locateToChange is locate for a caller that must narrow the choice or ask for all.
func (a *Admin) locateToChange(ctx context.Context, sel Selector) (aside, error) {
	if err := sel.requireChoice(); err != nil {
		return aside{}, err
	}
	return a.locate(ctx, sel)
}

// interceptions returns the table of the messages that will be parked on arrival, if the choice can match any.
func (s aside) interceptions() (inboxstore.Operator, bool) {
	return s.db.inboxes(), s.chosen.Consumer != "" && s.chosen.Group == ""
}

// walk passes the chosen messages of a span to visit, some at a time, until it
// returns false. Only this package knows a message's group, so it is checked here.
func (s aside) walk(ctx context.Context, span operatordb.Span, visit func([]operatordb.Entry) (goOn bool, err error)) error {
	if s.chosen.Group != "" {
		span.Limit = batchSize
	}
	// A choice by cause need not pass over the many messages that are only held.
	span.Failed = span.Failed || !span.Parked && (s.chosen.Group != "" || s.chosen.Error != "")
	for {
		entries, err := s.table.Entries(ctx, s.chosen, span)
		if err != nil || len(entries) == 0 {
			return err
		}
		last := len(entries) < span.Limit
		span.After = entries[len(entries)-1].Seq
		if s.chosen.Group != "" {
			entries = slices.DeleteFunc(entries, func(e operatordb.Entry) bool { return groupOf(e.Type, e.Reason) != s.chosen.Group })
		}
		if len(entries) > 0 {
			if goOn, err := visit(entries); err != nil || !goOn {
				return err
			}
		}
		if last {
			return nil
		}
	}
}

func groupOf(typ, reason string) string { return cause.ID(typ, cause.Of(reason)) }

func (s aside) batch(parked bool, entries []operatordb.Entry) operatordb.Batch {
	b := operatordb.Batch{Parked: parked}
	for _, e := range entries {
		if b.Seqs = append(b.Seqs, e.Seq); s.chosen.Group != "" {
			b.Reasons = append(b.Reasons, e.Reason)
		}
	}
	return b
}

// change applies do to the chosen messages that are parked, and with waiting to the
// others too. Each batch is a transaction. The order matters, because consumers go
// on meanwhile:
//
//   - The parked ones come last. Otherwise a retry would meet them a second time,
//     among those that wait.
//   - The newest come first. Otherwise a discard would free a key whose later
//     messages, chosen too, could be applied before their batch came. And while
//     messages keep failing, it would never reach the end.
func (s aside) change(ctx context.Context, waiting bool, do func(operatordb.Batch) (int64, error)) (changed int64, err error) {
	server, err := s.db.outbox().ServerStarted(ctx)
	if err != nil {
		return 0, err
	}
	for _, parked := range []bool{false, true} {
		if !parked && !waiting {
			continue
		}
		err := s.walk(ctx, operatordb.Span{Parked: parked, Backwards: true, Limit: batchSize}, func(entries []operatordb.Entry) (bool, error) {
			n, err := do(s.batch(parked, entries))
			changed += n
			return true, err
		})
		if err != nil {
			return changed, err
		}
	}
	if changed == 0 { // An earlier try may have done the work, in a commit that the standby lacks.
		err = s.db.outbox().AwaitStandby(ctx, server)
	}
	return changed, err
}
