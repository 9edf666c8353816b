package admin

import (
	"context"
	"errors"
	"fmt"

	"github.com/google/uuid"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// EraseOptions is the decision to erase a key or a biz ID.
type EraseOptions struct {
	// Give one of Key and BizID. It is looked for in every topic and consumer.
	// A digest, as a listing shows it for a long name, stands for that name.
	Key, BizID string
	// Tenant is whose key or biz ID it is. Without it, no tenant's events are erased.
	Tenant string
	// By and Reason are required, and kept for good in each database's table erasure.
	By, Reason string
	// Discard also takes what is not yet delivered: events that are scheduled or
	// unpublished, messages that are aside in an inbox, and sagas that have not ended. That gives up the
	// promise that every committed event is delivered.
	Discard bool
	// DryRun only counts, and refuses nothing.
	DryRun bool
}

// EraseReport counts what Erase took, in all databases. After a dry run or a
// refusal it counts what is there, apart from Texts.
type EraseReport struct {
	// Events counts rows of the outbox, replay copies included.
	Events int64 `json:"events"`
	// Unpublished is how many of Events the relay had still to send.
	Unpublished int64 `json:"unpublished"`
	// Scheduled includes recurring events.
	Scheduled int64 `json:"scheduled"`
	Archived  int64 `json:"archived"`
	// Aside counts the inboxes' parked, retrying and held messages.
	Aside int64 `json:"aside"`
	// Sagas counts those that have lost their state and history. OpenSagas is how
	// many of them had not ended: they take no more steps, and compensate nothing.
	Sagas     int64 `json:"sagas"`
	OpenSagas int64 `json:"open_sagas"`
	// Texts counts the records of failures, discards and mismatches whose text was blanked.
	Texts int64 `json:"texts"`
	// OutOfReach lists where the data may still be.
	OutOfReach []string `json:"out_of_reach"`
}

// Undelivered counts what can be erased only by discarding it.
func (r EraseReport) Undelivered() int64 { return r.Unpublished + r.Scheduled + r.Aside + r.OpenSagas }

func (r *EraseReport) add(c outboxstore.Erasable) {
	r.Events, r.Unpublished, r.Scheduled, r.Archived = r.Events+c.Log, r.Unpublished+c.Undelivered, r.Scheduled+c.Scheduled, r.Archived+c.Archived
}

func (r *EraseReport) addSagas(open, ended int64) {
	r.Sagas, r.OpenSagas = r.Sagas+open+ended, r.OpenSagas+open
}

func outOfReach() []string {
	return []string{
		"Kafka, or another broker, keeps what was sent to it until its own retention ends, and a consumer that has not read it yet still gets it",
		"backups, the write-ahead log, delayed standbys and change data capture; a restore undoes the erasure",
		"dead rows on disk, until PostgreSQL reuses their space",
		"your own tables, logs and traces, and the databases and schemas that were not given",
		"keys, biz IDs, event IDs and a 64-bit hash of each payload, which deduplication and trace need",
		"httponce's stored responses, which are encrypted and expire by themselves, and machine_history, which has row IDs and statuses",
		"what a saga's state has taken from events with another key or biz ID",
	}
}

// nameUnsearchableSagas adds to what is out of reach the sagas that may have had an erased event.
func (a *Admin) nameUnsearchableSagas(ctx context.Context, e operatordb.Erasure, report *EraseReport) error {
	const most = 20
	for _, s := range a.stores {
		sagas, err := s.sagas().Unsearchable(ctx, e, most+1)
		if err != nil {
			return err
		}
		for i, g := range sagas {
			which := fmt.Sprintf("saga %s %q, whose history has", g.Name, g.ID)
			if i == most {
				which = "further sagas, whose histories have"
			}
			report.OutOfReach = append(report.OutOfReach, "the state of "+which+" dropped entries, perhaps of such an event: to erase a saga, give its ID as the key")
		}
	}
	return nil
}

// Erase removes the payloads, headers and error texts of a key or a biz ID from
// every database. The events' rows are deleted, so nothing can send them again.
// Their claims stay, so a redelivery is still a duplicate, and Trace shows who
// erased them.
//
// It changes nothing unless every database can be read, nor, without Discard,
// while anything is undelivered; that error matches [ErrInvalid]. After a later
// error the report says how far it got, and running it again finishes the work.
func (a *Admin) Erase(ctx context.Context, o EraseOptions) (EraseReport, error) {
	if o.Tenant == "" { // The key may have been copied in its stored form.
		o.Tenant, o.Key = identity.Unfold(o.Key)
	}
	e := operatordb.Erasure{ID: uuid.NewString(), Key: folded(o.Tenant, o.Key), BizID: o.BizID, Tenant: o.Tenant, By: note(o.By), Reason: note(o.Reason), Discard: o.Discard}
	switch {
	case (o.Key == "") == (o.BizID == ""):
		return EraseReport{}, invalid("give either the key or the biz ID to erase")
	case !isText(o.Tenant):
		return EraseReport{}, checkTenant(o.Tenant)
	case !o.DryRun && (e.By == "" || e.Reason == ""):
		return EraseReport{}, invalid("an erasure is recorded: say who erases and give a reason")
	}
	if err := a.reachAll(ctx); err != nil {
		return EraseReport{}, err
	}
	if o.DryRun || !o.Discard {
		found, err := a.countErasable(ctx, e)
		if err == nil && o.DryRun {
			err = a.nameUnsearchableSagas(ctx, e, &found)
		}
		if err != nil || o.DryRun {
			return found, err
		}
		if found.Undelivered() > 0 {
			return found, invalid("nothing is erased, because not all is delivered yet (%d unpublished, %d scheduled, %d aside in an inbox, %d sagas not ended): "+
				"let that go out first, or ask to discard it", found.Unpublished, found.Scheduled, found.Aside, found.OpenSagas)
		}
	}
	report := EraseReport{OutOfReach: outOfReach()}
	err := a.erase(ctx, e, &report)
	if err == nil {
		err = a.nameUnsearchableSagas(ctx, e, &report)
	}
	return report, err
}

// inInboxes returns e with its names in the form in which an inbox holds them.
func inInboxes(e operatordb.Erasure) operatordb.Erasure {
	e.Key, e.BizID = identity.Typed(e.Key), identity.Typed(e.BizID)
	return e
}

// outboxesFor returns no outbox for a name that is not text, which only an inbox can hold.
func (a *Admin) outboxesFor(e operatordb.Erasure) []outboxstore.Operator {
	if !isText(e.Key) || !isText(e.BizID) {
		return nil
	}
	return convert(a.stores, store.outbox)
}

func (a *Admin) countErasable(ctx context.Context, e operatordb.Erasure) (EraseReport, error) {
	report := EraseReport{OutOfReach: outOfReach()}
	for _, box := range a.outboxesFor(e) {
		if err := box.AwaitCheckpoint(ctx); err != nil {
			return report, err
		}
		found, err := box.CountErasable(ctx, e)
		if err != nil {
			return report, err
		}
		report.add(found)
	}
	for _, s := range a.stores {
		keys, err := s.inboxes().FindErasable(ctx, inInboxes(e))
		if err != nil {
			return report, err
		}
		for _, k := range keys {
			report.Aside += k.Messages
		}
		open, ended, err := s.sagas().CountErasable(ctx, e)
		if err != nil {
			return report, err
		}
		report.addSagas(open, ended)
	}
	return report, nil
}

// erase goes the way that the data does: a saga's step sends its state to an outbox,
// and a reprocess copies from the outboxes into the inboxes.
func (a *Admin) erase(ctx context.Context, e operatordb.Erasure, report *EraseReport) error {
	stored := inInboxes(e)
	for _, s := range a.stores {
		if err := s.RecordErasure(ctx, stored, false); err != nil {
			return err
		}
	}
	for _, s := range a.stores {
		open, ended, err := s.sagas().Erase(ctx, e)
		if report.addSagas(open, ended); err != nil {
			return err
		}
	}
	for _, box := range a.outboxesFor(e) {
		erased, err := box.Erase(ctx, e)
		report.add(erased)
		if errors.Is(err, outboxstore.ErrUndelivered) {
			return fmt.Errorf("%w: erase again", err)
		} else if err != nil {
			return err
		}
	}
	for _, s := range a.stores {
		if err := s.eraseFromInboxes(ctx, e, report); err != nil {
			return err
		}
	}
	return nil
}

func (s store) eraseFromInboxes(ctx context.Context, given operatordb.Erasure, report *EraseReport) error {
	e := inInboxes(given)
	// A reprocess may have read the events before they were erased. The record's new
	// time stops it from storing them, and what it has stored already is found next.
	if err := s.RecordErasure(ctx, e, false); err != nil {
		return err
	}
	for {
		keys, err := s.inboxes().FindErasable(ctx, e)
		if err != nil {
			return err
		}
		if len(keys) == 0 {
			break
		}
		if !e.Discard {
			return fmt.Errorf("consumer %.80q has set a message aside meanwhile: erase again", keys[0].Consumer)
		}
		for _, k := range keys {
			box := s.aside(k.Consumer, operatordb.Selector{Topic: k.Topic, Key: k.Key, BizID: e.BizID})
			n, err := box.change(ctx, true, func(b operatordb.Batch) (int64, error) { return s.inboxes().DiscardErased(ctx, box.chosen, b, e) })
			if report.Aside += n; err != nil {
				return err
			}
		}
	}
	// An event may have reached a saga just before it was erased, and that step may have sent more.
	if open, ended, err := s.sagas().CountErasable(ctx, given); err != nil {
		return err
	} else if open+ended > 0 {
		return errors.New("a saga has taken such an event meanwhile: erase again")
	}
	// The discards have just copied their error texts, so these come after them.
	for _, blank := range []func(context.Context, operatordb.Erasure) (int64, error){s.inboxes().BlankTexts, s.BlankHistory} {
		n, err := blank(ctx, e)
		if report.Texts += n; err != nil {
			return err
		}
	}
	return s.RecordErasure(ctx, e, true)
}
