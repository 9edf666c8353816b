package admin

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/wire"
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
	// Payloads fills Headers, Tombstone and Payload for OnMissing, at a query for each event.
	Payloads bool
	// Progress, if set, is told the share of the work that is done, from 0 to 1.
	Progress func(done float64)
}

func (r ReconcileOptions) grace() time.Duration { return max(cmp.Or(r.Grace, time.Minute), 0) }

// ReconcileReport counts what Reconcile found. Checked is the sum of the next six.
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
	// Repaired counts the missing events that were replayed.
	Repaired int64 `json:"repaired"`
}

const publishedEventsSQL = `
	SELECT o.position, o.id, o.created_at, o.source, o.type, o.biz_id, o.occurrence, o.topic, o.key, o.bytes
	` + originalsSQL + ` AND o.topic = ANY (@topics::text[]) AND ` + publishedSQL + ` ORDER BY o.position`

// Returns the identities that are not simply applied. The horizon is read in
// the claims' snapshot, and cleanup raises it before it deletes.
//
// A mismatch that is aside or discarded speaks only for its own event, not for
// the one that made the claim. A message that is aside needs no repair, even if
// somebody has deleted its claim.
const claimsSQL = `
	WITH unapplied AS MATERIALIZED (SELECT * FROM (` + unappliedSQL + `) AS u WHERE consumer = @consumer)
	SELECT n - 1, state, (SELECT horizon FROM {schema}.inbox_consumer WHERE consumer = @consumer) FROM (
		SELECT e.n, CASE
			WHEN id <> claim.message_id AND (biz_id, id) IN (SELECT biz_id, message_id FROM unapplied WHERE mismatch AND state = 'aside') THEN 'aside'
			WHEN id <> claim.message_id AND (biz_id, id) IN (SELECT biz_id, message_id FROM unapplied WHERE mismatch) THEN 'discarded'
			WHEN (biz_id, source, type, occurrence) IN (SELECT biz_id, source, type, occurrence FROM unapplied
				WHERE NOT mismatch AND state = 'aside') THEN 'aside'
			WHEN claim.message_id IS NULL THEN 'unclaimed'
			WHEN (biz_id, source, type, occurrence) IN (SELECT biz_id, source, type, occurrence FROM unapplied WHERE NOT mismatch) THEN 'discarded'
		END AS state
		FROM unnest(@biz_ids::text[], @sources::text[], @types::text[], @occurrences::text[], @ids::text[])
			WITH ORDINALITY AS e(biz_id, source, type, occurrence, id, n)
		LEFT JOIN LATERAL (SELECT i.message_id FROM {schema}.inbox AS i
			WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (e.biz_id, @consumer, e.source, e.type, e.occurrence) OFFSET 0
		) AS claim ON true
		OFFSET 0
	) AS judged WHERE state IS NOT NULL ORDER BY n`

// When each event last went out, or NULL while a copy of it is still to go.
const lastSentSQL = `
	SELECT (
		SELECT CASE WHEN bool_and(` + publishedSQL + `) THEN max(` + publishedAtSQL + `) END
		FROM {schema}.outbox AS o WHERE o.biz_id = e.biz_id AND o.id = e.id
			AND NOT EXISTS (SELECT FROM {schema}.outbox_discarded AS d WHERE d.position = o.position AND d.id = o.id))
	FROM unnest(@biz_ids::text[], @ids::text[]) WITH ORDINALITY AS e(biz_id, id, n) ORDER BY n`

const bodySQL = `
	SELECT coalesce(headers - '` + wire.Tombstone + `', '{}') || jsonb_strip_nulls(jsonb_build_object('content-type', nullif(content_type, ''))),
		` + tombstoneSQL + `, CASE WHEN NOT ` + tombstoneSQL + ` THEN payload END
	FROM {schema}.outbox WHERE position = @position::bigint`

// event is a row of the log.
type event struct {
	Message
	position int64
}

// reconciler is one run.
type reconciler struct {
	*Admin
	ReconcileOptions
	inbox consumer
	// settled says, by topic, before when a published event is no longer in flight.
	settled map[string]time.Time
	report  ReconcileReport
}

// Reconcile finds the events that were published but that the consumer has
// neither applied, set aside nor still to read. It streams, holding 10,000
// events at a time and no long transaction. After an error the report says how
// far it got.
//
// It looks for the identity that the producer gave, so it does not suit a
// consumer that derives identities of its own.
func (a *Admin) Reconcile(ctx context.Context, r ReconcileOptions) (ReconcileReport, error) {
	c, err := a.consumer(ctx, r.Consumer, false)
	if err != nil {
		return ReconcileReport{}, err
	}
	if len(c.topics) == 0 {
		return ReconcileReport{}, invalid("consumer %.80q reads no topic, so there is nothing to compare: give one that runs on a source", r.Consumer)
	}
	run := &reconciler{Admin: a, ReconcileOptions: r, inbox: c}
	if err := run.settle(ctx); err != nil {
		return ReconcileReport{}, err
	}
	err = a.walk(ctx, ReplayOptions{Since: r.Since, Until: r.Until, Progress: r.Progress}, func(args pgx.NamedArgs) error {
		return run.compare(ctx, args)
	})
	if err == nil && r.Repair {
		// What is in flight may be the copies of an earlier repair whose commit was not confirmed.
		err = a.own.awaitStandby(ctx)
	}
	return run.report, err
}

