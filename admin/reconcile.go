package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

// ReconcileOptions describes a comparison of the outbox with one consumer's inbox.
type ReconcileOptions struct {
	// Consumer is required. The topics and types that it took when it last
	// started decide which events are compared.
	Consumer string
	// Since and Until bound the time at which the events were enqueued; Until
	// is exclusive. Either may be zero.
	Since, Until time.Time
	// Grace is how long a published event counts as in flight, on top of the
	// consumer's lag. The default is a minute, and a negative value is none.
	// It does not apply where Kafka says that the consumer has caught up.
	//
	// Without Config.Kafka the lag is unknown, so the events of a consumer that
	// is further behind than Grace are reported missing.
	Grace time.Duration
	// Repair replays the missing events. See Admin.Replay for what that sets aside.
	Repair bool
	// OnMissing, if set, is called for each missing event in order, and ends
	// the run if it fails. A later run reports the event again until it is
	// claimed, so make a compensation idempotent, as inbox.Once does.
	OnMissing func(context.Context, Message) error
	// OnMismatch is like OnMissing, for each event that counts as Mismatched.
	OnMismatch func(context.Context, Message) error
	// Payloads fills Headers, Tombstone and Payload for those two, at a query for each event.
	Payloads bool
	// Progress, if set, is told the share of the work that is done, from 0 to 1.
	Progress func(done float64)
}

func (r ReconcileOptions) grace() time.Duration { return max(cmp.Or(r.Grace, time.Minute), 0) }

// ReconcileReport counts what Reconcile found. Checked is the sum of the next seven.
type ReconcileReport struct {
	// Checked counts the published events that the consumer takes, each once
	// however often it was replayed.
	Checked int64 `json:"checked"`
	Applied int64 `json:"applied"`
	// Aside events are parked, held or retrying in the inbox.
	Aside     int64 `json:"aside"`
	Discarded int64 `json:"discarded"`
	InFlight  int64 `json:"in_flight"`
	// Expired events are older than the claims that the inbox still keeps, so
	// nothing can be said of them.
	Expired int64 `json:"expired"`
	Missing int64 `json:"missing"`
	// Mismatched events are not applied, because another payload has claimed their
	// identity: their producer has used one biz ID for several operations. No repair
	// helps, and clearing the anomaly does not change this count.
	Mismatched int64 `json:"mismatched"`
	// Erased events can be neither checked nor repaired.
	Erased int64 `json:"erased"`
	// Repaired counts the missing events that were replayed.
	Repaired int64 `json:"repaired"`
}

// reconciler is one run.
type reconciler struct {
	*Admin
	ReconcileOptions
	inbox consumer
	// reader is set for a consumer that reads the outbox itself.
	reader *Reader
	// inFlightSince says, by topic, from when on a published event may still be on its way.
	inFlightSince map[string]time.Time
	report        ReconcileReport
}

// Reconcile finds the events that were published but that the consumer has
// neither applied, set aside nor still to read. It streams, holding 10,000
// events at a time and no long transaction. After an error the report says how
// far it got.
//
// For a [Reader] every event counts as published, and as in flight until it has passed it.
//
// It looks for the identity that the producer gave, so it does not suit a
// consumer that derives identities of its own.
func (a *Admin) Reconcile(ctx context.Context, r ReconcileOptions) (ReconcileReport, error) {
	c, err := a.consumer(ctx, r.Consumer)
	if err != nil {
		return ReconcileReport{}, err
	}
	if len(c.Topics) == 0 {
		return ReconcileReport{}, invalid("consumer %.80q reads no topic, so there is nothing to compare: give one that runs on a source", r.Consumer)
	}
	server, err := a.own.outbox().ServerStarted(ctx)
	if err != nil {
		return ReconcileReport{}, err
	}
	run := &reconciler{Admin: a, ReconcileOptions: r, inbox: c}
	if err := run.measureInFlight(ctx); err != nil {
		return ReconcileReport{}, err
	}
	if run.report.Erased, err = a.own.outbox().CountErased(ctx, r.Since, r.Until, c.takes); err != nil {
		return ReconcileReport{}, err
	}
	err = a.walk(ctx, ReplayOptions{Since: r.Since, Until: r.Until, Progress: r.Progress}, func(w outboxstore.Window) error {
		return run.compare(ctx, w)
	})
	if err == nil && r.Repair {
		// What is in flight may be the copies of an earlier repair whose commit was not confirmed.
		err = a.own.outbox().AwaitStandby(ctx, server)
	}
	return run.report, err
}

