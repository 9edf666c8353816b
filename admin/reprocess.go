package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

// The values of ReprocessOptions.Later.
const (
	laterFollow = "follow"
	laterSkip   = "skip"
)

// ReprocessOptions chooses events for one consumer to apply again.
type ReprocessOptions struct {
	// Consumer is required.
	Consumer string
	// An event must match all of these that are set. Since and Until bound the time
	// at which it was enqueued; Until is exclusive.
	Topic, Type, Key, BizID string
	Since, Until            time.Time
	// Tenant is as in [Selector].
	Tenant string
	// All must be set to reprocess with none of those.
	All bool

	// Later says what becomes of a key's later events: those that the consumer has applied
	// after a chosen one, and that are not chosen themselves. If there are any, it must be:
	//   - "follow": they are applied again too, which restores each key's newest state
	//     but repeats their increments; or
	//   - "skip": they are left out, so a chosen event may overwrite what they wrote.
	Later string
	// Discarded also brings back the chosen messages that were discarded from the inbox.
	Discarded bool
	// By says who asks, for Trace. The default is the database's role.
	By string
	// DryRun only counts, and refuses nothing.
	DryRun bool
}

// ReprocessReport counts what Reprocess found.
type ReprocessReport struct {
	// Events counts the chosen events that can be applied again, and Keys their keys.
	Events int64 `json:"events"`
	Keys   int64 `json:"keys"`
	// Later counts the later events of those keys, and KeysWithLater the keys that have any.
	Later         int64 `json:"later"`
	KeysWithLater int64 `json:"keys_with_later"`
	// KeysAside counts the keys that have messages aside, and SomeKeysAside names up to ten.
	KeysAside     int64    `json:"keys_aside"`
	SomeKeysAside []string `json:"some_keys_aside,omitempty"`

	// The next four count chosen events that are left out.
	//
	// NotReceived ones have no claim. They are still on their way, or Reconcile can repair them.
	NotReceived int64 `json:"not_received"`
	Discarded   int64 `json:"discarded"`
	// Duplicates were skipped, because another event had claimed their identity.
	Duplicates int64 `json:"duplicates"`
	// OutOfOrder ones are past retention. Only a replay's copy is left, and not at their place in the log.
	// One that lies behind a chosen event of its key counts even if it is not chosen itself.
	OutOfOrder int64 `json:"out_of_order"`

	// Queued counts the events that the consumer will now apply.
	Queued int64 `json:"queued"`
	// Resumed says that an earlier run had been interrupted after it had queued
	// everything. That run is now finished, and nothing else was done or counted.
	Resumed bool `json:"resumed"`
}

const (
	// spareRows is room for the events that the consumer applies between counting and queueing.
	spareRows = 100_000
	// undoTimeout is how long a run that has failed or was cancelled may take to clean up.
	undoTimeout = 30 * time.Second
)

// Reprocess has one consumer apply events again that the outbox still has. That sets
// aside the promise that each is applied once. The events do not pass through the
// broker: they are stored in the consumer's inbox_aside, as it first received them,
// and it runs them in their keys' order. New messages of those keys wait behind them.
//
// It refuses keys that have messages aside and, unless o.Later is set, keys with later
// events. Those errors match [ErrInvalid], and come with a report.
//
// It queues everything or nothing. If it is interrupted, its keys may be held until it
// is run again, which applies no event an extra time. It looks for the identity that the
// producer gave, so it does not suit a consumer that derives identities of its own.
func (a *Admin) Reprocess(ctx context.Context, o ReprocessOptions) (ReprocessReport, error) {
	if err := o.check(); err != nil {
		return ReprocessReport{}, err
	}
	c, err := a.consumer(ctx, o.Consumer)
	if err != nil {
		return ReprocessReport{}, err
	}
	if len(c.Topics) == 0 {
		return ReprocessReport{}, invalid("consumer %.80q reads no topic, so it would run nothing: give one that runs on a source", o.Consumer)
	}
	if !o.DryRun {
		switch earlier, err := c.inboxes().UnfinishedReprocess(ctx, c.Name); {
		case err != nil:
			return ReprocessReport{}, err
		case earlier != nil && earlier.Complete:
			return ReprocessReport{Resumed: true}, earlier.Start(ctx)
		case earlier != nil:
			if err := earlier.Undo(ctx); err != nil {
				return ReprocessReport{}, err
			}
		}
	}
	r := &reprocessor{ReprocessOptions: o, outbox: a.own.outbox(), inbox: c, heads: map[inboxstore.Key]head{}}
	if err := r.count(ctx); err != nil || o.DryRun {
		return r.report, err
	}
	switch {
	case r.report.KeysAside > 0:
		err = invalid("nothing is reprocessed, because keys have messages that are parked, retrying or held (%d, such as %.80q): retry or discard those first, or narrow the choice",
			r.report.KeysAside, r.report.SomeKeysAside[0])
	case r.report.Later > 0 && o.Later == "":
		err = r.undecided()
	case r.report.Events > 0:
		err = r.queue(ctx)
	}
	return r.report, err
}

