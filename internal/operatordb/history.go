package operatordb

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// Tells the triggers that write message_history who is asking.
const nameOperatorSQL = `SELECT set_config('pgonce.operator', coalesce(nullif($1::text, ''), session_user), true)`

// AskedBy returns a DB whose retries the history puts down to an operator. Without
// a name that is the database's role.
func (s DB) AskedBy(name string) DB {
	s.operator = &name
	return s
}

// Traced is what a trace reads: some biz IDs, of one tenant or else of all.
type Traced struct {
	BizIDs []string
	Tenant string
}

// IsTraced is true of the rows that a Traced chooses.
const IsTraced = `biz_id = ANY (@biz_ids::text[]) AND ` + OfTenant

// Args returns the fields as named arguments.
func (t Traced) Args() pgx.NamedArgs { return pgx.NamedArgs{"biz_ids": t.BizIDs, "tenant": t.Tenant} }

// A row makes up to two steps: the state that the message was in, and what an operator did.
const historySQL = `
	(SELECT s.at, s.what, consumer, message_id, source, type, biz_id, occurrence, topic, key, s.detail
	FROM (SELECT * FROM {schema}.message_history WHERE ` + IsTraced + ` LIMIT 5000) AS h, LATERAL (VALUES
		(1, since, CASE WHEN h.what = 'erased' THEN 'enqueued' WHEN parked THEN 'parked' WHEN attempts > 0 THEN 'failed' END,
			CASE WHEN attempts > 0 THEN 'attempt ' || attempts || ': ' ELSE '' END || failure),
		(2, noted_at, nullif(h.what, 'failed'), 'by ' || asked_by || coalesce(': ' || nullif(h.detail, ''), ''))
	) AS s(n, at, what, detail)
	WHERE s.at IS NOT NULL AND s.what IS NOT NULL ORDER BY noted_at, s.n)
	UNION ALL
	(SELECT erased_at, 'erasure', '', '', '', '', coalesce(biz_id, ''), '', '', coalesce(key, ''),
		coalesce('of tenant ' || nullif(tenant, '') || ', ', '') || 'by ' || erased_by || ': ' || reason || CASE WHEN finished THEN '' ELSE ' (not finished)' END
	FROM {schema}.erasure WHERE coalesce(key, biz_id) = ANY (@biz_ids::text[]) AND @tenant IN ('', tenant) LIMIT 1000)`

// History returns the past failures of some biz IDs, and what operators did to them.
func (s DB) History(ctx context.Context, t Traced) ([]Step, error) {
	return s.Steps(ctx, historySQL, t.Args())
}

// Sighting is a row that belongs to a key or has an event's ID.
type Sighting struct {
	BizID string
	// Age orders the sightings. It is the row's time, in seconds before now.
	Age float64
}

// Sightings runs a statement whose columns are a Sighting's.
func (s DB) Sightings(ctx context.Context, sql string, args pgx.NamedArgs) ([]Sighting, error) {
	return Collect(ctx, s, sql, args, func(f *Sighting) []any { return []any{&f.BizID, &f.Age} })
}

// Search passes to found the rows of a table whose key or ID is among names. It
// reads the whole table. columns lists the ones to compare, and timeColumn dates a row.
func (s DB) Search(ctx context.Context, table, columns, timeColumn string, names []string, found func([]Sighting)) error {
	sql := `SELECT biz_id, date_part('epoch', now() - max(` + timeColumn + `)) FROM {schema}.` + table +
		` WHERE ` + InStretch + ` AND biz_id <> '' AND ARRAY[` + columns + `] && @names::text[] GROUP BY biz_id`
	return s.EachStretch(ctx, table, false, pgx.NamedArgs{"names": names}, func(stretch pgx.NamedArgs) error {
		rows, err := s.Sightings(ctx, sql, stretch)
		found(rows)
		return err
	})
}

// SearchHistory is Search for message_history.
func (s DB) SearchHistory(ctx context.Context, names []string, found func([]Sighting)) error {
	return s.Search(ctx, "message_history", "key, message_id", "noted_at", names, found)
}

// StepsIn collects a statement's steps from each stretch of a table, up to about 5,000.
func (s DB) StepsIn(ctx context.Context, table, sql string, args pgx.NamedArgs) (all []Step, err error) {
	err = s.EachStretch(ctx, table, false, args, func(stretch pgx.NamedArgs) error {
		if len(all) >= 5000 {
			return nil
		}
		steps, err := s.Steps(ctx, sql, stretch)
		all = append(all, steps...)
		return err
	})
	return all, err
}