// measureInFlight reads the clock first and the lag second. Claims are read last.
// That order keeps an event that is on its way from being reported missing: one
// that was published before the clock was read had reached the broker when the lag
// was measured. So either the lag counts it, or the consumer had acknowledged it,
// which it does only after its claim has committed.
func (r *reconciler) measureInFlight(ctx context.Context) error {
	readers, err := r.readers(ctx, operatordb.MostCounted)
	if reader, ok := slowest(readers, r.inbox.Name); ok || err != nil {
		r.reader = &reader
		return err
	}
	now, err := r.own.Now(ctx)
	if err != nil {
		return err
	}
	var lags map[string]lag
	if r.kafka != nil {
		if lags, err = r.lags(ctx, r.inbox.Name, r.inbox.Topics); err != nil {
			return fmt.Errorf("ask Kafka what is in flight: %w", err)
		}
	}
	grace := r.grace()
	r.inFlightSince = map[string]time.Time{}
	for _, topic := range r.inbox.Topics {
		switch l := lags[topic]; {
		case !l.started: // Perhaps the wrong group, whose lag would excuse every loss.
			r.inFlightSince[topic] = now.Add(-grace)
		case l.messages == 0:
			r.inFlightSince[topic] = now
		default:
			r.inFlightSince[topic] = now.Add(-l.ageWithinLog - grace)
		}
	}
	return nil
}

// compare deals with one window of the log.
func (r *reconciler) compare(ctx context.Context, w outboxstore.Window) error {
	choose := w.Published
	if r.reader != nil {
		choose = w.Originals
	}
	published, err := choose(ctx, r.inbox.Topics)
	if err != nil {
		return err
	}
	taken := slices.DeleteFunc(published, func(e outboxstore.Published) bool { return !r.inbox.takes(e.Topic, e.Type) })
	unclaimed, err := r.unclaimed(ctx, taken)
	if err != nil || len(unclaimed) == 0 {
		return err
	}
	inFlight, err := r.inFlight(ctx, unclaimed)
	if err != nil {
		return err
	}
	var missing []outboxstore.Published
	for i, e := range unclaimed {
		if inFlight[i] {
			r.report.InFlight++
			continue
		}
		r.report.Missing++
		missing = append(missing, e)
		if err := r.callBack(ctx, "OnMissing", r.OnMissing, "missing", e); err != nil {
			return err
		}
	}
	if r.Repair {
		n, err := r.appendCopies(ctx, missing)
		r.report.Repaired += n
		return err
	}
	return nil
}

// inFlight says of each event whether it, or a copy of it, may still be on its way to the consumer.
func (r *reconciler) inFlight(ctx context.Context, events []outboxstore.Published) ([]bool, error) {
	if r.reader != nil {
		positions, err := r.own.outbox().LastPositions(ctx, events)
		return convert(positions, func(position int64) bool { return position > r.reader.Position }), err
	}
	sent, err := r.own.outbox().LastSent(ctx, events)
	inFlight := make([]bool, len(sent))
	for i, at := range sent {
		inFlight[i] = at.IsZero() || !at.Before(r.inFlightSince[events[i].Topic])
	}
	return inFlight, err
}