// settle reads the clock, then the lag, and only later are claims read. An event
// recorded as published before that time was at the broker when the lag was
// measured; if it was acknowledged then, its claim is visible now.
func (r *reconciler) settle(ctx context.Context) error {
	now, err := r.now(ctx)
	if err != nil {
		return err
	}
	var lags map[string]lag
	if r.kafka != nil {
		if lags, err = r.lags(ctx, r.inbox.name, r.inbox.topics); err != nil {
			return fmt.Errorf("ask Kafka what is in flight: %w", err)
		}
	}
	grace := r.grace()
	r.settled = map[string]time.Time{}
	for _, topic := range r.inbox.topics {
		switch l := lags[topic]; {
		case !l.started: // Perhaps the wrong group, whose lag would excuse every loss.
			r.settled[topic] = now.Add(-grace)
		case l.messages == 0:
			r.settled[topic] = now
		default:
			r.settled[topic] = now.Add(-l.ageWithinLog - grace)
		}
	}
	return nil
}

// compare deals with one window of the log.
func (r *reconciler) compare(ctx context.Context, args pgx.NamedArgs) error {
	args["topics"] = r.inbox.topics
	published, err := collect(ctx, r.own, publishedEventsSQL, args, func(e *event) []any {
		return []any{&e.position, &e.ID, instant{&e.Time}, &e.Source, &e.Type, &e.BizID, &e.Occurrence, &e.Topic, &e.Key, &e.Bytes}
	})
	if err != nil {
		return err
	}
	taken := published[:0]
	for _, e := range published {
		if r.inbox.takes(e.Topic, e.Type) {
			taken = append(taken, e)
		}
	}
	unclaimed, err := r.unclaimed(ctx, taken)
	if err != nil || len(unclaimed) == 0 {
		return err
	}
	sent, err := collect(ctx, r.own, lastSentSQL, pgx.NamedArgs{
		"biz_ids": column(unclaimed, func(e *event) string { return e.BizID }),
		"ids":     column(unclaimed, func(e *event) string { return e.ID }),
	}, func(t *time.Time) []any { return []any{instant{t}} })
	if err != nil {
		return err
	}
	var missing []event
	for i, e := range unclaimed {
		if sent[i].IsZero() || !sent[i].Before(r.settled[e.Topic]) {
			r.report.InFlight++
			continue
		}
		r.report.Missing++
		missing = append(missing, e)
		if err := r.tell(ctx, e); err != nil {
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

// unclaimed counts the events that the inbox accounts for and returns the rest.
func (r *reconciler) unclaimed(ctx context.Context, events []event) (rest []event, err error) {
	if len(events) == 0 {
		return nil, nil
	}
	type verdict struct {
		index   int
		state   string
		horizon time.Time
	}
	verdicts, err := collect(ctx, r.inbox.store, claimsSQL, pgx.NamedArgs{
		"consumer":    r.inbox.name,
		"biz_ids":     column(events, func(e *event) string { return identity.Stored(e.BizID) }),
		"sources":     column(events, func(e *event) string { return identity.Stored(e.Source) }),
		"types":       column(events, func(e *event) string { return identity.Stored(e.Type) }),
		"occurrences": column(events, func(e *event) string { return identity.Stored(e.Occurrence) }),
		"ids":         column(events, func(e *event) string { return identity.Stored(e.ID) }),
	}, func(v *verdict) []any { return []any{&v.index, &v.state, instant{&v.horizon}} })
	if err != nil {
		return nil, err
	}
	r.report.Checked += int64(len(events))
	r.report.Applied += int64(len(events) - len(verdicts))
	for _, v := range verdicts {
		switch e := events[v.index]; {
		case v.state == "aside":
			r.report.Aside++
		case v.state == "discarded":
			r.report.Discarded++
		case e.Time.Before(v.horizon):
			r.report.Expired++
		default:
			rest = append(rest, e)
		}
	}
	return rest, nil
}

func (r *reconciler) tell(ctx context.Context, e event) error {
	if r.OnMissing == nil {
		return nil
	}
	e.State, e.Consumer = "missing", r.inbox.name
	if r.Payloads {
		if err := r.own.row(ctx, bodySQL, pgx.NamedArgs{"position": e.position}, &e.Headers, &e.Tombstone, &e.Payload); err != nil {
			return err
		}
	}
	if err := r.OnMissing(ctx, e.Message); err != nil {
		return fmt.Errorf("OnMissing for event %s: %w", e.ID, err)
	}
	return nil
}

func column(events []event, field func(*event) string) []string {
	values := make([]string, len(events))
	for i := range events {
		values[i] = field(&events[i])
	}
	return values
}

// ReconcileEvery reconciles the events of the last lookBack, at once and then
// interval after each run, until ctx is done; it then returns nil. It sets
// r.Since itself. A run that fails or finds a difference is logged. It returns
// an error only where waiting cannot help, such as an unmigrated schema.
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
	for {
		var report ReconcileReport
		now, err := a.now(ctx)
		if err == nil {
			r.Since = now.Add(-lookBack)
			report, err = a.Reconcile(ctx, r)
		}
		switch {
		case schema.Misconfigured(err):
			return err
		case err != nil && ctx.Err() == nil:
			a.log.Error("reconcile failed", "consumer", r.Consumer, "error", err)
		case report.Missing > 0:
			a.log.Warn("published events are missing from the inbox", "consumer", r.Consumer, "missing", report.Missing, "repaired", report.Repaired)
		}
		if !pace.Sleep(ctx, interval) {
			return nil
		}
	}
}
