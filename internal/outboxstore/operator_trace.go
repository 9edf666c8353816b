package outboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/wire"
)

// Every table is entered through an index on biz_id. An event's later rows are its copies.
const opOutboxTraceSQL = `
WITH events AS (
	SELECT o.position, o.id, o.source, o.type, o.biz_id, o.occurrence, o.topic, o.key, o.created_at, o.scheduled_at,
		o.position > min(o.position) OVER (PARTITION BY o.id) AS copy, ` + opTombstoneSQL + ` AS tombstone,
		CASE WHEN ` + opPublishedSQL + ` THEN ` + opPublishedAtSQL + ` END AS published_at,
		` + opOnlyForReadersSQL + ` AS for_readers, ` + opLeftAloneSQL + ` AS left_alone,
		(SELECT 'by ' || string_agg(DISTINCT r.consumer, ', ') FROM ` + opYetToReadSQL + `) AS unread
	FROM (SELECT * FROM {schema}.outbox AS o WHERE ` + operatordb.IsTraced + ` AND ` + wire.NotBlank + ` LIMIT 2000) AS o
)
(SELECT s.at, s.what, '', e.id, e.source, e.type, e.biz_id, e.occurrence, e.topic, e.key, s.detail
FROM events AS e
LEFT JOIN {schema}.outbox_aside AS a ON a.position = e.position
LEFT JOIN {schema}.outbox_discarded AS d ON d.position = e.position AND d.id = e.id,
LATERAL (VALUES
	(1, CASE WHEN NOT e.copy THEN e.scheduled_at END, 'scheduled', ''),
	(2, CASE WHEN NOT e.copy THEN e.created_at END, 'enqueued', CASE WHEN e.tombstone THEN 'a tombstone' ELSE '' END),
	(3, e.published_at, CASE WHEN e.copy THEN 'replayed' ELSE 'published' END, ''),
	(4, d.discarded_at, 'discarded', 'by ' || d.discarded_by || ': ' || d.reason),
	(5, CASE WHEN e.published_at IS NULL AND d.id IS NULL AND (NOT e.for_readers OR a.position IS NOT NULL) THEN coalesce(a.parked_at, now()) END, ` + opOutboxStateSQL + `,
		coalesce(nullif(a.reason, ''), CASE WHEN e.copy THEN 'a replay' ELSE '' END)),
	(6, CASE WHEN e.left_alone AND a.position IS NULL THEN e.created_at END, 'left alone', 'the relay excludes this topic'),
	(7, CASE WHEN e.unread IS NOT NULL THEN now() END, 'unread', e.unread)
) AS s(n, at, what, detail)
WHERE s.at IS NOT NULL ORDER BY e.position, s.n)
UNION ALL
(SELECT scheduled_at, 'scheduled', '', id, source, type, biz_id, occurrence, topic, key,
	'due ' || to_char(due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
FROM {schema}.outbox_scheduled WHERE ` + operatordb.IsTraced + ` LIMIT 2000)`

// Trace returns what became of the events with some biz IDs.
func (o Operator) Trace(ctx context.Context, t operatordb.Traced) ([]operatordb.Step, error) {
	return o.DB.Steps(ctx, opOutboxTraceSQL, t.Args())
}

const opTraceArchiveSQL = `
	SELECT s.at, s.what, '', id, source, type, biz_id, occurrence, topic, key, ''
	FROM {schema}.outbox_archive, LATERAL (VALUES (created_at, 'enqueued'), (archived_at, 'archived')) AS s(at, what)
	WHERE ` + operatordb.InStretch + ` AND ` + operatordb.IsTraced + ` LIMIT 2000`

// TraceArchive is Trace for outbox_archive, all of which it reads.
func (o Operator) TraceArchive(ctx context.Context, t operatordb.Traced) ([]operatordb.Step, error) {
	return o.DB.StepsIn(ctx, "outbox_archive", opTraceArchiveSQL, t.Args())
}

const opPublishedOfSQL = `
	SELECT DISTINCT ON (id) ` + opPublishedColumnsSQL + `
	FROM (SELECT * FROM {schema}.outbox WHERE ` + operatordb.IsTraced + ` LIMIT 2000) AS o WHERE ` + opPublishedSQL + ` ORDER BY id, position`

// PublishedOf returns the published events with some biz IDs, each once.
func (o Operator) PublishedOf(ctx context.Context, t operatordb.Traced) ([]Published, error) {
	return operatordb.Collect(ctx, o.DB, opPublishedOfSQL, t.Args(), (*Published).fields)
}

const opSearchNewestSQL = `
	SELECT biz_id, date_part('epoch', now() - max(created_at)) FROM {schema}.outbox
	WHERE position > (SELECT max(position) FROM {schema}.outbox) - @window::int AND key = ANY (@names::text[]) GROUP BY biz_id`

// SearchNewest looks for keys among the newest 10,000 events.
func (o Operator) SearchNewest(ctx context.Context, names []string) ([]operatordb.Sighting, error) {
	return o.DB.Sightings(ctx, opSearchNewestSQL, pgx.NamedArgs{"names": names, "window": opWindowRows})
}

// Search passes to found the events whose key or ID is among names. It reads whole tables.
func (o Operator) Search(ctx context.Context, names []string, archive bool, found func([]operatordb.Sighting)) error {
	err := o.DB.Search(ctx, "outbox_scheduled", "key, id", "scheduled_at", names, found)
	if err == nil {
		err = o.DB.Search(ctx, "outbox", "key, id", "created_at", names, found)
	}
	if err == nil && archive {
		err = o.DB.Search(ctx, "outbox_archive", "key, id", "created_at", names, found)
	}
	return err
}
