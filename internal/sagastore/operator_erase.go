package sagastore

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// An erasure is about the saga that has its key or biz ID as its ID, and about
// every saga whose history has such an event, since the state may hold its data.
const erasable = `status NOT IN ('expired', 'erased') AND tenant = @tenant::text
	AND (id = @name::text OR EXISTS (SELECT FROM unnest(history) AS entry WHERE entry ->> @field::text = @name::text))`

// Each step moves its row, so a search in stretches could miss a saga that is
// running. Those are searched by one statement, through their own index.
const (
	erasableOpen  = `ended_at IS NULL AND ` + erasable
	erasableEnded = `ended_at IS NOT NULL AND ` + operatordb.InStretch + ` AND ` + erasable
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