func (o ReprocessOptions) check() error {
	switch {
	case o.Consumer == "":
		return invalid("the consumer's name is empty: say who is to apply the events again")
	case !o.All && o.Topic+o.Type+o.Key+o.BizID+o.Tenant == "" && o.Since.IsZero() && o.Until.IsZero():
		return invalid("nothing is chosen: give a time, a type, a key, a biz ID, a tenant or a topic, or ask for all")
	case !o.Until.IsZero() && !o.Since.Before(o.Until):
		return invalid("the time range is empty: since (%s) must be before until (%s)", o.Since.Format(time.RFC3339), o.Until.Format(time.RFC3339))
	case o.Later != "" && o.Later != laterFollow && o.Later != laterSkip:
		return invalid("later events cannot %.80q: give follow or skip", o.Later)
	}
	_, err := Selector{Topic: o.Topic, Type: o.Type, Key: o.Key, BizID: o.BizID, Tenant: o.Tenant}.stored()
	return err
}

func (r *reprocessor) undecided() error {
	return invalid("nothing is reprocessed, because there are later events (%d, in %d of the keys): choose whether those follow, "+
		"which restores the newest state but repeats increments, or are skipped, which lets old values overwrite new ones",
		r.report.Later, r.report.KeysWithLater)
}

// queue stores the events while the consumer goes on running.
//
// Say a key's events are 1 and 2, and 3 is on its way. Were 1 and 2 simply stored, the
// consumer might apply 3 just before, and the key would end at 2. So:
//
//  1. Numbers are reserved. Rows with them come before all that are set aside from now on.
//  2. Each key's first event, its head, is stored but may not run. A message that is
//     claimed from then on is held behind it.
//  3. The transactions that had claimed before that are waited for. Now 3 is either
//     applied, or will be held. The key stands still.
//  4. The log is read again, and the other applied events are stored, 3 too if it is one.
//  5. The run is marked complete, and the heads are started.
//
// Until step 5 nothing has run, so a run that fails is undone by deleting its rows.
func (r *reprocessor) queue(ctx context.Context) error {
	run, err := r.inbox.inboxes().BeginReprocess(ctx, r.inbox.Name, note(r.By), r.report.Events+r.report.Later+spareRows)
	if err != nil {
		return err
	}
	queued, err := r.store(ctx, run)
	if err == nil {
		err = run.MarkComplete(ctx, int64(len(r.heads)))
	}
	finishing, cancel := pace.Linger(ctx, undoTimeout)
	defer cancel()
	if err == nil {
		if err = run.Start(finishing); err != nil {
			return fmt.Errorf("the events are queued, but some keys are held until this is run again: %w", err)
		}
		r.report.Queued = queued
		return nil
	}
	if undoErr := run.Undo(finishing); undoErr != nil {
		return fmt.Errorf("some keys may be held until this is run again: %w", errors.Join(err, undoErr))
	}
	if errors.Is(err, inboxstore.ErrKeyAside) {
		return invalid("nothing is reprocessed, because %s: try again", inboxstore.ErrKeyAside)
	}
	return err
}

// store does steps 2 to 4, and returns how many rows it has stored.
func (r *reprocessor) store(ctx context.Context, run *inboxstore.Reprocess) (stored int64, err error) {
	// A message that drew its number before the reservation must be visible to step 2.
	if err := r.inbox.inboxes().AwaitClaimers(ctx); err != nil {
		return 0, err
	}
	copyAll := func(events []outboxstore.Published, heads bool) error {
		want := stored + int64(len(events))
		err := r.outbox.ReadEvents(ctx, events, func(batch []wire.Event) error {
			messages, err := asReceived(batch)
			if err != nil {
				return err
			}
			stored += int64(len(messages))
			return run.Store(ctx, messages, heads)
		})
		if err == nil && stored != want {
			return errors.New("retention or an erasure has just removed some of the events: try again")
		}
		return err
	}
	heads := slices.SortedFunc(maps.Values(r.heads), func(a, b head) int { return cmp.Compare(a.position, b.position) })
	for some := range slices.Chunk(heads, eventsPerLookup) {
		if err := copyAll(convert(some, head.event), true); err != nil {
			return 0, err
		}
	}
	if err := r.inbox.inboxes().AwaitClaimers(ctx); err != nil {
		return 0, err
	}
	err = r.eachAfterHeads(ctx, func(events []outboxstore.Published) error { return copyAll(events, false) })
	return stored, err
}

// asReceived returns events as a consumer gets them from Kafka.
func asReceived(events []wire.Event) ([]inboxstore.Message, error) {
	messages := make([]inboxstore.Message, len(events))
	for i, e := range events {
		sent, err := e.Message()
		if err != nil {
			return nil, err
		}
		sent.Metadata[wire.WatermillID] = sent.UUID
		messages[i] = inboxstore.Message{
			Identity: identity.Parts{Source: e.Source, Type: e.Type, BizID: e.BizID, Occurrence: e.Occurrence},
			ID:       e.ID, Topic: e.Topic, Key: wire.KeyOf(sent), Time: e.Time.UTC(), Headers: sent.Metadata, Payload: sent.Payload,
		}
	}
	return messages, nil
}