// unclaimed counts the events that the inbox accounts for and returns the rest.
func (r *reconciler) unclaimed(ctx context.Context, events []outboxstore.Published) (rest []outboxstore.Published, err error) {
	if len(events) == 0 {
		return nil, nil
	}
	unapplied, err := r.inbox.inboxes().FindUnapplied(ctx, r.inbox.Name, messagesOf(events))
	if err != nil {
		return nil, err
	}
	var shared []outboxstore.Published
	for _, v := range unapplied {
		if v.Shared {
			shared = append(shared, events[v.Index])
		}
	}
	skipped, err := findSkipped(ctx, r.own.outbox(), r.inbox, shared)
	if err != nil {
		return nil, err
	}
	r.report.Checked += int64(len(events))
	r.report.Applied += int64(len(events) - len(unapplied))
	for _, v := range unapplied {
		var mismatched bool
		if v.Shared {
			mismatched, skipped = skipped[0], skipped[1:]
		}
		switch e := events[v.Index]; {
		case mismatched:
			r.report.Mismatched++
			if err := r.callBack(ctx, "OnMismatch", r.OnMismatch, "mismatch", e); err != nil {
				return nil, err
			}
		case v.State == "":
			r.report.Applied++
		case v.State == "aside":
			r.report.Aside++
		case v.State == "discarded":
			r.report.Discarded++
		case e.Time.Before(v.Horizon):
			r.report.Expired++
		default:
			rest = append(rest, e)
		}
	}
	return rest, nil
}

func (r *reconciler) callBack(ctx context.Context, name string, callback func(context.Context, Message) error, state string, e outboxstore.Published) error {
	if callback == nil {
		return nil
	}
	e.State, e.Consumer = state, r.inbox.Name
	if r.Payloads {
		if err := r.own.outbox().ReadBody(ctx, &e); err != nil {
			return err
		}
	}
	if err := callback(ctx, messageOf(e.Message)); err != nil {
		return fmt.Errorf("%s for event %s: %w", name, e.ID, err)
	}
	return nil
}

// ReconcileEvery reconciles the events of the last lookBack, at once and then
// interval after each run, until ctx is done; it then returns nil. It sets
// r.Since itself. A run that fails or finds a difference is logged.
//
// Only the first run can end it with an error, and only for a mistake in the set-up,
// such as an unmigrated schema or a refused password. Later, the same error may
// pass, as it does while a password is rotated.
//
// An event is judged only within lookBack of its enqueuing, so make that longer
// than any outage or lag, and at least longer than interval plus r.Grace.
// Instances do not coordinate: each one that calls it reports every event.
func (a *Admin) ReconcileEvery(ctx context.Context, interval, lookBack time.Duration, r ReconcileOptions) error {
	switch {
	case interval <= 0 || r.Consumer == "":
		return invalid("ReconcileEvery needs a Consumer and a positive interval")
	case !r.Until.IsZero():
		return invalid("ReconcileEvery moves its own time range: leave Until zero")
	case lookBack <= interval+r.grace():
		return invalid("lookBack must be over %s, the interval plus Grace, or a lost event leaves the range before a run can report it", interval+r.grace())
	}
	for first := true; ; first = false {
		var report ReconcileReport
		now, err := a.own.Now(ctx)
		if err == nil {
			r.Since = now.Add(-lookBack)
			report, err = a.Reconcile(ctx, r)
		}
		switch {
		case first && schema.Misconfigured(err):
			return err
		case err != nil && ctx.Err() == nil:
			a.log.Error("reconcile failed", "consumer", r.Consumer, "error", err)
		case report.Missing > 0:
			a.log.Warn("published events are missing from the inbox", "consumer", r.Consumer, "missing", report.Missing, "repaired", report.Repaired)
		}
		if report.Mismatched > 0 {
			a.log.Warn("published events are not applied, because they share a biz ID with another payload", "consumer", r.Consumer, "mismatched", report.Mismatched)
		}
		if !pace.Sleep(ctx, interval) {
			return nil
		}
	}
}
