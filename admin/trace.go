package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// Step is one thing that happened to an event, or the state that it is in.
type Step struct {
	// At is by the clock of Database. A state that lasts has the present time.
	At time.Time `json:"at"`
	// What is, in an outbox: "scheduled", "enqueued", "pending", "published",
	// "replayed", "parked", "held" or "discarded". With a Consumer it is
	// "applied", "retrying", "parked", "held", "discarded", "intercepted",
	// "mismatch" for another payload under an identity that was claimed already, or
	// "not applied" for a published event of which the consumer has no claim.
	What       string `json:"what"`
	Database   string `json:"database"`
	Consumer   string `json:"consumer,omitempty"`
	ID         string `json:"id,omitempty"`
	Source     string `json:"source"`
	Type       string `json:"type"`
	Occurrence string `json:"occurrence,omitempty"`
	Topic      string `json:"topic,omitempty"`
	Key        string `json:"key,omitempty"`
	// Detail says why, by whom or until when.
	Detail string `json:"detail,omitempty"`
}

// Every table is entered through an index on biz_id.
const outboxTraceSQL = `
WITH events AS (
	SELECT o.position, o.id, o.source, o.type, o.occurrence, o.topic, o.key, o.created_at, o.scheduled_at, ` + copySQL + ` AS copy,
		` + tombstoneSQL + ` AS tombstone,
		CASE WHEN ` + publishedSQL + ` THEN ` + publishedAtSQL + ` END AS published_at
	FROM (SELECT * FROM {schema}.outbox AS o WHERE biz_id = @biz_id AND ` + wire.NotBlank + ` LIMIT 1000) AS o
)
(SELECT s.at, s.what, '', e.id, e.source, e.type, e.occurrence, e.topic, e.key, s.detail
FROM events AS e
LEFT JOIN {schema}.outbox_aside AS a ON a.position = e.position
LEFT JOIN {schema}.outbox_discarded AS d ON d.position = e.position AND d.id = e.id,
LATERAL (VALUES
	(1, CASE WHEN NOT e.copy THEN e.scheduled_at END, 'scheduled', ''),
	(2, CASE WHEN NOT e.copy THEN e.created_at END, 'enqueued', CASE WHEN e.tombstone THEN 'a tombstone' ELSE '' END),
	(3, e.published_at, CASE WHEN e.copy THEN 'replayed' ELSE 'published' END, ''),
	(4, d.discarded_at, 'discarded', 'by ' || d.discarded_by || ': ' || d.reason),
	(5, CASE WHEN e.published_at IS NULL AND d.id IS NULL THEN coalesce(a.parked_at, now()) END, ` + outboxStateSQL + `,
		coalesce(nullif(a.reason, ''), CASE WHEN e.copy THEN 'a replay' ELSE '' END))
) AS s(n, at, what, detail)
WHERE s.at IS NOT NULL ORDER BY e.position, s.n)
UNION ALL
(SELECT scheduled_at, 'scheduled', '', id, source, type, occurrence, topic, key,
	'due ' || to_char(due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
FROM {schema}.outbox_scheduled WHERE biz_id = @biz_id LIMIT 1000)`

const inboxTraceSQL = `
WITH unapplied AS MATERIALIZED (` + unappliedSQL + `)
(SELECT applied_at, 'applied', consumer, message_id, source, type, occurrence, '', '', ''
FROM {schema}.inbox AS i WHERE biz_id = @biz_id
	AND (consumer, source, type, occurrence) NOT IN (SELECT consumer, source, type, occurrence FROM unapplied WHERE NOT mismatch)
LIMIT 1000)
UNION ALL
(SELECT noticed_at, 'mismatch', consumer, message_id, source, type, occurrence, topic, key,
	` + mismatchDetailSQL + ` || CASE WHEN cleared_at IS NULL THEN '' ELSE '; cleared' END
FROM {schema}.inbox_mismatch WHERE biz_id = @biz_id LIMIT 1000)
UNION ALL
(SELECT coalesce(parked_at, stored_at), ` + inboxStateSQL + `, consumer, message_id, source, type, occurrence, topic, key,
	CASE WHEN attempts > 0 THEN 'attempt ' || attempts || ': ' ELSE '' END || reason
FROM {schema}.inbox_aside AS a WHERE biz_id = @biz_id LIMIT 1000)
UNION ALL
(SELECT discarded_at, 'discarded', consumer, message_id, source, type, occurrence, topic, key,
	'by ' || discarded_by || ': ' || reason || coalesce(' (' || nullif(failure, '') || ')', '')
FROM {schema}.inbox_discarded WHERE biz_id = @biz_id LIMIT 1000)
UNION ALL
(SELECT created_at, 'intercepted', consumer, '', source, type, occurrence, '', '', reason
FROM {schema}.inbox_intercept WHERE biz_id = @biz_id LIMIT 1000)`

