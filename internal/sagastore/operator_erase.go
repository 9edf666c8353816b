package sagastore

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

const (
	hasData = `status NOT IN ('expired', 'erased')`

	// An erasure is about the saga that has its key or biz ID as its ID, and about
	// every saga whose history has such an event, since the state may hold its data.
	hasSeen = `tenant = @tenant::text
		AND (id = @name::text OR EXISTS (SELECT FROM unnest(history) AS entry WHERE entry ->> @field::text = @name::text))`

	// It is also about a saga that keeps such an event, and would apply or send it later.
	// Only one that has not ended keeps any. A compensation may be for another tenant.
	keeps = `EXISTS (SELECT FROM unnest(ARRAY[pending -> 'early', pending -> 'compensations']) AS list, json_array_elements(list) AS kept
		WHERE kept ->> @field::text = @name::text AND kept ->> 'tenant' = @tenant::text)`
)

// Each step moves its row, so a search in stretches could miss a saga that is
// running. Those are searched by one statement, through their own index.
const (
	isOpen  = `ended_at IS NULL`
	isEnded = `ended_at IS NOT NULL AND ` + operatordb.InStretch + ` AND ` + hasData

	erasableOpen  = isOpen + ` AND (` + hasSeen + ` OR ` + keeps + `)`
	erasableEnded = isEnded + ` AND ` + hasSeen
)

func countSQL(which string) string { return `SELECT count(*) FROM {schema}.saga WHERE ` + which }

func eraseSQL(which string) string {
	return `
	WITH erased AS (
		UPDATE {schema}.saga SET status = 'erased', ` + withoutData + `
		WHERE (id, name, tenant, consumer) IN (SELECT id, name, tenant, consumer FROM {schema}.saga WHERE ` + which + ` LIMIT 1000 FOR UPDATE)
		RETURNING 1
	) SELECT count(*) FROM erased`
}

func erasureArgs(e operatordb.Erasure) pgx.NamedArgs {
	field, name := "biz_id", e.BizID
	if name == "" {
		field, name = "key", identity.Plain(e.Tenant, e.Key)
	}
	return pgx.NamedArgs{"tenant": identity.Stored(e.Tenant), "field": field, "name": identity.Typed(name)}
}

// CountErasable counts an erasure's sagas. Its names are as the operator gave them.
func (o Operator) CountErasable(ctx context.Context, e operatordb.Erasure) (open, ended int64, err error) {
	if err = o.Row(ctx, countSQL(erasableOpen), erasureArgs(e), &open); err == nil {
		ended, err = o.CountIn(ctx, "saga", false, countSQL(erasableEnded), erasureArgs(e))
	}
	return open, ended, err
}

// Erase takes the data of an erasure's sagas, and returns of how many, also after an error.
func (o Operator) Erase(ctx context.Context, e operatordb.Erasure) (open, ended int64, err error) {
	// The open ones come first, so that one which ends meanwhile is among the others.
	if e.Discard {
		open, err = o.ChangeIn(ctx, "saga", true, eraseSQL(erasableOpen), erasureArgs(e))
	} else if err = o.Row(ctx, countSQL(erasableOpen), erasureArgs(e), &open); open > 0 {
		return 0, 0, errors.New("a saga has started meanwhile: erase again")
	}
	if err == nil {
		ended, err = o.ChangeIn(ctx, "saga", false, eraseSQL(erasableEnded), erasureArgs(e))
	}
	return open, ended, err
}

func unsearchableSQL(which, erasable string) string {
	return `SELECT name, id FROM {schema}.saga WHERE ` + which + ` AND tenant = @tenant::text AND entries > cardinality(history)
		AND NOT (` + erasable + `) ORDER BY name, id LIMIT @limit::int`
}

// Unsearchable returns the names and IDs of up to limit sagas that an erasure leaves,
// though the entries that their histories have dropped may have had its key or biz ID.
func (o Operator) Unsearchable(ctx context.Context, e operatordb.Erasure, limit int) (found []Saga, err error) {
	search := func(sql string, args pgx.NamedArgs) error {
		if args["limit"] = limit - len(found); len(found) == limit {
			return nil
		}
		more, err := operatordb.Collect(ctx, o.DB, sql, args, func(s *Saga) []any { return []any{&s.Name, &s.ID} })
		found = append(found, more...)
		return err
	}
	if err = search(unsearchableSQL(isOpen, erasableOpen), erasureArgs(e)); err == nil {
		err = o.EachStretch(ctx, "saga", false, erasureArgs(e), func(stretch pgx.NamedArgs) error {
			return search(unsearchableSQL(isEnded, hasSeen), stretch)
		})
	}
	return found, err
}
