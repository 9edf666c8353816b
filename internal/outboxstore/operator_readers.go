package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
)

// ReaderStatus converts to admin.Reader.
type ReaderStatus struct {
	Consumer, Inbox                  string
	Topics                           []string
	Position, Unread                 int64
	Estimated                        bool
	OldestUnreadSeconds, AwaySeconds float64
	Running, HoldsRetention, CanMove bool
}

// A reader reports about every 5 seconds. One that has crashed cannot say that it has stopped.
const opReaderRunsSQL = `(running AND seen_at > now() - interval '15 seconds')`

// The count looks at up to @most rows, and takes their share of the reader's topics
// for that of the rest. For a running reader it begins at the mark, since a long transaction
// holds the position back. A stopped one does not read what commits into its gaps, so its
// count begins at the position, and may include events that it has finished.
var opReadersSQL = `
	SELECT consumer, inbox, topics, position,
		CASE WHEN cut THEN (n::numeric * (last - after) / (reached - after))::bigint ELSE n END, cut,
		greatest(extract(epoch FROM now() - oldest), 0)::float8, greatest(extract(epoch FROM now() - seen_at), 0)::float8,
		` + opReaderRunsSQL + `, position < last,
		` + hasRelay + ` AND NOT EXISTS (SELECT FROM {schema}.outbox_left_alone AS l
			WHERE l.topic = ANY (r.topics) AND (l.through IS NULL OR l.through > r.position))
	FROM {schema}.outbox_reader AS r, coalesce((SELECT o.position FROM {schema}.outbox AS o ORDER BY o.position DESC LIMIT 1), 0) AS last,
		LATERAL (SELECT CASE WHEN ` + opReaderRunsSQL + ` THEN r.mark ELSE r.position END AS after) AS counted, LATERAL (
		SELECT count(*) FILTER (WHERE wanted) AS n, count(*) > @most::bigint AS cut, min(created_at) FILTER (WHERE wanted) AS oldest, max(at) AS reached
		FROM (SELECT o.position AS at, o.created_at, o.topic = ANY (r.topics) AS wanted FROM {schema}.outbox AS o
			WHERE o.position > counted.after ORDER BY o.position` + operatordb.OverMost + `) AS o
	) AS unread
	ORDER BY position, consumer, inbox`

// Readers returns the outbox's readers, the slowest first. It counts up to most rows for each.
func (o Operator) Readers(ctx context.Context, most int64) ([]ReaderStatus, error) {
	return operatordb.Collect(ctx, o.DB, opReadersSQL, pgx.NamedArgs{"most": most}, func(r *ReaderStatus) []any {
		return []any{&r.Consumer, &r.Inbox, &r.Topics, &r.Position, &r.Unread, &r.Estimated, &r.OldestUnreadSeconds, &r.AwaySeconds,
			&r.Running, &r.HoldsRetention, &r.CanMove}
	})
}

// Routing says whether the outbox does without a relay, and which topics its relay leaves alone.
func (o Operator) Routing(ctx context.Context) (withoutRelay bool, leftAlone []string, err error) {
	err = o.DB.Row(ctx, `SELECT `+opWithoutRelaySQL+`, (`+leftAloneTopicsSQL+`)`, nil, &withoutRelay, &leftAlone)
	return withoutRelay, leftAlone, err
}

const opDropReaderSQL = `
	WITH gone AS (DELETE FROM {schema}.outbox_reader WHERE consumer = @consumer::text AND inbox = @inbox::text RETURNING 1) SELECT count(*) FROM gone`

// DropReader has retention wait no longer for a reader, and returns 1 if there was one.
func (o Operator) DropReader(ctx context.Context, name ReaderName) (int64, error) {
	return o.DB.Change(ctx, opDropReaderSQL, pgx.NamedArgs{"consumer": name.Consumer, "inbox": name.Inbox})
}

// The new term keeps a relay that was only frozen from storing its cursor.
const opDropRelaySQL = `
	WITH changed AS (UPDATE {schema}.outbox_cursor SET revision = 0, term = term + 1 WHERE revision > 0 AND lease_until < now() RETURNING 1)
	SELECT count(*) FROM changed`

// DropRelay leaves the outbox to its readers, and returns 1 if it had a relay that is not active.
func (o Operator) DropRelay(ctx context.Context) (int64, error) {
	return o.DB.Change(ctx, opDropRelaySQL, pgx.NamedArgs{})
}

const (
	opRunningReadersSQL = `SELECT count(*), count(*) FILTER (WHERE holder = 0) FROM {schema}.outbox_reader WHERE ` + opReaderRunsSQL
	opEndReaderTermsSQL = `WITH changed AS (UPDATE {schema}.outbox_reader SET holder = 0 RETURNING 1) SELECT count(*) FROM changed`
)

// restartReaders returns once the running readers have dropped the events that they held in memory.
func (o Operator) restartReaders(ctx context.Context) error {
	var running, ended int
	err := o.DB.Row(ctx, opRunningReadersSQL, nil, &running, &ended)
	if err != nil || running == 0 {
		return err
	}
	_, err = o.DB.Change(ctx, opEndReaderTermsSQL, pgx.NamedArgs{})
	for ended = running; err == nil && ended > 0; err = o.DB.Row(ctx, opRunningReadersSQL, nil, &running, &ended) {
		pace.Sleep(ctx, 50*time.Millisecond)
	}
	return err
}