// Trace returns the timeline of one biz ID, from the outbox and the inboxes of
// every database, as far as retention has kept it. An event without a biz ID of
// its own is found by its ULID. It reads up to 1,000 rows of each table. Where a
// consumer's database cannot be read, the rest comes with an error that matches
// [ErrPartial].
func (a *Admin) Trace(ctx context.Context, bizID string) ([]Step, error) {
	if bizID == "" {
		return nil, invalid("the biz ID is empty: give the one that the producer set, or the event's ULID")
	}
	type story struct {
		steps     []Step
		consumers []consumer
	}
	stories, unread := gather(ctx, a, func(ctx context.Context, s store, consumers []consumer) (story, error) {
		steps, err := s.trace(ctx, bizID)
		return story{steps, consumers}, err
	})
	if failed(unread) {
		return nil, unread
	}
	now, err := a.now(ctx)
	if err != nil {
		return nil, err
	}
	steps := []Step{}
	var consumers []consumer
	for _, s := range stories {
		steps, consumers = append(steps, s.steps...), append(consumers, s.consumers...)
	}
	for _, c := range consumers {
		steps = append(steps, notApplied(c, steps, now.UTC())...)
	}
	publishedBeforeClaimed(steps)
	// Where times are equal, an outbox's step comes before an inbox's.
	slices.SortStableFunc(steps, func(a, b Step) int { return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.Consumer, b.Consumer)) })
	return steps, unread
}

// trace returns the steps in one database's outbox, then those in its inboxes.
func (s store) trace(ctx context.Context, bizID string) (steps []Step, err error) {
	for _, side := range []struct{ sql, bizID string }{{outboxTraceSQL, bizID}, {inboxTraceSQL, identity.Typed(bizID)}} {
		if !isText(side.bizID) {
			continue
		}
		found, err := collect(ctx, s, side.sql, pgx.NamedArgs{"biz_id": side.bizID, "biz_ids": []string{side.bizID}}, func(p *Step) []any {
			p.Database = s.database
			return []any{instant{&p.At}, &p.What, &p.Consumer, &p.ID, &p.Source, &p.Type, &p.Occurrence, &p.Topic, &p.Key, &p.Detail}
		})
		if err != nil {
			return nil, err
		}
		steps = append(steps, found...)
	}
	return steps, nil
}

// notApplied returns a step for each published event that c should have claimed.
func notApplied(c consumer, steps []Step, now time.Time) (missing []Step) {
	type operation struct{ source, typ, occurrence string }
	seen := map[operation]bool{}
	for _, s := range steps {
		if s.Consumer == c.name && s.Database == c.database {
			seen[operation{s.Source, s.Type, s.Occurrence}] = true
		}
	}
	for _, s := range steps {
		op := operation{identity.Stored(s.Source), identity.Stored(s.Type), identity.Stored(s.Occurrence)}
		if s.What == "published" && c.takes(s.Topic, s.Type) && !seen[op] {
			seen[op] = true
			s.At, s.What, s.Database, s.Consumer = now, "not applied", c.database, c.name
			missing = append(missing, s)
		}
	}
	return missing
}

// publishedBeforeClaimed mends the order of a quick event's steps. The relay
// records a publication a moment after the fact, by when a consumer may have
// applied the event, which is proof that it was out.
func publishedBeforeClaimed(steps []Step) {
	enqueued, claimed := map[string]time.Time{}, map[string]time.Time{}
	for _, s := range steps {
		if first, ok := claimed[s.ID]; s.Consumer != "" && (!ok || s.At.Before(first)) {
			claimed[s.ID] = s.At
		} else if s.What == "enqueued" {
			enqueued[s.ID] = s.At
		}
	}
	for i, s := range steps {
		if first := claimed[s.ID]; s.What == "published" && first.Before(s.At) && first.After(enqueued[s.ID]) {
			steps[i].At = first
		}
	}
}
